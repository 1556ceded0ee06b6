"""The process that imports Triton. It answers each job with a cache entry or an error's text."""

import dataclasses
import hashlib
import importlib
import json
import linecache
import os
import pickle
import sys
import tempfile
import types
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from greta.compilers.triton.job import Constant, Generated, Job, Parameter, Slot


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Anything that the compilers print would corrupt the answers.
    with tempfile.TemporaryDirectory(prefix="greta-triton-") as scratch:
        # Triton's environment variables would change the code without changing the cache key. Line
        # tables are turned off because they hold absolute paths.
        for name in list(os.environ):
            if name.startswith(("TRITON_", "MLIR_", "LLVM_", "AMDGCN_", "PTXAS_", "DISABLE_")):
                del os.environ[name]
        os.environ.update(TRITON_CACHE_DIR=scratch, TRITON_DISABLE_LINE_INFO="1")
        with suppress(EOFError, BrokenPipeError):
            while True:
                pickle.dump(_answer(pickle.load(sys.stdin.buffer)), answers)
                answers.flush()


def _answer(job: Job) -> bytes | str:
    try:
        kernel = build(job)
    except Exception as error:  # Triton raises whatever the failing stage does.
        return "\n".join(f"{type(cause).__name__}: {cause}" for cause in causes(error)[-2:])
    return entry(kernel, job)


def causes(error: BaseException) -> list[BaseException]:
    """The error, then what led to it."""
    return [error, *causes(error.__cause__)] if error.__cause__ else [error]


def entry(kernel: Any, job: Job) -> bytes:
    made = kernel.metadata
    facts = dict(
        name=made.name,
        threads=made.num_warps * made.target.warp_size,
        shared_bytes=made.shared,
        scratch_bytes=getattr(made, "global_scratch_size", 0),
        overlaps=job.overlaps,
    )
    return json.dumps(facts).encode() + b"\n" + bytes(kernel.kernel)


def build(job: Job, function: Any = None) -> Any:
    """Triton's compiled kernel, with fewer pipeline stages if shared memory demands it."""
    import triton
    from triton.backends.compiler import GPUTarget

    function = function or getattr(importlib.import_module(job.module), job.function)
    name = job.architecture
    if name.startswith("sm_"):
        target = GPUTarget("cuda", int(name[3:]), 32)
    else:
        target = GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)

    options = dict(job.options)
    known = dataclasses.asdict(triton.compiler.make_backend(target).parse_options({}))
    if unknown := options.keys() - known.keys():  # Triton would ignore them.
        raise ValueError(f"Triton has no option {', '.join(unknown)} for {name}")
    for stages in range(options.get("num_stages", known["num_stages"]), 0, -1):
        kernel = triton.compile(_source(job, function), target, {**options, "num_stages": stages})
        made = kernel.metadata
        if getattr(made, "global_scratch_size", 0) > job.scratch:
            raise ValueError("it needs more of Triton's scratch memory than it is given")
        if made.shared <= job.shared_memory:
            return kernel
    raise ValueError(f"it needs {made.shared:,} bytes of shared memory, of {job.shared_memory:,}")


def _source(job: Job, function: Any) -> Any:
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    names, slots = function.arg_names, dict(job.slots)
    passed = [name for name, slot in job.slots if not isinstance(slot, Constant)]
    if set(names) != set(slots) or passed != [name for name in names if name in passed]:
        raise TypeError(f"it takes ({', '.join(names)}), but was given ({', '.join(slots)})")
    leaves = dict(_leaves((), tuple(slots[name] for name in names)))
    return (GluonASTSource if function.is_gluon() else ASTSource)(
        function,
        {name: _type(slots[name]) for name in names},
        {path: _value(leaf.value) for path, leaf in leaves.items() if isinstance(leaf, Constant)},
        {
            path: [["tt.divisibility", 16]]
            for path, leaf in leaves.items()
            if isinstance(leaf, Parameter) and leaf.by_16
        },
    )


def _value(constant: Any) -> Any:
    return _function(constant.source) if isinstance(constant, Generated) else constant


@cache
def _function(source: str) -> Any:
    """Triton reads a function's text through `inspect`, and tells functions apart by name."""
    name = f"greta_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module, path = types.ModuleType(name), f"<{name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), vars(module))
    return module.generated


def _leaves(path: tuple[int, ...], slot: Slot) -> Iterator[tuple[tuple[int, ...], Slot]]:
    if isinstance(slot, Parameter | Constant):
        yield path, slot
    else:
        for index, inner in enumerate(slot):
            yield from _leaves((*path, index), inner)


def _type(slot: Slot) -> Any:
    if isinstance(slot, Parameter):
        return slot.type
    return "constexpr" if isinstance(slot, Constant) else tuple(map(_type, slot))
