"""What a queue has in flight, and the points on it that can be waited for."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from greta.drivers.commands import Command
from greta.drivers.protocol import Queue, Recording
from greta.runtime.block import Block

# A wait is a loop of short timeouts, because Python sees Ctrl-C only between native calls.
WAIT_SECONDS = 0.05


@dataclass(eq=False)
class CommandList:
    """Commands that a driver has recorded, and the blocks that they touch."""

    recording: Recording
    blocks: Collection[Block] = ()
    commands: Sequence[Command] = ()
    launches: int = 0
    reusable: bool = False
    finished: Callable[[], None] | None = None  # called once the commands have run

    def touches(self, block: Block) -> bool:
        """Imported memory can alias other blocks, so its address range is compared too."""
        aliases = self._foreign if block.owner is None else self.blocks
        return block in self.blocks or any(map(block.overlaps, aliases))

    @cached_property
    def _foreign(self) -> list[Block]:
        return [block for block in self.blocks if block.owner is not None]


@dataclass(eq=False)
class Timeline:
    """A driver's queue and the submissions on it that are not known to have finished."""

    queue: Queue
    last: int = 0
    in_flight: deque[tuple[int, CommandList, Sequence["Point"]]] = field(default_factory=deque)


class Point(NamedTuple):
    """A sync point: a timeline and a ticket, which is a submission's sequence number."""

    timeline: Timeline
    ticket: int
