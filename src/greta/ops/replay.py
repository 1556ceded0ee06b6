"""Repeating an eager call without checking and encoding it again."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from greta.drivers.commands import Command
from greta.intents.formats import Packed
from greta.runtime.dispatcher import Block
from greta.runtime.tensor import Tensor

_CALLS_KEPT = 256  # for each plan


class Call(NamedTuple):
    """All about a call's operands that its commands depend on, and the blocks that hold them."""

    key: Hashable
    blocks: frozenset[Block]


def describe(names: Iterable[str], values: Iterable[Any]) -> Call | None:
    """None if an operand is of a kind that is not worth remembering."""
    key: list[Hashable] = [*names]
    blocks: list[Block] = []

    def tensor(x: Tensor) -> Hashable:
        blocks.append(block := x.memory._block())
        return block.allocation, block.read_only, x.offset, x.shape, x.strides, x.dtype

    for value in values:
        if isinstance(value, Tensor):
            key.append(tensor(value))
        elif isinstance(value, Packed):
            segments = [(tensor(s.data), s.format, s.rows, s.peak) for s in value._segments]
            key.append((value.shape, *segments))
        elif value is None or type(value) in (int, float):
            key.append(repr(value))  # which tells 1 from 1.0, and 0.0 from -0.0
        else:
            return None
    return Call(tuple(key), frozenset(blocks))


class Replays(dict[Hashable, list[Command]]):
    """The commands of calls that touched nothing but their operands. They hold no memory."""

    def keep(self, call: Call, commands: list[Command], touched: set[Block]) -> None:
        if touched <= call.blocks:
            if len(self) >= _CALLS_KEPT:
                self.clear()
            self[call.key] = commands
