"""Timing an engine through its call that generates tokens, by the host's clock."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from benchmarks.sides.base import Setup, Team, wall_seconds
from benchmarks.works import Decode, Generation, Trial

Tokens: TypeAlias = list[list[int]]  # of each sequence

SEQUENCES_UNDER_LOAD = 256  # the most that an engine may run at once, where the work has many
_SPARE = 32  # tokens a sequence: its last page may be a copy, and it keeps one to grow into


class Generating(Team):
    """Trials of one model. Scheduling and sampling are in the time."""

    def __init__(self, setup: Setup, trials: Sequence[Trial]) -> None:
        super().__init__(setup, trials)
        self._random = np.random.default_rng(0)
        self.prompts = {work: self._new_prompts(work) for _, work in trials}

    @abstractmethod
    def generate(self, prompts: Tokens, tokens: int, **sampling: float) -> Tokens:
        """Exactly `tokens` after each prompt, and the likeliest ones unless `sampling` is given."""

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
        while not isinstance(work, Decode):  # A repeat would come from the prefix cache.
            yield wall_seconds(partial(self.answer, work, self._new_prompts(work)))
        # Here the prompts do, and what remains of their prefill is timed alone and taken off.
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
