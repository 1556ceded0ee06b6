"""Prefill and decode rates, through the same engine as every other request."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from greta import dtypes
from greta.diagnostics import tune as tuner
from greta.diagnostics.random_model import is_random, random_checkpoint
from greta.errors import Unsupported
from greta.intents import Checksum
from greta.intents.elementwise import copy_as
from greta.llm import LLM
from greta.llm.checkpoints import open_checkpoint
from greta.llm.engine import Sampling
from greta.llm.placement import Placement
from greta.ops.planner import family, plan
from greta.runtime import internal
from greta.runtime.device import Device

_BANDWIDTH_BYTES = 1 << 30  # larger than a CPU's caches; a discrete GPU reads four times this


@dataclass(frozen=True)
class Rate:
    """Tokens a second, over several runs."""

    tokens: int
    median: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class Report:
    model: str
    dtype: str  # of the KV cache
    formats: tuple[str, ...]  # of the weights, the commonest first
    device: str  # the first, if there are several
    device_name: str
    placement: str  # all the devices, with their layers
    prefill: Rate
    decode: Rate
    bytes_per_token: int
    bandwidth_gb_s: float  # measured read bandwidth; with several devices, the effective one
    bandwidth_share: float  # the fraction of that bandwidth that decode reaches
    tuning: tuple[tuner.Gain, ...] = ()


def run(
    model: str,
    where: Device | Placement,
    prefill: int,
    decode: int,
    repeats: int,
    revision: str | None = None,
    quantize: str | None = None,
    tune: bool = False,
    watched: AbstractContextManager[None] | None = None,
    numerics: Any = "invariant",
) -> Report:
    """Run the benchmark. The context manager `watched` is entered around the timed runs only."""
    placement = where if isinstance(where, Placement) else Placement((where,))
    device = placement.devices[0]
    if tune and not placement.layout.is_whole:
        raise Unsupported("--tune times one device; leave out --split and --experts-device")
    if tune and numerics == "portable":
        raise Unsupported("the portable kernels have no tiles to tune; leave out --tune")
    if tune and not family(device).search:
        raise Unsupported(
            f"{device.id} has one kernel for each product, so there is nothing to tune; "
            "--tune is for GPUs"
        )
    if is_random(model):
        checkpoint, quantize = random_checkpoint(model, quantize), None
    else:
        checkpoint = open_checkpoint(model, revision)
    bandwidths = {each: read_bandwidth(each) for each in placement.all_devices}
    context = max(prefill + 1, decode + 2)
    options = dict(quantize=quantize, context=context, numerics=numerics) | placement.options()
    # Random weights repeat themselves, and drafts would hide what a step costs.
    with LLM(checkpoint, speculate="off", **options) as llm:
        weights, random = llm._engine.model, np.random.default_rng(0)
        gains = tuner.tune(weights, prefill) if tune else []

        def prompt(tokens: int) -> list[int]:
            """A new one each time, as a repeat would come from the prefix cache."""
            return [int(i) for i in random.integers(weights.config.vocabulary, size=tokens)]

        with watched or nullcontext():
            prefill_rate = _rate(prefill, repeats, lambda: _prefill_seconds(llm, prompt(prefill)))
            decode_rate = _rate(decode, repeats, lambda: _decode_seconds(llm, prompt(1), decode))
    seconds = sum(nbytes / bandwidths[each] for each, nbytes in weights.bytes_read().items())
    bandwidth = weights.bytes_per_token / seconds
    return Report(
        model=llm.name,
        dtype=str(weights.cache_format.dtype),
        formats=weights.formats,
        device=llm.device.id,
        device_name=llm.device.name,
        placement=str(weights.placement),
        prefill=prefill_rate,
        decode=decode_rate,
        bytes_per_token=weights.bytes_per_token,
        bandwidth_gb_s=bandwidth / 1e9,
        bandwidth_share=decode_rate.median * weights.bytes_per_token / bandwidth,
        tuning=tuple(gains),
    )


def read_bandwidth(device: Device) -> float:
    """Bytes a second: the best of several passes of a kernel that only reads."""
    info = internal.info(device)
    wanted = _BANDWIDTH_BYTES * (1 if info.shares_host_memory else 4)
    rows = min(wanted, info.max_allocation, info.memory_bytes // 8) // (4 * Checksum.WORDS)
    row = device.tensor(
        np.random.default_rng(0).integers(2**32, size=Checksum.WORDS, dtype=np.uint32)
    )
    data = plan(copy_as(dtypes.uint32), device)(internal.broadcast(row, (rows, Checksum.WORDS)))
    checksum, stream, passes = plan(Checksum(), device), device.stream(), 4
    with stream.capture() as graph:
        sums = device.empty(rows, "uint32")
        for _ in range(passes):
            checksum(data, out=sums)
    device.synchronize()
    milliseconds = []
    for _ in range(5):
        graph.launch(stream)  # so that the device is busy while the host queues the rest
        start = stream.record()
        graph.launch(stream)
        milliseconds.append(stream.record() - start)
    return passes * data.nbytes / min(milliseconds) * 1e3


def _rate(tokens: int, repeats: int, seconds: Callable[[], float]) -> Rate:
    seconds()  # compiles and captures
    rates = [tokens / seconds() for _ in range(repeats)]
    return Rate(tokens, statistics.median(rates), min(rates), max(rates))


def _prefill_seconds(llm: LLM, prompt: list[int]) -> float:
    start = time.perf_counter()
    llm.generate([prompt], max_tokens=1)
    return time.perf_counter() - start


def _decode_seconds(llm: LLM, prompt: list[int], tokens: int) -> float:
    """From the first token, which prefill gives, to the last."""
    job = llm._prompter.job(prompt, Sampling(max_tokens=tokens + 1, ignore_eos=True))
    times = [time.perf_counter() for _ in llm._run([job])]
    return times[-1] - times[0]
