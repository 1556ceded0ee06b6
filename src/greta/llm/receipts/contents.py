"""What a receipt says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from greta.llm.engine import Job
from greta.llm.placement import Layout


class Step(NamedTuple):
    token: int
    logits: str  # the digest of the logits that the token was sampled from


class Score(NamedTuple):
    """The score of an input token, as opposed to a sampled one."""

    logprob: float
    alternatives: str | None  # the digest of the likeliest tokens, if they were asked for


class Answer(NamedTuple):
    """One recorded answer. If it was interrupted, it has the scores and steps up to that point."""

    job: Job  # Only its prompt and its `settings` count.
    scores: Sequence[Score]  # those of `Update.prompt_scores`
    steps: Sequence[Step]

    @property
    def tokens(self) -> list[int]:
        """The tokens after the prompt, whether teacher-forced or sampled."""
        return [*self.job.answer, *(step.token for step in self.steps)]

    @property
    def size(self) -> int:
        return len(self.scores) + len(self.steps)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What all the answers of a receipt share."""

    model: str
    revision: str | None
    files: Mapping[str, str]  # digests, by name
    numerics: str
    quantize: str | None
    cache_format: str | None
    context: int
    machine: Mapping[str, str | None]
    layout: Layout | None  # if the model was on several devices


class Receipt(NamedTuple):
    setup: Setup
    answers: Sequence[Answer]
