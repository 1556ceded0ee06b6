"""Timing an engine through its call that generates tokens, by the host's clock."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from benchmarks.sides.base import Setup, Team, wall_seconds
from benchmarks.works import Decode, Generation, Trial

Tokens: TypeAlias = list[list[int]]  # of each sequence

SEQUENCES_UNDER_LOAD = 256  # an engine's maximum batch for a `Requests` work
_SPARE = 32  # extra tokens per sequence: one page for a copy of its last, and one to grow into


class Generating(Team):
    """Trials of one model. The times include scheduling and sampling."""

    def __init__(self, setup: Setup, trials: Sequence[Trial]) -> None:
        super().__init__(setup, trials)
        self._random = np.random.default_rng(0)
        self.prompts = {work: self._new_prompts(work) for _, work in trials}

    @abstractmethod
    def generate(self, prompts: Tokens, tokens: int, **sampling: float) -> Tokens:
        """Generate exactly `tokens` after each prompt, greedily unless `sampling` is given."""

    def answer(self, work: Generation, prompts: Tokens) -> Tokens:
        return self.generate(prompts, work.answer_tokens, **work.sampling)

    def warm_up(self, work: Generation) -> Tokens:
        """Make each call that is timed, and give the answers to `self.prompts[work]`."""
        if isinstance(work, Decode):
            self.generate(self.prompts[work], 1)
        answers = self.answer(work, self.prompts[work])
        if list(map(len, answers)) != [work.answer_tokens] * len(work.prompt_lengths):
            raise RuntimeError(f"not every prompt got its {work.answer_tokens} tokens")
        return answers

    def seconds(self, trial: Trial) -> Iterator[float]:
        work = trial.work
        while not isinstance(work, Decode):  # A repeated prompt would hit the prefix cache.
            yield wall_seconds(partial(self.answer, work, self._new_prompts(work)))
        # Decode does reuse cached prompts. The prefill that remains is timed alone and subtracted.
        first_token = partial(self.generate, self.prompts[work], 1)
        all_tokens = partial(self.answer, work, self.prompts[work])
        first_token()
        while True:
            before = min(wall_seconds(first_token) for _ in range(2))
            yield wall_seconds(all_tokens) - before

    def _new_prompts(self, work: Generation) -> Tokens:
        vocabulary = work.model.shape.vocabulary
        return [self._random.integers(vocabulary, size=n).tolist() for n in work.prompt_lengths]


def context(trials: Sequence[Trial]) -> int:
    return max(max(work.prompt_lengths) + work.answer_tokens for _, work in trials) + _SPARE


def cache_tokens(trials: Sequence[Trial]) -> int:
    """Room for the largest work, so that nothing is preempted. The works run one at a time."""
    return max(
        sum(length + work.answer_tokens + _SPARE for length in work.prompt_lengths)
        for _, work in trials
    )
