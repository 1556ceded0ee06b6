"""Validated access to a checkpoint's options, whose values cannot be trusted."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from greta.errors import ModelError

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """Options under config.json's names. `get` treats a null as an absent option."""

    where: str  # the file
    values: Mapping[str, Any]
    spellings: Mapping[str, str] = field(default_factory=dict)  # the file's own names

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def over(self, defaults: Mapping[str, Any]) -> "Settings":
        return replace(self, values={**defaults, **self.values})

    def without(self, *keys: str) -> "Settings":
        return replace(self, values={k: v for k, v in self.values.items() if k not in keys})

    def section(self, key: str) -> "Settings":
        if not isinstance(values := self.get(key, {}), dict):
            raise self.wrong(key, "an object")
        return replace(self, values=values)

    def number(self, key: str, default: float | None = None) -> float:
        if not _is_positive(value := self.get(key, default)):
            raise self.wrong(key, "a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.get(key)
        if (
            not isinstance(values, list)
            or len(values) != count
            or not all(map(_is_positive, values))
        ):
            raise self.wrong(key, f"a list of {count} positive numbers")
        return values

    def count(self, key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if not _is_positive(value) or value % 1 or value > most:
            raise self.wrong(key, f"a whole number from 1 to {most:,}")
        return int(value)

    def count_or_zero(self, key: str) -> int:
        return self.count(key) if self.get(key, 0) != 0 else 0

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (False, True):
            raise self.wrong(key, "true or false")
        return bool(value)

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        if not isinstance(value := self.get(key, default), str) or value not in options:
            raise self.wrong(key, f"one that greta supports: {', '.join(options)}")
        return options[value]

    def refuse(self, *keys: str) -> None:
        """Raise if any of these unsupported options is turned on."""
        for key in keys:
            if self.get(key):
                raise ModelError(
                    f"{self.where} sets {self.spellings.get(key, key)!r:.100}, which greta does "
                    "not support; use a version of the model without it"
                )

    def wrong(self, key: str, wanted: str) -> ModelError:
        name, value = self.spellings.get(key, key), self.get(key)
        found = f"lacks {name}" if value is None else f"has {name} = {value!r:.100}"
        return ModelError(
            f"{self.where} {found}, which must be {wanted}; correct it, or use another model"
        )


def _is_positive(value: Any) -> bool:
    """Positive, and within a range in which products and powers stay finite."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 1e-30 < value < 1e31
