"""Running a function on proxies of its tensors, to record the ops that it calls."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from itertools import count
from numbers import Real
from typing import Any, NamedTuple, NoReturn

from greta.dtypes import DType
from greta.errors import InvalidArgument
from greta.ops import indexing, replay
from greta.ops.elementwise import cast, fill
from greta.ops.fuse import trees
from greta.ops.fuse.spelled_out import spelled_out
from greta.ops.weight import Transposed, Weight
from greta.runtime.device import Device
from greta.runtime.layout import Shape
from greta.runtime.operators import Operators, picks
from greta.runtime.recording import Outline
from greta.runtime.tensor import Tensor

_WRITERS = {fill.__wrapped__, indexing.assign.__wrapped__}  # type: ignore[attr-defined]


class Step(NamedTuple):
    """One call of an op. `inputs` and `results` are the numbers of traced values."""

    function: Callable[..., Any]
    arguments: trees.Frame
    inputs: tuple[int, ...]
    results: tuple[int, ...]


def view(x: Tensor, method: str, *arguments: Any, stream: object) -> Any:
    return getattr(x, method)(*arguments)


class Trace:
    def __init__(self, name: str, tensors: list[Any]) -> None:
        self.name = name
        self.device: Device = tensors[0].device
        self.steps: list[Step] = []
        self.captured: dict[int, Any] = {}  # by number
        self.read_sizes = False
        self._numbers = count()
        self._known: dict[int, Traced] = {}  # the captured tensors' proxies, by id()
        self._arguments = [self._traced(x) for x in tensors]
        self.inputs = [x._number for x in self._arguments]
        self.outputs: list[int] = []

    def through(self, function: Callable[..., Any], arguments: trees.Frame) -> trees.Frame:
        """Trace the function, and return the `Frame` of its result."""
        positional, named = trees.rebuild(arguments, iter(self._arguments))
        token = replay.tracer.set(self.record)
        try:
            frame, results = self._values(function(*positional, **named))
        finally:
            replay.tracer.reset(token)
            self._arguments, self._known = [], {}  # A cycle would hold their memory.
        if not results or any(isinstance(x._example, Weight) for x in results):
            raise InvalidArgument(f"{self.name}: a fused function must return tensors")
        self.outputs = [x._number for x in results]
        return frame

    def record(self, function: Callable[..., Any], positional: Any, named: dict[str, Any]) -> Any:
        """The op checks its operands now, so that an error shows the line that called it."""
        if named.get("stream") is not None:
            self.refuse("its ops share the stream that it is called with, so they take no stream=")
        if named.get("out") is not None or function in _WRITERS:
            self.refuse("it cannot write to a tensor; give the result a name, as in y = y + 1")
        named = {name: x for name, x in named.items() if name not in ("out", "stream")}
        frame, inputs = self._values((positional, named))

        examples, options = trees.rebuild(frame, (x._example for x in inputs))
        outline, token = Outline(self.device), replay.tracer.set(None)
        try:
            example = function(*examples, **options, stream=outline)
        finally:
            replay.tracer.reset(token)
        for plan, operands in outline.calls:
            if written := {*operands} & {*plan.intent.written}:
                self.refuse(f"it cannot write to a tensor, as this op does to {min(written)}")

        if (plainer := spelled_out(function, positional, named)) is not None:
            return plainer
        results = tuple(map(self._traced, example if isinstance(example, tuple) else [example]))
        numbers = (tuple(x._number for x in values) for values in (inputs, results))
        self.steps.append(Step(function, frame, *numbers))
        return results if isinstance(example, tuple) else results[0]

    def refuse(self, why: str) -> NoReturn:
        """Raise an error that shows the innermost line of the caller's own code."""
        frames = traceback.walk_stack(None)
        theirs = (x for x in frames if not x[0].f_globals.get("__name__", "").startswith("greta."))
        (line,) = traceback.StackSummary.extract([next(theirs)])
        raise InvalidArgument(
            f'{self.name} is fused, and {why}\n  File "{line.filename}", line {line.lineno}\n'
            f"    {line.line}"
        )

    def _traced(self, example: Any) -> Traced:
        return Traced(self, next(self._numbers), example)

    def _values(self, tree: Any) -> tuple[trees.Frame, list[Traced]]:
        leaves: list[Any] = []
        frame = trees.flatten(tree, (Traced, Tensor, Weight), leaves)
        for x in leaves:
            if isinstance(x, Traced) and x._trace is not self:
                self.refuse("this tensor is left over from another trace")
            if not isinstance(x, Traced) and id(x) not in self._known:
                traced = self._known[id(x)] = self._traced(x)
                self.captured[traced._number] = x
        return frame, [x if isinstance(x, Traced) else self._known[id(x)] for x in leaves]


class Traced(Operators):
    """Stands in for a tensor or a Weight. It has a type and a shape, and no values."""

    __array_ufunc__ = None  # so that NumPy scalars defer to this class's operators

    def __init__(self, trace: Trace, number: int, example: Any) -> None:
        self._trace, self._number, self._example = trace, number, example

    @property
    def device(self) -> Device:
        return self._trace.device

    @property
    def dtype(self) -> DType:
        return self._example.dtype  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self._example.shape)

    @property
    def shape(self) -> Shape:
        self._trace.read_sizes = True
        return self._example.shape  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        self._trace.read_sizes = True
        return self._example.size  # type: ignore[no-any-return]

    @property
    def T(self) -> Any:
        return Transposed(self) if isinstance(self._example, Weight) else self.transpose()  # type: ignore[arg-type]

    def reshape(self, *shape: Any) -> Any:
        return self._view("reshape", *shape)

    def transpose(self, *axes: Any) -> Any:
        return self._view("transpose", *axes)

    def permute(self, *axes: Any) -> Any:
        return self._view("permute", *axes)

    def contiguous(self) -> Any:
        return cast(self, self.dtype)  # type: ignore[arg-type]

    def __getitem__(self, key: Any) -> Any:
        return indexing.index(self, key) if picks(key) else self._view("__getitem__", key)  # type: ignore[arg-type]

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.assign(self, key, value)  # type: ignore[arg-type]

    def __len__(self) -> int:
        self._trace.read_sizes = True
        return len(self._example)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Real | Operators) and other is not self:
            self._trace.refuse("== and != compare identities; greta.equal compares elements")
        return other is self

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"a traced {self._example!r}"

    def _view(self, method: str, *arguments: Any) -> Any:
        return self._trace.record(view, (self, method, *arguments), {})

    def _unknown(self, *arguments: object, **named: object) -> NoReturn:
        self._trace.refuse(
            "a tensor has no value while it is traced, so Python cannot branch on it or read it; "
            "greta.where chooses element by element"
        )

    __bool__ = __float__ = __int__ = __index__ = __array__ = numpy = _unknown
