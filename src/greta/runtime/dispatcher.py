"""The one path from commands to a driver."""

import threading
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from greta import telemetry
from greta.drivers.commands import Allocation, Command, Launch, Program, into_stages
from greta.drivers.protocol import Driver, Queue, Recording
from greta.errors import Closed, DeviceLost
from greta.runtime.reaper import Reaper

# A host that runs further ahead than this waits, which bounds the memory of queued temporaries.
_MAX_IN_FLIGHT = 256
# Waits come in slices, because Python sees Ctrl-C only between native calls.
_WAIT_SECONDS = 0.05


@dataclass(frozen=True, eq=False)
class Block:
    """An allocation in use. It returns to the pool when the last reference to it is gone.

    A Memory holds one, and so does every graph and unfinished submission that touches it.
    """

    allocation: Allocation


@dataclass(frozen=True, eq=False)
class Batch:
    """Commands that a driver has recorded, and the blocks that they touch."""

    recording: Recording
    blocks: frozenset[Block] = frozenset()
    launches: int = 0


@dataclass(eq=False)
class Timeline:
    """A driver's queue and the submissions on it that are not known to have finished."""

    queue: Queue
    last: int = 0
    in_flight: deque[tuple[int, Batch, Sequence["Point"]]] = field(default_factory=deque)


class Point(NamedTuple):
    """The moment at which a timeline reaches a ticket."""

    timeline: Timeline
    ticket: int


class Lease:
    """The driver stays open, and its memory mapped, for as long as this object lives."""


class Dispatcher:
    def __init__(self, driver: Driver, name: str) -> None:
        self.name = name
        self.lock = threading.RLock()
        self.reaper = Reaper()
        self.programs: dict[Hashable, Program] = {}
        self.lease: Lease | None = Lease()
        self._driver = driver
        self._busy: set[Timeline] = set()
        weakref.finalize(self.lease, _shut_down, driver, self.reaper)

    @property
    def usable(self) -> bool:
        return self.lease is not None and not self._driver.lost

    @property
    def driver(self) -> Driver:
        if self.lease is None:
            raise Closed(f"device {self.name} is closed; open it again with greta.device()")
        if self._driver.lost:
            raise DeviceLost(f"device {self.name} was lost; open it again with greta.device()")
        return self._driver

    def timeline(self) -> Timeline:
        with self.lock:
            self.collect()
            timeline = Timeline(self.driver.create_queue())
            self.reaper.watch(timeline, partial(self._driver.destroy_queue, timeline.queue))
            return timeline

    def record(
        self, commands: Sequence[Command], blocks: Iterable[Block] = (), reusable: bool = False
    ) -> Batch:
        stages = into_stages(commands)
        launches = [command for command in commands if isinstance(command, Launch)]
        for launch in launches:
            launch.program.ready()
        telemetry.count("runtime.barriers", max(0, len(stages) - 1))
        with self.lock:
            recording = self.driver.record(stages, reusable)
            return self._owned(Batch(recording, frozenset(blocks), len(launches)))

    def record_clock(self) -> Batch:
        with self.lock:
            return self._owned(Batch(self.driver.record_clock()))

    def _owned(self, batch: Batch) -> Batch:
        self.reaper.watch(batch, partial(self._driver.release, batch.recording))
        return batch

    def submit(self, timeline: Timeline, batch: Batch, after: Sequence[Point] = ()) -> Point:
        if len(timeline.in_flight) >= _MAX_IN_FLIGHT:
            self.wait(Point(timeline, timeline.last - _MAX_IN_FLIGHT // 2))
        with self.lock:
            self.collect()
            try:
                point = self._submit(timeline, batch, after)
            except BaseException:
                # Ctrl-C may have struck before or after the driver took the ticket. A later
                # ticket settles it either way, so that nobody waits for it in vain.
                if self.usable:
                    self._submit(timeline, self.record(()), after)
                raise
        telemetry.count("runtime.submissions")
        telemetry.count("runtime.launches", batch.launches)
        return point

    def _submit(self, timeline: Timeline, batch: Batch, after: Sequence[Point]) -> Point:
        timeline.last += 1
        self._busy.add(timeline)
        timeline.in_flight.append((timeline.last, batch, after))
        waits = [(point.timeline.queue, point.ticket) for point in after]
        self.driver.submit(timeline.queue, batch.recording, timeline.last, waits)
        return Point(timeline, timeline.last)

    def reached(self, point: Point) -> bool:
        with self.lock:
            return self.driver.completed(point.timeline.queue) >= point.ticket

    def wait(self, point: Point) -> None:
        lease = self.lease  # Another thread may close the device meanwhile.
        while not self.driver.wait(point.timeline.queue, point.ticket, _WAIT_SECONDS):
            pass
        del lease

    def synchronize(self, touching: Block | None = None) -> None:
        """Wait for all submitted work, or for that which touches one block."""
        with self.lock:
            pending = {
                timeline: ticket
                for timeline in self._busy
                for ticket, batch, _ in timeline.in_flight
                if touching is None or touching in batch.blocks
            }
        for timeline, ticket in pending.items():
            self.wait(Point(timeline, ticket))
        self.collect()

    def collect(self) -> None:
        """Let go of finished submissions, then clean up after whatever has died."""
        with self.lock:
            driver = self.driver
            for timeline in list(self._busy):
                reached, in_flight = driver.completed(timeline.queue), timeline.in_flight
                while in_flight and in_flight[0][0] <= reached:
                    in_flight.popleft()
                if not in_flight:
                    self._busy.remove(timeline)
            self.reaper.collect()

    def close(self) -> None:
        if self.usable:
            self.synchronize()
        with self.lock:
            self.lease = None


def _shut_down(driver: Driver, recordings: Reaper) -> None:
    """`recordings` is here to outlive the call: work that is still running reads them."""
    driver.close()
