"""A receipt's file. Every later release must open version 1, so its meaning never changes."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from greta.dtypes import Array
from greta.errors import InvalidArgument
from greta.llm.engine import Sampling
from greta.llm.placement import Layout
from greta.text import read_users_file, replace_file, with_its_line

_FORMAT, _VERSION = "greta receipt", 1
_SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "min_p": float, "seed": int}
_PENALTY = "repetition_penalty"
_EXACT = 2**53  # jq and JavaScript round larger numbers, so those are written as strings.


class Step(NamedTuple):
    token: int
    logits: str  # the digest of those that it was drawn from


class Answer(NamedTuple):
    prompt: list[int]
    steps: list[Step]


@dataclass(frozen=True, kw_only=True)
class Receipt:
    model: str
    revision: str | None
    files: Mapping[str, str]  # digests, by name
    numerics: str
    quantize: str | None
    cache_format: str | None = None
    context: int
    sampling: Sampling
    machine: Mapping[str, str | None]
    layout: Layout | None = None  # if the model was on several devices
    answers: list[Answer] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return sum(len(answer.steps) for answer in self.answers)


def digest(logits: Array) -> str:
    return f"sha256:{hashlib.sha256(np.ascontiguousarray(logits, '<f4').data).hexdigest()}"


def write(path: Path, receipt: Receipt) -> None:
    r, seed = receipt, receipt.sampling.seed
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": {"name": r.model, "revision": r.revision, "files": r.files},
        "settings": {
            "numerics": r.numerics,
            "quantize": r.quantize,
            "context": r.context,
            **{name: kind(getattr(r.sampling, name)) for name, kind in _SAMPLING.items()},
            "seed": seed if abs(seed) < _EXACT else str(seed),
            # Written only where they matter, so that other receipts open in earlier releases.
            **({_PENALTY: penalty} if (penalty := r.sampling.repetition_penalty) != 1 else {}),
            **({"cache_format": r.cache_format} if r.cache_format else {}),
        },
        "machine": r.machine,
        **({"placement": r.layout.options()} if r.layout else {}),
        "answers": [
            {"prompt": prompt, "steps": [step._asdict() for step in steps]}
            for prompt, steps in r.answers
            if steps
        ],
    }
    replace_file(path, _laid_out(document) + "\n")


def _laid_out(value: Any, indent: str = "\n") -> str:
    """JSON with a line for each prompt and each step, which suits `diff`."""
    inner = indent + "  "
    if isinstance(value, dict) and value and "token" not in value:
        lines = (f"{inner}{json.dumps(k)}: {_laid_out(v, inner)}" for k, v in value.items())
        return f"{{{','.join(lines)}{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return f"[{','.join(inner + _laid_out(item, inner) for item in value)}{indent}]"
    return json.dumps(value)


def read(path: Path) -> Receipt:
    text = read_users_file(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = with_its_line(error, text) if text.strip() else "it is empty"
        raise InvalidArgument(f"{path} is not valid JSON ({cause}); copy it again") from None
    if not isinstance(document, dict) or str(document.get("format")).strip().lower() != _FORMAT:
        raise InvalidArgument(
            f'{path} is not a receipt, as it lacks "format": "{_FORMAT}"; '
            "`greta run --receipt FILE` writes one"
        )
    root = _Value(path, "", document)
    if (version := root["version"].whole()) != _VERSION:
        raise InvalidArgument(
            f"{path} has version {version}, but this greta knows version {_VERSION}; update greta"
        )
    model, settings = root["model"], root["settings"]
    # Anywhere else a key that is not known does no harm. Here it might have changed the bits.
    settings.refuse_others(
        {"numerics", "quantize", "cache_format", "context", _PENALTY, *_SAMPLING}
    )
    sampling: dict[str, Any] = {
        name: settings[name].whole() if kind is int else settings[name].number()
        for name, kind in _SAMPLING.items()
    }
    if settings[_PENALTY].value is not None:
        sampling[_PENALTY] = settings[_PENALTY].number()
    try:
        checked = Sampling(**sampling)
    except InvalidArgument as error:
        raise InvalidArgument(f"{path} has a wrong setting: {error}") from None
    quantize, cache_format = (settings[key].optional_text() for key in ("quantize", "cache_format"))
    return Receipt(
        model=model["name"].text(),
        revision=model["revision"].optional_text(),
        files={name: value.digest() for name, value in model["files"].entries().items()},
        numerics=settings["numerics"].text().strip().lower(),
        quantize=quantize and quantize.strip().lower(),
        cache_format=cache_format and cache_format.strip().lower(),
        context=settings["context"].whole(),
        sampling=checked,
        machine={name: value.optional_text() for name, value in root["machine"].entries().items()},
        layout=None if root["placement"].value is None else _layout(root["placement"]),
        answers=[_answer(answer) for answer in root["answers"].items()],
    )


def _layout(placement: "_Value") -> Layout:
    return Layout(
        tuple(device.text() for device in placement["split"].items()),
        tuple(count.whole() for count in placement["layers"].items()),
        placement["experts_device"].optional_text(),
    )


def _answer(answer: "_Value") -> Answer:
    return Answer(
        [token.whole() for token in answer["prompt"].items()],
        [Step(step["token"].whole(), step["logits"].digest()) for step in answer["steps"].items()],
    )


@dataclass(frozen=True)
class _Value:
    """Part of a document, and where it is. A number may be in quotes, or be 1.0 for 1."""

    path: Path
    place: str
    value: Any

    def __getitem__(self, key: str) -> "_Value":
        if not isinstance(self.value, dict):
            raise self._wrong("an object")
        return _Value(self.path, f"{self.place}.{key}".lstrip("."), self.value.get(key))

    def entries(self) -> dict[str, "_Value"]:
        if not isinstance(self.value, dict) or not self.value:
            raise self._wrong("an object that is not empty")
        return {key: self[key] for key in self.value}

    def items(self) -> list["_Value"]:
        if not isinstance(self.value, list) or not self.value:
            raise self._wrong("a list that is not empty")
        return [_Value(self.path, f"{self.place}[{i}]", v) for i, v in enumerate(self.value)]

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

    def digest(self) -> str:
        text = str(self.value).strip().lower()
        if not re.fullmatch("sha256:[0-9a-f]{64}", text):
            raise self._wrong("sha256: and 64 hexadecimal digits")
        return text

    def number(self) -> float:
        with suppress(ValueError):
            return float(str(self.value))
        raise self._wrong("a number")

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
