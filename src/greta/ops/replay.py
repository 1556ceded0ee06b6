"""Repeating an eager call without checking and encoding it again.

A call's commands depend on its operands' shapes, types, alignment and overlaps, but not otherwise
on their addresses. So the commands are cached under that key, and patched with the addresses of
each later call.
"""

from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from functools import cached_property, wraps
from itertools import combinations
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from greta import telemetry
from greta.drivers.commands import Launch, Relocatable
from greta.drivers.protocol import Replay
from greta.intents.formats import Packed
from greta.runtime import dispatcher
from greta.runtime.block import Block
from greta.runtime.memory import Memory
from greta.runtime.recording import Recorder
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

P = ParamSpec("P")
T = TypeVar("T")

_CALLS_KEPT = 4096  # on a device
_LONGEST_LIST = 64

# Hooks that are called with a call's plan, operands and result, once the call is queued.
observers: list[Callable[[Any, dict[str, Any], Tensor], None]] = []
# While `greta.fuse` traces a function, each op calls this hook instead of running.
tracer: ContextVar[Callable[..., Any] | None] = ContextVar("greta_tracer", default=None)


def op(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function's calls replayable and traceable. It must only queue work, on `stream=`."""

    @wraps(function)
    def call(*positional: P.args, **named: P.kwargs) -> T:
        return run(function, positional, named)

    return call


def run(function: Callable[..., T], positional: tuple[Any, ...], named: dict[str, Any]) -> T:
    result: Any
    if trace := tracer.get():
        result = trace(function, positional, named)
        return result  # type: ignore[no-any-return]
    if not (call := describe(function, positional, named)):
        return function(*positional, **named)
    key, tensors, blocks, addresses = call
    device = tensors[0].memory.device
    if (stream := named.get("stream")) is None:
        stream = device._stream(None)
    usual = isinstance(stream, Stream) and stream.device is device and stream._open is not None
    if not usual or stream._capture or observers:
        return function(*positional, **named)

    if script := device._replays.get(key):
        result = script.repeat(stream, tensors, blocks, addresses)
        return result  # type: ignore[no-any-return]
    recorder = Recorder(stream)
    result = function(*positional, **named | {"stream": recorder})
    recorder.finish()
    if len(device._replays) >= _CALLS_KEPT:
        device._replays.clear()
    if (returns := _returns(result, tensors, recorder)) is not None:
        device._replays[key] = _Script(recorder, blocks, addresses, returns)
    return result  # type: ignore[no-any-return]


def describe(
    function: Callable[..., Any], positional: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Hashable, list[Tensor], list[Block], list[int]] | None:
    """A call's cache key, tensors, blocks and addresses. None if the call cannot be cached."""
    key: list[Hashable] = [function]
    tensors: list[Tensor] = []
    if named:
        names = [name for name in named if name != "stream" and name != "out"]
        key += names
        positional = (*positional, *map(named.get, names), named.get("out"))
        key.append(len(positional))
    if not (_gather(positional, key, tensors) and tensors):
        return None
    blocks, addresses, may_overlap = [], [], False
    for x in tensors:
        if (block := x.memory._held) is None:
            return None
        may_overlap = may_overlap or block.owner is not None or block in blocks
        blocks.append(block)
        addresses.append(block.allocation.address + x.offset)
    if may_overlap:
        key.append(_overlaps(blocks, addresses))
    return tuple(key), tensors, blocks, addresses


def _gather(values: Iterable[Any], key: list[Hashable], tensors: list[Tensor]) -> bool:
    for x in values:
        kind: Any = type(x)
        if kind is Tensor:
            tensors.append(x)
            key.append(x._signature or x._sign())
        elif x is None or kind is str:
            key.append(x)
        elif isinstance(x, Packed):
            signature, parts = x._contents
            tensors += parts
            key.append(signature)
        elif kind in (int, bool, type) or isinstance(x, np.dtype):
            key.append((kind, x))
        elif isinstance(x, float | np.number):
            key.append((kind, repr(x)))  # which tells 0.0 from -0.0
        elif kind in (tuple, list) and len(x) <= _LONGEST_LIST:
            key.append((kind, len(x)))
            if not _gather(x, key, tensors):
                return False
        else:
            return False
    return True


def _overlaps(blocks: list[Block], addresses: list[int]) -> Hashable:
    """Which operands alias, and at what offsets. Imported memory may have several blocks."""
    places = enumerate(zip(blocks, addresses, strict=True))
    return tuple(
        (i, j, a is b, second - first)
        for (i, (a, first)), (j, (b, second)) in combinations(places, 2)
        if a is b or a.overlaps(b)
    )


class _Made(NamedTuple):
    """A result that the call allocated."""

    slot: int
    nbytes: int
    view: tuple[Any, ...]  # the rest of the Tensor's arguments
    signature: Hashable


def _returns(result: Any, tensors: list[Tensor], recorder: Recorder) -> Any:
    """How to rebuild the result on a replay: an operand's index, a `_Made`, or a list of those.

    None if it cannot be rebuilt.
    """
    if type(result) is tuple:
        each = [_returns(x, tensors, recorder) for x in result]
        return None if None in each else each
    given = [i for i, x in enumerate(tensors) if x is result]
    if given or not isinstance(result, Tensor) or result.memory._held not in recorder.allocated:
        return given[-1] if given else None  # `out` is the last operand.
    slot = len(tensors) + recorder.allocated.index(result.memory._block())
    view = result.shape, result.strides, result.dtype, result.offset
    return _Made(slot, result.memory.nbytes, view, result._sign())


class _Script:
    """A call's cached commands. It keeps neither the operands nor the call's allocations alive."""

    def __init__(
        self, recorder: Recorder, blocks: list[Block], addresses: list[int], returns: Any
    ) -> None:
        fresh, commands = recorder.allocated, recorder.gathered.commands
        addresses = addresses + [block.allocation.address for block in fresh]
        self._commands = Relocatable(commands, [b.allocation for b in blocks + fresh], addresses)
        # Later temporaries may use it all.
        self._sizes = [block.allocation.size for block in fresh]
        self._constants = list(recorder.gathered.blocks.difference(blocks, fresh))
        self._launches = sum(isinstance(command, Launch) for command in commands)
        self._returns = returns
        self._dispatcher = recorder.device._dispatcher

    @cached_property
    def _prepared(self) -> Replay | None:
        with self._dispatcher.lock:
            return self._dispatcher.driver.prepare(self._commands)

    def repeat(
        self, stream: Stream, tensors: list[Tensor], blocks: list[Block], addresses: list[int]
    ) -> Any:
        for size in self._sizes:
            blocks.append(block := stream._allocate(size))
            addresses.append(block.allocation.address)
        if stream._own and not dispatcher.observers and (prepared := self._prepared):
            held = blocks + self._constants
            self._dispatcher.replay(stream._timeline(), prepared, addresses, held)
            telemetry.count("runtime.submissions")
            telemetry.count("runtime.launches", self._launches)
        else:
            moved = self._commands.moved([block.allocation for block in blocks], addresses)
            stream._enqueue(moved, blocks + self._constants)
        return _result(self._returns, stream, tensors, blocks)


def _result(returns: Any, stream: Stream, tensors: list[Tensor], blocks: list[Block]) -> Any:
    if type(returns) is _Made:
        slot, nbytes, (shape, strides, dtype, offset), signature = returns
        memory = Memory(stream.device, blocks[slot], nbytes, "device")
        result = Tensor(memory, shape, strides, dtype, offset)
        result._signature = signature
        return result
    if type(returns) is list:
        return tuple(_result(each, stream, tensors, blocks) for each in returns)
    return tensors[returns]
