"""What a plan does, as typed facts and as text."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import NamedTuple

from greta.intents import Intent
from greta.kernels.table import Kernel, Operands, Variant


class Objection(NamedTuple):
    kernel: Kernel
    reason: str

    def __str__(self) -> str:
        return f"{self.kernel.path} ({self.kernel.method.partition(';')[0]}): {self.reason}"


@dataclass(frozen=True)
class Explanation:
    intent: Intent
    device: str
    kernel: Kernel
    operands: Mapping[str, Operands]  # by the format of the weights
    settings: Mapping[str, int]
    variants: tuple[Variant, ...]  # those available on this device
    passed_over: tuple[Objection, ...]
    steps: tuple["Explanation", ...]

    def __str__(self) -> str:
        values = ((field.name, getattr(self.intent, field.name)) for field in fields(self.intent))
        stated = ", ".join(
            f"{name}={'+'.join(value) if name.endswith('format') else value}"
            for name, value in values
            if value is not None and name != "frequencies"
        )
        title = f"{type(self.intent).__name__}({stated}) on {self.device}\n"
        return title + textwrap.indent("\n".join(self._lines()), "  ")

    def _lines(self) -> Iterator[str]:
        yield f"path: {self.kernel.path} ({self.kernel.method})"
        settings = (f"{name}={value}" for name, value in self.settings.items())
        yield f"kernel: {', '.join((self.kernel.name, *settings))}"
        for format, (form, weight) in self.operands.items():
            yield f"operands: {form}, and {format} as {weight}"
        yield from (f"variant {variant.name}: {variant.when}" for variant in self.variants)
        yield from (f"not {objection}" for objection in self.passed_over)
        if not self.passed_over:
            yield "why: it is this back end's first choice, and nothing speaks against it"
        yield from map(str, self.steps)
