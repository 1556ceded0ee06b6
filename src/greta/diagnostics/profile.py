"""`greta.profile()`: a table of kernels by device time, and a trace for Perfetto."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greta.errors import InvalidArgument
from greta.runtime.profiler import Interval, Profiler, Submission


@dataclass(frozen=True)
class KernelTotal:
    """All runs of one kernel on one device. Copies and fills count as kernels."""

    device: str
    name: str
    calls: int
    seconds: float
    nbytes: int
    flops: int
    bounded: bool  # whether those two are upper bounds, as for attention that skips keys

    @property
    def bytes_per_second(self) -> float:
        return self.nbytes / self.seconds if self.seconds else 0

    @property
    def flops_per_second(self) -> float:
        return self.flops / self.seconds if self.seconds else 0


class Profile:
    """Made by `greta.profile`, and complete once its block has ended. It prints as the table."""

    def __init__(self, submissions: list[Submission]) -> None:
        self._submissions = submissions

    @property
    def kernels(self) -> list[KernelTotal]:
        """The longest first."""
        runs: defaultdict[tuple[str, str], list[Interval]] = defaultdict(list)
        for submission in self._submissions:
            for run in submission.intervals:
                runs[submission.device, run.name].append(run)
        totals = (
            KernelTotal(
                *key,
                calls=len(same),
                seconds=sum(run.seconds for run in same),
                nbytes=sum(run.nbytes for run in same),
                flops=sum(run.flops for run in same),
                bounded=any(run.bounded for run in same),
            )
            for key, same in runs.items()
        )
        return sorted(totals, key=lambda total: -total.seconds)

    def table(self) -> str:
        kernels = self.kernels
        whole = sum(kernel.seconds for kernel in kernels) or 1
        rows = [("kernel", "device", "calls", "total ms", "share", "mean us", "GB/s", "GFLOP/s")]
        rows += (
            (
                kernel.name,
                kernel.device,
                f"{kernel.calls:,}",
                f"{kernel.seconds * 1e3:,.3f}",
                f"{kernel.seconds / whole:.1%}",
                f"{kernel.seconds * 1e6 / kernel.calls:,.1f}",
                _rate(kernel.bytes_per_second, kernel.bounded),
                _rate(kernel.flops_per_second, kernel.bounded),
            )
            for kernel in kernels
        )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(
                cell.ljust(width) if column < 2 else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in rows
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace in Chrome's JSON format: one process per device, one thread per stream."""
        try:
            with Path(path).open("w", encoding="utf-8") as file:
                file.write('{"displayTimeUnit": "ns", "traceEvents": [')
                for index, event in enumerate(self._events()):
                    file.write("," * bool(index) + f"\n{json.dumps(event)}")
                file.write("\n]}\n")
        except OSError as error:
            raise InvalidArgument(f"cannot write the trace: {error}") from None

    def __str__(self) -> str:
        return self.table()

    def _events(self) -> Iterator[dict[str, Any]]:
        devices: dict[str, int] = {}
        ends: dict[tuple[str, int], float] = {}
        for device, stream, graph, runs in self._submissions:
            where = dict(pid=devices.setdefault(device, len(devices) + 1), tid=stream + 1)
            if (device, stream) not in ends:
                yield dict(ph="M", name="process_name", args=dict(name=device), **where)
                yield dict(ph="M", name="thread_name", args=dict(name=f"stream {stream}"), **where)
            # Slices of a thread must nest, so times are rounded to 1/8 us, which adds exactly.
            edges = [ends.get((device, stream), 0.0)]
            for seconds in (runs[0].start, *(run.start + run.seconds for run in runs)):
                edges.append(max(edges[-1], round(seconds * 8e6) / 8))
            ends[device, stream] = edges[-1]
            if graph:
                span = dict(ts=edges[1], dur=edges[-1] - edges[1])
                yield dict(ph="X", name="graph", cat="graph", **span, **where)
            for run, start, end in zip(runs, edges[1:], edges[2:], strict=False):
                cost, span = (
                    dict(bytes=run.nbytes, flops=run.flops),
                    dict(ts=start, dur=end - start),
                )
                yield dict(ph="X", name=run.name, cat="kernel", args=cost, **span, **where)


def _rate(per_second: float, bounded: bool) -> str:
    return "<" * bounded + f"{per_second / 1e9:,.2f}" if per_second else "-"


@contextmanager
def profile() -> Iterator[Profile]:
    """Time each kernel that any thread queues within the block, in graphs too.

    The end of the block waits for that work.
    """
    profiler = Profiler()
    profiler.start()
    try:
        yield Profile(profiler.submissions)
    finally:
        profiler.stop()
