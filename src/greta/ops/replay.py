"""Repeating an eager call without checking and encoding it again."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from greta.drivers.commands import Command
from greta.dtypes import DType
from greta.intents.formats import Packed
from greta.runtime.dispatcher import Block
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor
from greta.runtime.work import Work

_CALLS_KEPT = 512  # for each plan; more than there can be results in flight


class Call(NamedTuple):
    """All about a call's operands that its commands depend on, and the blocks that hold them."""

    key: Hashable
    blocks: frozenset[Block]


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: DType


def _identity(x: Tensor) -> Hashable:
    block = x.memory._block()
    return block.allocation, block.read_only, x.offset, x.shape, x.strides, x.dtype


def describe(names: Iterable[str], values: Iterable[Any]) -> Call | None:
    """None if an operand is of a kind that is not worth remembering."""
    key: list[Hashable] = [*names]
    tensors: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            key.append(_identity(value))
        elif isinstance(value, Packed):
            tensors += [part.data for part in value._segments]
            parts = [(_identity(s.data), s.format, s.rows, s.peak) for s in value._segments]
            key.append((value.shape, *parts))
        elif value is None or type(value) in (int, float):
            key.append(repr(value))  # which tells 1 from 1.0, and 0.0 from -0.0
        else:
            return None
    return Call(tuple(key), frozenset(x.memory._block() for x in tensors))


class Replays:
    """Of the calls that touched nothing but their operands and result. It holds no memory."""

    def __init__(self) -> None:
        self.results: dict[Hashable, Layout] = {}  # of those that were given no `out`
        self._commands: dict[Hashable, list[Command]] = {}

    def find(self, call: Call, out: object) -> tuple[list[Command], frozenset[Block]] | None:
        if not isinstance(out, Tensor):
            return None
        commands = self._commands.get((call.key, _identity(out)))
        return None if commands is None else (commands, call.blocks | {out.memory._block()})

    def keep(self, call: Call, result: Tensor, allocated: bool, work: Work) -> None:
        if not work._blocks <= call.blocks | {result.memory._block()}:
            return
        if len(self._commands) >= _CALLS_KEPT:
            self._commands.clear()
            self.results.clear()
        self._commands[call.key, _identity(result)] = work._commands
        if allocated:
            self.results[call.key] = Layout(result.shape, result.strides, result.dtype)
