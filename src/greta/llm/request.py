"""One sequence on its way through the engine."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal

from greta.errors import Error, InvalidArgument
from greta.intents import Sample


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int | None = None  # None: until a stop token, or the end of the context
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int = 0
    logprobs: bool = False
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if self.max_tokens is not None and (
            not isinstance(self.max_tokens, Integral) or self.max_tokens < 0
        ):
            raise InvalidArgument(
                f"max_tokens is {self.max_tokens!r}, but must be None or a whole number from 0"
            )
        for name in ("temperature", "top_k", "top_p", "min_p", "seed"):
            Sample(vocabulary=1).check_setting(name, getattr(self, name))


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: Sampling
    limit: int  # the most tokens to generate

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of its tokens have their keys in the cache
    outcome: Literal["stop", "length", "cancelled"] | Error | None = None

    def next_ids(self, count: int) -> list[int]:
        """The first tokens that are not cached yet."""
        if self.cached < len(self.prompt):
            return self.prompt[self.cached : self.cached + count]
        return self.tokens[-1:]
