"""A model through `greta.LLM`."""

from collections.abc import Sequence

import greta
from benchmarks import reference
from benchmarks.models import Model
from benchmarks.shapes import Experts
from benchmarks.sides import generating
from benchmarks.sides.base import GRETA_HOST_EXPERTS, GRETA_PORTABLE, PROCESS_BYTES, Setup
from benchmarks.sides.generating import SEQUENCES_UNDER_LOAD, Generating, Tokens
from benchmarks.works import Prefill, Requests, Trial

_SMALL_CARD_BYTES = 4 << 30
_JUDGED_POSITIONS = 32  # the last ones of a prompt
_JUDGED_REQUESTS = 4  # spread evenly, from the first that is admitted to the last


class GretaModel(Generating):
    def __init__(self, setup: Setup, trials: Sequence[Trial]) -> None:
        super().__init__(setup, trials)
        side, first = trials[0]
        options = setup.placement(side)
        if any(isinstance(work, Requests) for _, work in trials):
            options["max_batch"] = SEQUENCES_UNDER_LOAD
        self._llm = greta.LLM(
            first.model.stored.file(setup.scratch),
            quantize=first.model.quantize,
            context=generating.context(trials),
            cache_tokens=generating.cache_tokens(trials),
            speculate="off",
            numerics="portable" if side == GRETA_PORTABLE else "invariant",
            **options,
        )

    @staticmethod
    def memory(trials: Sequence[Trial]) -> int:
        model = trials[0].work.model
        cache_bytes = generating.cache_tokens(trials) * model.shape.token_bytes
        return PROCESS_BYTES + model.loaded_bytes + cache_bytes

    def prepare(self, trial: Trial) -> None:
        side, work = trial
        pairs = list(zip(self.prompts[work], self.warm_up(work), strict=True))
        last = len(pairs) - 1
        if isinstance(work, Prefill):
            self._check_prefill(work.model, *pairs[0])
        elif isinstance(work, Requests):
            judged = {last * i // (_JUDGED_REQUESTS - 1) for i in range(_JUDGED_REQUESTS)}
            reference.check_sampled(work.model, [pairs[i] for i in judged], **work.sampling)
        else:
            for prompt, answer in (pairs[i] for i in {0, last}):
                reference.check_greedy(work.model, prompt + answer[:-1], answer)
        peak = self._llm.device.memory_stats().peak
        if side == GRETA_HOST_EXPERTS and peak >= _SMALL_CARD_BYTES:
            raise MemoryError(f"it took {peak:,} bytes of the card, which a small one lacks")

    def generate(self, prompts: Tokens, tokens: int, **sampling: float) -> Tokens:
        seeds = list(range(len(prompts))) if sampling else None  # so that draws are independent
        answers = self._llm.generate(
            prompts, max_tokens=tokens, ignore_eos=True, seed=seeds, **sampling
        )
        return [answer.token_ids for answer in answers]

    def _check_prefill(self, model: Model, prompt: list[int], answer: list[int]) -> None:
        """Check the first token, or for noisier models the token after each of several prefixes.

        In an MoE model, rounding changes some routing choices, and the changes compound through the
        layers. That leaves one correct token in twenty far below the reference's best. A model
        quantised at load time is noisy too, as the reference keeps the file's weights.
        """
        noisy = isinstance(model.shape.feed_forward, Experts) or model.quantize
        count = _JUDGED_POSITIONS if noisy else 1
        prefixes = (prompt[:length] for length in range(1, len(prompt) + 1)[-count:-1])
        chosen = [self.generate([prefix], 1)[0][0] for prefix in prefixes]
        reference.check_greedy(model, prompt, chosen + answer)
