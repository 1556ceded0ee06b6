"""An embedding model with its real weights, from token ids to unit vectors on the host."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

import greta
from benchmarks.sides.base import GRETA, Setup, Team, wall_seconds
from benchmarks.works import Trial
from greta.dtypes import Array

_BATCH = 32  # sentence-transformers' default. It sorts by length first, as is done here.


class Embedders(Team):
    """Runs greta and PyTorch in one process, so that their results can be compared."""

    def __init__(self, setup: Setup, trials: Sequence[Trial]) -> None:
        import transformers

        super().__init__(setup, trials)
        name = trials[0].work.model
        self._llm = greta.LLM(name, setup.open(GRETA))
        self._torch = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)

    def prepare(self, trial: Trial) -> None:
        texts = trial.work.texts()
        np.testing.assert_allclose(self._llm.embed(texts), self._in_torch(texts), atol=1e-3)

    def seconds(self, trial: Trial) -> Iterator[float]:
        run = partial(
            self._llm.embed if trial.side == GRETA else self._in_torch, trial.work.texts()
        )
        while True:
            yield wall_seconds(run)

    @torch.inference_mode()
    def _in_torch(self, texts: list[list[int]]) -> Array:
        order = sorted(range(len(texts)), key=lambda i: -len(texts[i]))
        rows = []
        for start in range(0, len(texts), _BATCH):
            batch = [torch.tensor(texts[i]) for i in order[start : start + _BATCH]]
            ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
            states = self._torch(ids, attention_mask=(mask := ids > 0)).last_hidden_state
            rows.append(torch.nn.functional.normalize((states * mask[..., None]).sum(1)))
        return torch.cat(rows).numpy()[np.argsort(order)]
