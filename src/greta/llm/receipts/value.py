"""Reading a receipt's JSON, with errors that name the place."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from greta.errors import InvalidArgument


@dataclass(frozen=True)
class Value:
    """Part of a document, and where it is. A number may be in quotes, or be 1.0 for 1."""

    path: Path
    place: str
    value: Any

    def __getitem__(self, key: str) -> "Value":
        if not isinstance(self.value, dict):
            raise self._wrong("an object")
        return Value(self.path, f"{self.place}.{key}".lstrip("."), self.value.get(key))

    @property
    def given(self) -> bool:
        return self.value is not None

    def entries(self) -> dict[str, "Value"]:
        if not isinstance(self.value, dict) or not self.value:
            raise self._wrong("an object that is not empty")
        return {key: self[key] for key in self.value}

    def items(self) -> list["Value"]:
        if not isinstance(self.value, list) or not self.value:
            raise self._wrong("a list that is not empty")
        return [Value(self.path, f"{self.place}[{i}]", v) for i, v in enumerate(self.value)]

    def optional_items(self) -> list["Value"]:
        return [] if self.value in (None, []) else self.items()

    def refuse_others(self, known: Collection[str]) -> None:
        if others := self.entries().keys() - known:
            raise InvalidArgument(
                f"{self.path} has {self.place}.{min(others)!s:.80}, which this greta does not "
                "know; correct it, or update greta"
            )

    def text(self) -> str:
        if not isinstance(self.value, str) or not self.value.strip():
            raise self._wrong("a text")
        return self.value

    def optional_text(self) -> str | None:
        return None if self.value in (None, "") else self.text()

    def characters(self) -> str:
        """A text that may be all white space."""
        if not isinstance(self.value, str) or not self.value:
            raise self._wrong("a text")
        return self.value

    def flag(self) -> bool:
        if (text := str(self.value).strip().lower()) not in ("true", "false"):
            raise self._wrong("true or false")
        return text == "true"

    def schema(self) -> dict[str, Any]:
        with suppress(TypeError, ValueError, RecursionError):
            if isinstance(found := json.loads(self.value), dict):
                return found
        raise self._wrong("a text that holds a JSON object")

    def digest(self) -> str:
        text = str(self.value).strip().lower()
        if not re.fullmatch("sha256:[0-9a-f]{64}", text):
            raise self._wrong("sha256: and 64 hexadecimal digits")
        return text

    def number(self) -> float:
        with suppress(ValueError):
            return float(str(self.value))
        raise self._wrong("a number")

    def float32(self) -> float:
        """The nearest float32, so that a tool which writes fewer digits changes nothing."""
        with np.errstate(over="ignore"):
            return float(np.float32(self.number()))

    def whole(self) -> int:
        if not (digits := re.fullmatch(r"\s*([-+]?[0-9]{1,20})(\.0+)?\s*", str(self.value))):
            raise self._wrong("a whole number")
        return int(digits[1])

    def _wrong(self, wanted: str) -> InvalidArgument:
        found = f"has {self.place} = {json.dumps(self.value):.80}"
        return InvalidArgument(
            f"{self.path} {f'lacks {self.place}' if self.value is None else found}, which must be "
            f"{wanted}; copy the receipt again"
        )
