"""The time that a work would take at the device's measured read bandwidth."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from statistics import median

import torch

from benchmarks.sides.base import GRETA, Setup, Team, torch_seconds
from benchmarks.works import Trial
from greta.diagnostics.bench import read_bandwidth

_BYTES = 2 << 30


class Bandwidth(Team):
    def __init__(self, setup: Setup, trials: Sequence[Trial]) -> None:
        super().__init__(setup, trials)
        self._device = setup.open(GRETA)

    def prepare(self, trial: Trial) -> None:
        if trial == self.trials[0] and self.setup.has_graphs:
            self._ours()
            self._torch()
            self._device.empty_cache()

    def seconds(self, trial: Trial) -> Iterator[float]:
        return (trial.work.traffic / rate for rate in self._rates)

    @cached_property
    def _rates(self) -> list[float]:
        """The read rates of the faster kernel: greta's checksum, or PyTorch's sum."""
        return self._torch() if self.setup.tiny else max(self._ours(), self._torch(), key=median)

    def _ours(self) -> list[float]:
        return [read_bandwidth(self._device) for _ in range(self.setup.repeats)]

    def _torch(self) -> list[float]:
        setup = self.setup
        data = torch.rand((_BYTES >> 10 * setup.tiny) // 4, device=setup.torch_device)
        times = torch_seconds(data.sum, setup, replays=4)
        return [data.nbytes / seconds for seconds in islice(times, setup.repeats)]
