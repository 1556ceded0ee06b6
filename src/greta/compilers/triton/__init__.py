"""Triton to cubin and hsaco. For greta's own kernels, only worker processes import Triton."""

import importlib.metadata
import json
from concurrent.futures import Future
from functools import cache
from typing import Any

from greta import telemetry
from greta.compilers import cache as disk
from greta.compilers.triton import pool, worker
from greta.compilers.triton.job import Job
from greta.drivers.protocol import Binary
from greta.errors import CompileError

__all__ = ["Job", "build_here", "start"]

_FORMAT = "1"  # Change this when an entry's layout or a worker's way of compiling changes.


def start(job: Job) -> Future[Binary]:
    """A future of the binary. On a cache miss, a worker starts to compile it."""
    name = disk.key(_FORMAT, version(), repr(job))
    binary: Future[Binary] = Future()
    if stored := disk.read(name):
        binary.set_result(_unpack(stored))
        return binary

    def finish(outcome: bytes | CompileError) -> None:
        if isinstance(outcome, CompileError):
            binary.set_exception(outcome)
        else:
            disk.write(name, outcome)
            binary.set_result(_unpack(outcome))

    pool.submit(job, finish)
    return binary


def build_here(function: Any, job: Job) -> Binary:
    """Compile a user's function in this process, as a worker could not import it. The user has
    already imported Triton."""
    name = disk.key(_FORMAT, version(), repr(job))
    if not (entry := disk.read(name)):
        settings = importlib.import_module("triton").knobs.compilation
        try:
            with telemetry.timer("kernel.compiled", kernel=job.function), settings.scope():
                settings.disable_line_info = True  # ptxas refuses a path that is not ASCII.
                entry = worker.entry(worker.build(job, function), job)
        except Exception as error:  # Triton raises whatever the failing stage does.
            raise CompileError(
                f"{job.function} did not compile for {job.architecture}{_explain(function, error)}"
            ) from None
        disk.write(name, entry)
    return _unpack(entry)


def _explain(function: Any, error: Exception) -> str:
    """The error's file, line and causes. Triton counts lines from the function's `def`."""
    where = ""
    if getattr(error, "src", None) == function.src:
        line = getattr(getattr(error, "node", None), "lineno", 1) - 1
        line += next(
            i for i, text in enumerate(function.raw_src) if text.lstrip().startswith("def ")
        )
        where = f", at {function.fn.__code__.co_filename}:{function.starting_line_number + line}"
    return f"{where}:\n" + "\n".join(map(str, worker.causes(error)))


@cache
def version() -> str:
    """PyTorch's builds install Triton under other names."""
    for distribution in ("triton", "pytorch-triton", "pytorch-triton-rocm", "triton-rocm"):
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    raise CompileError(
        "CUDA and HIP kernels need Triton, which is not installed; in greta's folder, run "
        '`pip install ".[cuda]"` or `pip install ".[rocm]"`'
    )


def _unpack(entry: bytes) -> Binary:
    """An entry is a line of JSON, then the code."""
    facts, _, code = entry.partition(b"\n")
    return Binary(code=code, **json.loads(facts))
