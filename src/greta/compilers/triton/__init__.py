"""Triton to cubin and hsaco. It compiles in processes of its own and is never imported here."""

import importlib.metadata
import json
from concurrent.futures import Future
from functools import cache

from greta.compilers import cache as disk
from greta.compilers.triton import pool
from greta.compilers.triton.job import Job
from greta.drivers.protocol import Binary
from greta.errors import CompileError

__all__ = ["Job", "start"]

_FORMAT = "1"  # of an entry, and of what a worker does with a job


def start(job: Job) -> Future[Binary]:
    """The kernel, from the cache if it can, else from a compilation that begins now."""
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
