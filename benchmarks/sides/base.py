"""What every side has in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import greta
from benchmarks.works import Trial
from greta.drivers.vendor import VendorDriver, cards
from greta.drivers.vulkan import VulkanDriver, adapters

GRETA = "greta"
GRETA_SHARED = "greta, with the kernels that AMD shares"
GRETA_PLAIN = "greta, without cooperative matrices"
GRETA_PORTABLE = "greta, with portable numerics"
GRETA_SPLIT = "greta, split in two on one card"
GRETA_HOST_EXPERTS = "greta, with its experts on the CPU"
LLAMA_CPP = "llama.cpp"
LLAMA_CPP_KHR = "llama.cpp, with KHR cooperative matrices only"
LLAMA_CPP_PLAIN = "llama.cpp, without cooperative matrices"
LLAMA_CPP_HOST_EXPERTS = "llama.cpp, with its experts on the CPU"
VLLM = "vLLM"
COMPILED = "compiled PyTorch"
FLOAT32 = "PyTorch in fp32"
CUBLAS = "cuBLAS"
EPILOGUE = "cuBLAS with a compiled epilogue"
FLASH = "PyTorch's flash kernel"
SDPA = "PyTorch's scaled_dot_product_attention"
CUDNN = "cuDNN"
EAGER = "PyTorch's linear"
BANDWIDTH = "read bandwidth"

PROCESS_BYTES = 600 << 20  # what a driver and its libraries take of a GPU's memory

OURS = (GRETA, GRETA_SHARED, GRETA_PLAIN, GRETA_PORTABLE, GRETA_SPLIT, GRETA_HOST_EXPERTS)


@dataclass(frozen=True)
class Setup:
    device: str  # as `Device.id` spells it
    scratch: Path
    repeats: int
    llama_bench: str | None
    tiny: bool

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.device.replace("rocm", "cuda") if self.has_graphs else "cpu")

    @property
    def has_graphs(self) -> bool:
        """Whether PyTorch reaches this GPU."""
        return self.kind in ("cuda", "rocm")

    @property
    def alternates(self) -> bool:
        """Whether processes alternate run by run. Only on the CPU do all their models fit."""
        return self.kind == "cpu"

    def open(self, side: str) -> greta.Device:
        if side == GRETA_PLAIN and self.kind == "vulkan":
            adapter = adapters()[greta.hardware.select(self.device)[1]]
            return greta.Device(VulkanDriver(replace(adapter, matrix_size=None)))
        return greta.device(self.device)

    def placement(self, side: str) -> dict[str, Any]:
        """The options of `greta.LLM` that say where a model goes."""
        device = self.open(side)
        if side == GRETA_SPLIT:
            return {"split": [device, self._open_again()]}
        return {"device": device, "experts_device": "cpu" if side == GRETA_HOST_EXPERTS else None}

    def _open_again(self) -> greta.Device:
        """The same card as a second Device, with its own memory pool and streams."""
        index = greta.hardware.select(self.device)[1]
        if self.kind == "vulkan":
            return greta.Device(VulkanDriver(adapters()[index]))
        if self.has_graphs:
            return greta.Device(VendorDriver(cards(self.kind)[index]))
        return greta.device(self.device)


class Team(ABC):
    """Trials that share a process.

    The constructor and `prepare` are slow, and run in parallel with other teams'. `seconds` runs
    with nothing else on the machine.
    """

    opens_gpu = True  # whether the worker opens the GPU in PyTorch before it makes the team

    def __init__(self, setup: Setup, trials: Sequence[Trial]) -> None:
        self.setup, self.trials = setup, trials

    @staticmethod
    def memory(trials: Sequence[Trial]) -> int:
        """An estimate of the device memory that the team holds while it waits to be timed."""
        return PROCESS_BYTES

    @abstractmethod
    def prepare(self, trial: Trial) -> None:
        """Compile, and check the result."""

    @abstractmethod
    def seconds(self, trial: Trial) -> Iterator[float]:
        """Yield the times of successive warm runs."""

    def versions(self) -> dict[str, str]:
        return {}


def wall_seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def torch_seconds(run: Callable[[], object], setup: Setup, replays: int = 1) -> Iterator[float]:
    """Yield the times of successive runs. On a GPU, they are graph replays timed by events."""
    run()
    while not setup.has_graphs:
        yield wall_seconds(run)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    while True:
        graph.replay()  # so that the device is busy while the host queues the rest
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        yield start.elapsed_time(end) / replays / 1e3


def greta_seconds(run: Callable[[], object], device: greta.Device) -> Iterator[float]:
    """As `torch_seconds`."""
    stream = device.default_stream
    with stream.capture() as graph:
        run()
    while True:
        graph.launch()
        start = stream.record()
        graph.launch()
        yield (stream.record() - start) / 1e3
