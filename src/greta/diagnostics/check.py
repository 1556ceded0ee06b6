"""Checking a device: ops against float64 NumPy, and the invariance of a small model's bits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from greta.diagnostics import bounds, compiling
from greta.diagnostics.cases import CASES, ESSENTIAL, Case, Matrices
from greta.diagnostics.random_model import small_checkpoint
from greta.dtypes import Array
from greta.errors import Error
from greta.llm import LLM, Completion
from greta.ops.elementwise import add, copy, fill
from greta.ops.planner import plan
from greta.ops.weight import Weight
from greta.runtime import internal
from greta.runtime.device import Device
from greta.runtime.device import device as open_device

_MODEL_ERROR = 2**-5  # of the largest logit; two layers of bfloat16 products stay well within it
_GRAPHS, _LAUNCHES = 4, 8


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    detail: str


def run(device: Device, everything: bool = False) -> Iterator[Outcome]:
    """Each outcome as it becomes known. An error in one check fails it, and the rest go on."""
    table = {name: CASES[name]() for name in (CASES if everything else ESSENTIAL)}
    for name, case in table.items():
        _attempt(name, partial(_prepare, device, case))  # Any error recurs below.
    for name, case in table.items():
        yield _attempt(name, partial(check_op, device, case))
    yield _attempt("the driver's graphs against eager launches", partial(_check_graphs, device))
    for name, check in _ModelChecks(device).all().items():
        yield _attempt(name, check)


def _attempt(name: str, check: Callable[[], tuple[bool, str]]) -> Outcome:
    try:
        return Outcome(name, *check())
    except Error as error:
        return Outcome(name, False, f"{type(error).__name__}: {error}")


def upload(device: Device, operand: Any) -> Any:
    if isinstance(operand, Matrices):
        return Weight(operand.each, device, operand.formats, experts=operand.experts)
    return device.tensor(operand) if isinstance(operand, np.ndarray) else operand


def _uploaded(device: Device, case: Case) -> dict[str, Any]:
    return {name: upload(device, x) for name, x in (case.operands | {"out": case.out}).items()}


def _prepare(device: Device, case: Case) -> tuple[bool, str]:
    operands = _uploaded(device, case)
    compiling.begin(device, lambda: plan(case.intent, device)(**operands))
    return True, ""


def check_op(device: Device, case: Case) -> tuple[bool, str]:
    chosen, operands = plan(case.intent, device), _uploaded(device, case)
    found = chosen(**operands)
    tensors = [
        *(found if isinstance(found, tuple) else [found]),
        *(operands[x] for x in case.written),
    ]
    worst = max(bounds.shares(case, internal.info(device), [x.numpy() for x in tensors]))
    return worst <= 1, f"{chosen.path}, at {worst:.2f} of its bound"


def _check_graphs(device: Device) -> tuple[bool, str]:
    """A faulty driver gives stale data only now and then, and mostly from a graph's copies."""
    if not device._native_graphs:
        return True, "they are turned off"
    stream, size = device.stream(), 4096
    source, result = (device.empty(size, "int32", "pinned") for _ in range(2))

    def work() -> None:
        copy(x := device.empty(size, "int32"), source)
        copy(y := device.empty(size, "int32"), add(x, x))
        copy(result, add(y, x))

    def outcome(launch: Callable[[], None]) -> bytes:
        result.numpy()[:] = -1
        with stream:
            launch()
        stream.synchronize()
        return result.numpy().tobytes()

    for made in range(_GRAPHS):
        with stream.capture() as graph:
            work()
        for launched in range(_LAUNCHES):
            source.numpy()[:] = np.arange(size) + made * _LAUNCHES + launched
            if outcome(graph.launch) != outcome(work):
                which = f"launch {launched + 1} of graph {made + 1}"
                return False, f"{which} differs; set GRETA_GRAPHS=false"
    return True, f"identical in {_GRAPHS * _LAUNCHES} launches"


class _ModelChecks:
    def __init__(self, device: Device) -> None:
        self._device = device
        ids = np.random.default_rng(0).integers(1000, size=(6, 45)).tolist()
        self._prompt, self._crowd = ids[0], [row[: 5 + 7 * i] for i, row in enumerate(ids[1:])]
        self._usual = cache(lambda: self._answer(self._load()))

    def all(self) -> dict[str, Callable[[], tuple[bool, str]]]:
        others = {
            "on another run": lambda: self._answer(self._load()),
            "in a batch": lambda: self._answer(self._load(), self._crowd),
            "in other prefill chunks": lambda: self._answer(self._load(prefill_chunk=16)),
            "without a graph": self._eagerly,
            "from the prefix cache": self._twice,
        }
        checks = {f"same bits {name}": partial(self._same, other) for name, other in others.items()}
        return {"a model's logits against the CPU's": self._against_cpu, **checks}

    def _load(self, **options: Any) -> LLM:
        """With NaN in every slot of the cache, so that reading an unused one shows."""
        llm = LLM(small_checkpoint(), self._device, context=64, max_batch=8, **options)
        for pool in llm._engine.cache.pools:
            fill(pool, np.nan)
        self._device.synchronize()
        return llm

    def _answer(self, llm: LLM, crowd: list[list[int]] | None = None) -> Completion:
        prompts = [*(crowd or ()), self._prompt]
        return llm.generate(prompts, max_tokens=6, temperature=1, seed=1, logprobs=True)[-1]

    def _eagerly(self) -> Completion:
        llm = self._load()
        llm._engine.runner.eager = True
        return self._answer(llm)

    def _twice(self) -> Completion:
        llm = self._load()
        self._answer(llm)
        return self._answer(llm)

    def _same(self, other: Callable[[], Completion]) -> tuple[bool, str]:
        want, got = self._usual(), other()
        if (got.token_ids, got.logprobs) == (want.token_ids, want.logprobs):
            return True, "identical"
        return False, f"{got.token_ids} {got.logprobs}, but alone {want.token_ids} {want.logprobs}"

    def _against_cpu(self) -> tuple[bool, str]:
        got: Array = self._load().logits(self._prompt)
        want = LLM(small_checkpoint(), open_device("cpu"), context=64).logits(self._prompt)
        worst = bounds.share(got, want, _MODEL_ERROR * abs(want).max(axis=-1, keepdims=True))
        return worst < 1, f"at {worst:.2f} of its bound"
