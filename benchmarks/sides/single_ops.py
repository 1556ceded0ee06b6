"""Single ops, in greta and in PyTorch, on the same operands."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import greta
from benchmarks import reference
from benchmarks.ops import EagerCall, Op, Shapes
from benchmarks.sides import base
from benchmarks.sides.base import OURS, Setup, Team
from benchmarks.works import Trial
from greta import dtypes
from greta.dtypes import Array

_STREAMED_BYTES = 400 << 20  # over all copies: several times an H200's L2 cache
_EAGER_CALLS = 200  # few enough for the driver's queue, so that the host never waits
_PERIOD = 1_000_003
_BACKENDS = {base.FLASH: SDPBackend.FLASH_ATTENTION, base.CUDNN: SDPBackend.CUDNN_ATTENTION}


class SingleOps(Team):
    def __init__(self, setup: Setup, trials: Sequence[Trial]) -> None:
        super().__init__(setup, trials)
        self._device = setup.open(trials[0].side)
        self._placed: dict[tuple[bool, Shapes], list[tuple[Any, ...]]] = {}
        # One capture compiles all the kernels in parallel. Any error recurs in `prepare`.
        calls = [self._greta_call(work) for side, work in trials if side in OURS]
        with suppress(greta.Error), self._device.default_stream.capture():
            for call in calls:
                call(0, None)

    @staticmethod
    def memory(trials: Sequence[Trial]) -> int:
        distinct = {op.streamed for _, op in trials}
        return base.PROCESS_BYTES + 2 * sum(_copies(each) * _nbytes(each) for each in distinct)

    def prepare(self, trial: Trial) -> None:
        side, op = trial
        operands = self._torch_inputs(op) + self._streamed(op, ours=False)[0]
        if side in OURS:
            result = self._to_torch(self._greta_call(op)(0, None).numpy())
        else:
            result = self._torch_call(trial)(0)
        reference.check_rows(result, op.expected(*operands))
        self._device.empty_cache()

    def seconds(self, trial: Trial) -> Iterator[float]:
        side, op = trial
        if isinstance(op, EagerCall):
            return self._host_seconds(trial)
        copies = _copies(op.streamed)
        count = copies * math.ceil(op.calls / copies)
        if side in OURS:
            call = self._greta_call(op)
            out = call(0, None)
            times = base.greta_seconds(lambda: _repeat(count, call, out), self._device)
        else:
            peer = self._torch_call(trial)
            times = base.torch_seconds(lambda: _repeat(count, peer), self.setup)
        return (seconds / count for seconds in times)

    def versions(self) -> dict[str, str]:
        if not any(side == base.CUDNN for side, _ in self.trials):
            return {}
        return {"cuDNN": str(torch.backends.cudnn.version())}

    def _host_seconds(self, trial: Trial) -> Iterator[float]:
        """Each side allocates its result."""
        side, op = trial
        if side in OURS:
            call, (weight,) = greta.linear, self._streamed(op, ours=True)[0]
            (x,), wait = map(self._device.tensor, _arrays(op.inputs)), self._device.synchronize
        else:
            call, (weight,) = torch.nn.functional.linear, self._streamed(op, ours=False)[0]
            (x,), wait = self._torch_inputs(op), torch.get_device_module(weight.device).synchronize

        def run() -> None:
            for _ in range(_EAGER_CALLS):
                call(x, weight)

        run()
        while True:
            wait()
            seconds = base.wall_seconds(run)
            wait()
            yield seconds / _EAGER_CALLS

    def _greta_call(self, op: Op) -> Callable[[int, greta.Tensor | None], greta.Tensor]:
        inputs = [self._device.tensor(array) for array in _arrays(op.inputs)]
        copies = self._streamed(op, ours=True)
        return lambda turn, out: op.in_greta(*inputs, *copies[turn % len(copies)], out=out)

    def _torch_call(self, trial: Trial) -> Callable[[int], torch.Tensor]:
        side, op = trial
        inputs, copies = self._torch_inputs(op), self._streamed(op, ours=False)
        function = _compiled(op) if side in (base.EPILOGUE, base.COMPILED) else op.in_torch

        def call(turn: int) -> torch.Tensor:
            with sdpa_kernel(_BACKENDS[side]) if side in _BACKENDS else nullcontext():
                return function(*inputs, *copies[turn % len(copies)])

        return call

    def _streamed(self, op: Op, ours: bool) -> list[tuple[Any, ...]]:
        """Ops of one team that stream the same shapes share the copies."""
        if (key := (ours, op.streamed)) not in self._placed:
            arrays = _arrays(op.streamed, streamed=True)
            self._placed[key] = [
                op.place(self._device, *arrays) if ours else tuple(map(self._to_torch, arrays))
                for _ in range(_copies(op.streamed))
            ]
        return self._placed[key]

    def _torch_inputs(self, op: Op) -> tuple[torch.Tensor, ...]:
        return tuple(map(self._to_torch, _arrays(op.inputs)))

    def _to_torch(self, array: Array) -> torch.Tensor:
        bits = torch.from_numpy(array.view(np.int16))
        return bits.to(self.setup.torch_device, copy=True).view(torch.bfloat16)


def _nbytes(shapes: Shapes) -> int:
    return 2 * sum(map(math.prod, shapes))


def _copies(streamed: Shapes) -> int:
    """Enough copies to overflow the caches. The tiny operands of tests and eager calls get one."""
    nbytes = _nbytes(streamed)
    return math.ceil(_STREAMED_BYTES / nbytes) if nbytes > 1 << 20 else 1


def _repeat(count: int, call: Callable[..., object], *arguments: object) -> None:
    for turn in range(count):
        call(turn, *arguments)


@cache
def _compiled(op: Op) -> Callable[..., torch.Tensor]:
    return torch.compile(op.in_torch, dynamic=False, fullgraph=True)


def _arrays(shapes: Shapes, streamed: bool = False) -> list[Array]:
    """Slices of one normally distributed sequence. Weights are scaled to preserve variance."""
    arrays = []
    for index, shape in enumerate(shapes):
        deviation = shape[1] ** -0.5 if streamed and len(shape) == 2 else 1
        size, start = math.prod(shape), 4096 * (2 * index + streamed)
        sequence = _sequence(deviation, 1 << (start + size).bit_length())
        arrays.append(sequence[start : start + size].reshape(shape))
    return arrays


@cache
def _sequence(deviation: float, length: int) -> Array:
    period = np.random.default_rng(0).normal(0, deviation, min(length, _PERIOD))
    return np.resize(period.astype(dtypes.bfloat16).view(np.int16), length).view(dtypes.bfloat16)
