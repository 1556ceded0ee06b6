"""`greta.fuse`: `trace` records a function's ops, and `program` runs them in few launches."""

import functools
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, Generic, NamedTuple, TypeVar

from greta.errors import InvalidArgument
from greta.ops import replay
from greta.ops.fuse import trees
from greta.ops.fuse.program import Program
from greta.ops.fuse.trace import Trace
from greta.ops.weight import Weight
from greta.runtime.recording import Outline
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

T = TypeVar("T")

_TRACES_KEPT = 256


class _Version(NamedTuple):
    program: Program
    captured: tuple[Any, ...]  # tensors from the function's closure or globals
    result: trees.Frame


class Fused(Generic[T]):
    """A function that `greta.fuse` has wrapped. Like an op, it also takes `out=` and `stream=`."""

    def __init__(self, function: Callable[..., T]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._versions: dict[Hashable, _Version] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(
        self, *positional: Any, out: Any = None, stream: Stream | None = None, **named: Any
    ) -> T:
        if replay.tracer.get() and out is None and stream is None:
            return self._function(*positional, **named)
        (program, captured, result), tensors = self._version(positional, named)
        results = replay.run(program.run, (*tensors, *captured), {"out": out, "stream": stream})
        return trees.rebuild(result, iter(results))  # type: ignore[no-any-return]

    def explain(self, *positional: Any, **named: Any) -> str:
        """What is fused, and what limits it: for these arguments, or else for the calls so far.

        Nothing runs. The text is for people, and may change.
        """
        versions = list(self._versions.values())
        if positional or named:
            version, tensors = self._version(positional, named)
            version.program.run(*tensors, *version.captured, stream=Outline(tensors[0].device))
            versions = [version]
        texts = (f"{self._name}{version.program.explanation}" for version in versions)
        return "\n".join(texts) or f"{self._name} has not been called; give explain its arguments"

    def _version(self, positional: Any, named: dict[str, Any]) -> tuple[_Version, list[Any]]:
        tensors: list[Any] = []
        arguments = trees.flatten((positional, named), (Tensor, Weight), tensors)
        if not tensors:
            raise InvalidArgument(f"{self._name}: a fused function needs a tensor as an argument")
        kinds = [(x.formats if isinstance(x, Weight) else x.dtype, len(x.shape)) for x in tensors]
        key = arguments, tensors[0].device, *kinds
        sized = key, *(x.shape for x in tensors)
        try:
            version = self._versions.get(key) or self._versions.get(sized)
        except TypeError as error:
            raise InvalidArgument(
                f"{self._name}: an argument must be a greta.Tensor, a Weight, a list, tuple or "
                f"dict of those, or hashable ({error})"
            ) from None
        if version is None:
            trace = Trace(self._name, tensors)
            result = trace.through(self._function, arguments)
            program = Program(trace, fixed_numbers=not trees.has_numbers(arguments))
            version = _Version(program, tuple(trace.captured.values()), result)
            if len(self._versions) >= _TRACES_KEPT:
                self._versions.clear()
            self._versions[sized if trace.read_sizes else key] = version
        return version, tensors


def fuse(function: Callable[..., T]) -> Fused[T]:
    """Run a function of tensors and Weights in as few launches as its ops allow.

    Elementwise work and reductions along the last axis share a launch, and elementwise work after
    `linear` or `gemm` becomes that product's epilogue. The function is traced once for each set of
    types, ranks and other arguments, so it cannot branch on a tensor's value.
    """
    if not callable(function):
        raise InvalidArgument(f"fuse takes a function, not {function!r}")
    return Fused(function)
