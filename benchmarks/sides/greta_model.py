"""A model through `greta.LLM`, by the host's clock: scheduling and sampling are included."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

import greta
from benchmarks import reference
from benchmarks.models import Model
from benchmarks.shapes import Experts
from benchmarks.sides.base import GRETA_HOST_EXPERTS, PROCESS_BYTES, Setup, Team, wall_seconds
from benchmarks.works import Decode, Prefill, Trial

_SPARE = 32  # tokens a sequence: its last page may be a copy, and it keeps one to grow into
_SMALL_CARD_BYTES = 4 << 30
_JUDGED = 32  # of a prompt's last positions


class GretaModel(Team):
    def __init__(self, setup: Setup, trials: Sequence[Trial]) -> None:
        super().__init__(setup, trials)
        side, first = trials[0]
        self._random = np.random.default_rng(0)
        self._prompts = {work: self._new_prompts(work) for _, work in trials}
        self._llm = greta.LLM(
            first.model.file(setup.scratch),
            context=max(work.depth + work.tokens for _, work in trials) + _SPARE,
            cache_tokens=_cache_tokens(trials),
            speculate="off",
            **setup.placement(side),
        )

    @staticmethod
    def memory(trials: Sequence[Trial]) -> int:
        model = trials[0].work.model
        return PROCESS_BYTES + model.nbytes + _cache_tokens(trials) * model.shape.token_bytes

    def prepare(self, trial: Trial) -> None:
        work, prompts = trial.work, self._prompts[trial.work]
        answers = self._generate(prompts, 1)
        if isinstance(work, Prefill):
            self._check_prefill(work.model, prompts[0], answers[0].token_ids[0])
            return
        answers = self._generate(prompts, work.tokens + 1)
        for index in {0, len(prompts) - 1}:
            chosen = answers[index].token_ids
            reference.check_greedy(work.model, prompts[index] + chosen[:-1], chosen)
        peak = self._llm.device.memory_stats().peak
        if trial.side == GRETA_HOST_EXPERTS and peak >= _SMALL_CARD_BYTES:
            raise MemoryError(f"it took {peak:,} bytes of the card, which a small one lacks")

    def seconds(self, trial: Trial) -> Iterator[float]:
        work = trial.work
        while isinstance(work, Prefill):  # A repeat would come from the prefix cache.
            yield wall_seconds(partial(self._generate, self._new_prompts(work), 1))
        # Here the prompts do, and what remains of their prefill is timed alone and taken off.
        first_token = partial(self._generate, self._prompts[work], 1)
        all_tokens = partial(self._generate, self._prompts[work], work.tokens + 1)
        first_token()
        while True:
            before = min(wall_seconds(first_token) for _ in range(2))
            yield wall_seconds(all_tokens) - before

    def _check_prefill(self, model: Model, prompt: list[int], token: int) -> None:
        """Rounding changes some choices of experts, and each change leads to more in later layers.
        That puts one right token in twenty far behind, so experts are judged by many tokens."""
        count = _JUDGED if isinstance(model.shape.feed_forward, Experts) else 1
        prefixes = (prompt[:length] for length in range(1, len(prompt) + 1)[-count:-1])
        chosen = [self._generate([prefix], 1)[0].token_ids[0] for prefix in prefixes]
        reference.check_greedy(model, prompt, [*chosen, token])

    def _new_prompts(self, work: Prefill | Decode) -> list[list[int]]:
        length = work.tokens if isinstance(work, Prefill) else max(work.depth, 1)
        size = work.sequences, length
        return self._random.integers(work.model.shape.vocabulary, size=size).tolist()

    def _generate(self, prompts: list[list[int]], tokens: int) -> list[greta.Completion]:
        return self._llm.generate(prompts, max_tokens=tokens, ignore_eos=True)


def _cache_tokens(trials: Sequence[Trial]) -> int:
    return sum(work.sequences * (work.depth + work.tokens + _SPARE) for _, work in trials)
