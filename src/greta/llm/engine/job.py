"""The engine's inputs and outputs. All can be pickled, to cross to another process."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias

from greta.dtypes import Array
from greta.errors import Error, InvalidArgument
from greta.intents import Sample
from greta.llm.dialects import AnswerFormat

MAX_ALTERNATIVES = 20

Outcome: TypeAlias = Literal["stop", "length", "cancelled"] | Error


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int | None = None  # None: until a stop token, or the end of the context
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int = 0
    presence_penalty: float = 0  # subtracted from the logit of each token already generated
    frequency_penalty: float = 0  # the same, once for each occurrence
    repetition_penalty: float = 1  # scales the logit of a token of the prompt or the answer
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    json_schema: Mapping[str, Any] | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Sampling":
        """Build from options by name. An option that is None takes its default."""
        known = [option.name for option in fields(cls)]
        if unknown := options.keys() - set(known):
            raise InvalidArgument(
                f"there is no option {min(unknown)}; there are {', '.join(known)}"
            )
        return cls(**{name: value for name, value in options.items() if value is not None})

    @property
    def biased(self) -> bool:
        penalised = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalised or self.logit_bias)

    def __post_init__(self) -> None:
        for name in ("temperature", "top_k", "top_p", "min_p", "seed"):
            Sample(vocabulary=1).check_setting(name, getattr(self, name))
        if self.max_tokens is not None:
            check_range("max_tokens", self.max_tokens, 0, whole=True)
        check_range("top_logprobs", self.top_logprobs, 0, MAX_ALTERNATIVES, whole=True)
        check_range("presence_penalty", self.presence_penalty, -2, 2)
        check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        check_range("repetition_penalty", self.repetition_penalty, 0.01, 100)

        object.__setattr__(self, "logprobs", bool(self.logprobs or self.top_logprobs))

        if not isinstance(self.logit_bias, Mapping):
            raise InvalidArgument(
                f"logit_bias is {self.logit_bias!r:.80}, but must map token ids to numbers"
            )
        for token, bias in self.logit_bias.items():
            check_range("a token id of logit_bias", token, 0, whole=True)
            check_range(f"the logit_bias of token {token}", bias, -100, 100)
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))

        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, list | tuple) or not all(isinstance(s, str) and s for s in stops):
            raise InvalidArgument(
                f"stop is {self.stop!r:.80}, but must be a text or a list of texts, none empty"
            )
        object.__setattr__(self, "stop", tuple(stops))

        if self.json_schema is not None:
            try:
                schema = json.loads(json.dumps({**self.json_schema}, allow_nan=False))
            except (TypeError, ValueError, RecursionError) as error:
                raise InvalidArgument(f"json_schema must be a JSON object: {error}") from None
            object.__setattr__(self, "json_schema", schema)


def check_range(
    name: str, value: Any, least: float, most: float | None = None, whole: bool = False
) -> None:
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and least <= value and (most is None or value <= most)):
        raise InvalidArgument(
            f"{name} is {value!r:.80}, but must be a {'whole ' * whole}number from {least}"
            + ("" if most is None else f" to {most}")
        )


class Job(NamedTuple):
    """The input for one sequence, already validated against the model."""

    prompt: list[int]
    sampling: Sampling
    limit: int  # the most tokens to generate
    choice: int = 0  # its index among the `n` answers to one prompt and seed
    format: AnswerFormat | None = None  # for a chat: the syntax of reasoning and tool calls
    ends: frozenset[int] = frozenset()  # stop tokens in addition to the model's own
    embed: bool = False  # whether to return the prompt's embedding
    answer: tuple[int, ...] = ()  # tokens to score by teacher forcing, in decode steps

    @property
    def has_grammar(self) -> bool:
        return self.sampling.json_schema is not None or bool(
            self.format and self.format.has_grammar
        )


class Scored(NamedTuple):
    """A token's log probability, before any penalty, bias or temperature."""

    logprob: float
    alternatives: dict[int, float]  # the top log probabilities by token id, the likeliest first


class Update(NamedTuple):
    """An increment of a job's output. Only the last update has an outcome."""

    tokens: Sequence[int] = ()
    text: str = ""
    scores: Sequence[Scored] = ()  # of `tokens`, if asked for
    prompt_scores: Sequence[Scored] = ()  # of the prompt or `Job.answer`; these precede `scores`
    outcome: Outcome | None = None
    # Read these from the last update:
    stop: str | None = None  # the stop string that ended the text
    reused: int = 0  # how many prompt tokens were found in the prefix cache
    embedding: Array | None = None

    @classmethod
    def joined(cls, parts: Iterable["Update"]) -> "Update":
        updates = list(parts)
        if len(updates) == 1:
            return updates[0]
        return updates[-1]._replace(
            tokens=[token for update in updates for token in update.tokens],
            text="".join(update.text for update in updates),
            scores=[score for update in updates for score in update.scores],
            prompt_scores=[score for update in updates for score in update.prompt_scores],
        )


def follow(jobs: int, take: Callable[[], tuple[int, Update]]) -> Iterator[tuple[int, Update]]:
    """Yield (job index, update) until that many jobs have ended. A failed job raises its error."""
    while jobs:
        index, update = take()
        if isinstance(update.outcome, Error):
            raise update.outcome
        jobs -= update.outcome is not None
        yield index, update
