"""Streams that stand in for a real one, to find out what a call does."""

from collections.abc import Collection
from itertools import count
from typing import Any

from greta.drivers.commands import Allocation, Command
from greta.runtime.block import Block
from greta.runtime.capture import Capture
from greta.runtime.device import Device
from greta.runtime.stream import Stream

_nowhere = count(1 << 80, 1 << 64)  # fake addresses that overlap nothing


class Recorder(Stream):
    """A stream that collects the commands of several ops, which share their temporaries."""

    def __init__(self, stream: Stream) -> None:
        self.device = stream.device
        self.allocated: list[Block] = []
        self.gathered = self._capture = Capture(None)
        self._stream = stream

    def finish(self) -> None:
        """Queue the commands, as one submission."""
        if self.gathered.commands:
            self._stream._enqueue(self.gathered.commands, self.gathered.blocks)

    def _allocate(self, nbytes: int) -> Block:
        self.allocated.append(block := self._stream._allocate(nbytes))
        return block

    def _enqueue(self, commands: list[Command], blocks: Collection[Block]) -> None:
        self.gathered.add(None, commands, blocks)


class Outline(Stream):
    """A dry-run stream: an op only checks its operands, and returns a tensor without memory."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.calls: list[tuple[Any, dict[str, Any]]] = []  # each plan, and its operands

    def _allocate(self, nbytes: int) -> Block:
        return Block(Allocation(next(_nowhere), nbytes, None))
