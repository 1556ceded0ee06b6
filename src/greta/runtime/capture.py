"""The state of a graph while it is being captured."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping

from greta.drivers.commands import Command
from greta.runtime.block import Block
from greta.runtime.pool import fits


class Capture:
    """Commands in the order of their capture, from every stream that takes part.

    An event is always recorded before it is waited on, so capture order satisfies every fork and
    join, and the commands' address ranges say which may run concurrently. Events are needed only to
    check that every fork is joined, for which each stream has a vector clock.
    """

    def __init__(self, origin: Hashable) -> None:
        self.thread = threading.get_ident()
        self.commands: list[Command] = []
        self.blocks: set[Block] = set()
        self.clocks: dict[Hashable, dict[Hashable, int]] = {origin: {}}
        self._origin = origin
        self._temporaries: dict[Block, Callable[[], object]] = {}

    def add(self, stream: Hashable, commands: list[Command], blocks: Iterable[Block]) -> None:
        self.commands += commands
        self.blocks.update(blocks)
        clock = self.clocks[stream]
        clock[stream] = clock.get(stream, 0) + 1

    def follow(self, stream: Hashable, event: Mapping[Hashable, int]) -> None:
        clock = self.clocks.setdefault(stream, {})
        for other, count in event.items():
            clock[other] = max(clock.get(other, 0), count)

    def unjoined(self) -> int:
        """How many streams have captured work that the origin has not waited for."""
        seen = self.clocks[self._origin]
        return sum(
            clock.get(stream, 0) > seen.get(stream, 0) for stream, clock in self.clocks.items()
        )

    def spare(self, nbytes: int) -> Block | None:
        """A temporary of this capture that no tensor refers to any more.

        Later commands may reuse it, as barriers are derived from address ranges. That way a model's
        layers share one set of activations.
        """
        unowned = (block for block, owner in self._temporaries.items() if owner() is None)
        return next((block for block in unowned if fits(block.allocation, nbytes)), None)

    def lend(self, block: Block, owner: object) -> None:
        self._temporaries[block] = weakref.ref(owner)
