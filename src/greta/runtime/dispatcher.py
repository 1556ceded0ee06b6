"""Submits commands to a driver, and keeps their memory alive until they finish."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import cast

from greta import forking, telemetry
from greta.drivers.commands import Command, Launch, Program, into_stages
from greta.drivers.protocol import Driver, HostDriver, Replay, SharingDriver
from greta.errors import Closed, DeviceLost, Unsupported
from greta.runtime.block import Block
from greta.runtime.lease import Lease, ShutDown
from greta.runtime.reaper import Reaper
from greta.runtime.timeline import WAIT_SECONDS, CommandList, Point, Timeline

# With this many submissions in flight on a stream, the host waits. That bounds the memory of queued
# temporaries.
_MAX_IN_FLIGHT = 256
# Every allocation calls `collect_locked`, so only one replay in this many needs to.
_REPLAYS_A_COLLECTION = 16


# The active profiler's hook, if any. It returns a timed copy of each batch, to submit instead.
observers: list[Callable[["Dispatcher", Timeline, CommandList], CommandList]] = []


class Dispatcher:
    def __init__(self, driver: Driver, name: str) -> None:
        self.name = name
        self.lock = threading.RLock()
        self.reaper = Reaper()
        self.programs: dict[Hashable, Program] = {}
        self.lease: Lease | None = Lease()
        self.shares = driver.info.backend in ("cuda", "rocm")
        # The arrays that were exported to other libraries. Each holds the lease.
        self.loans: weakref.WeakSet[object] = weakref.WeakSet()
        self._driver = driver
        self._busy: set[Timeline] = set()
        self._inherited = False  # True in a forked child, which lacks the driver's threads.
        _dispatchers.add(self)
        weakref.finalize(self.lease, ShutDown(self, driver, self._busy))

    @property
    def usable(self) -> bool:
        return self.lease is not None and not (self._inherited or self._driver.lost)

    def check(self) -> None:
        """Raise unless the device is usable."""
        if self._inherited:
            raise DeviceLost(
                f"device {self.name} and all that is on it belong to the parent of this forked "
                'process; open a device after the fork, or start processes with "spawn"'
            )
        if self._driver.lost:
            raise DeviceLost(f"device {self.name} was lost; open it again with greta.device()")
        if self.lease is None:
            raise Closed(f"device {self.name} is closed; open it again with greta.device()")

    @property
    def driver(self) -> Driver:
        self.check()
        return self._driver

    @property
    def sharing(self) -> SharingDriver:
        if not self.shares:
            raise Unsupported(f"{self.name} has no streams in common with other libraries")
        return cast(SharingDriver, self.driver)

    def shares_events_with(self, other: "Dispatcher") -> bool:
        """Whether a queue of this device can wait for one of the other without the host."""
        same_library = self.shares and self._driver.info.backend == other._driver.info.backend
        return other is self or same_library

    def timeline(self, foreign: int | None = None) -> Timeline:
        with self.lock:
            self.collect()
            own = foreign is None
            queue = self.driver.create_queue() if own else self.sharing.create_queue(foreign)
            timeline = Timeline(queue)
            self.reaper.watch(timeline, partial(self._driver.destroy_queue, timeline.queue))
            return timeline

    def record(
        self,
        commands: Sequence[Command],
        blocks: Iterable[Block] = (),
        reusable: bool = False,
        native: bool = True,
    ) -> CommandList:
        """A `reusable` list may become a driver graph, unless `native` is False."""
        stages, launches = into_stages(commands), _ready(commands)
        telemetry.count("runtime.barriers", max(0, len(stages) - 1))
        with self.lock:
            recording = self.driver.record(stages, reusable and native)
            return self._owned(
                CommandList(recording, frozenset(blocks), commands, launches, reusable)
            )

    def record_clock(self, commands: Sequence[Command] = ()) -> CommandList:
        with self.lock:
            return self._owned(CommandList(self.driver.record_clock(commands)))

    def issue(self, commands: Sequence[Command], stream: int) -> None:
        """Queue commands on another library's stream. That library must keep their memory alive."""
        launches = _ready(commands)
        with self.lock:
            self.sharing.issue(commands, stream)
        telemetry.count("runtime.launches", launches)

    def _owned(self, batch: CommandList) -> CommandList:
        self.reaper.watch(batch, partial(self._driver.release, batch.recording))
        return batch

    def submit(
        self,
        timeline: Timeline,
        batch: CommandList,
        after: Sequence[Point] = (),
        awaited: bool = False,
    ) -> Point:
        """`awaited` means that the caller waits next, so the CPU driver may use its thread."""
        if len(timeline.in_flight) >= _MAX_IN_FLIGHT:
            self.wait(Point(timeline, timeline.last - _MAX_IN_FLIGHT // 2))
        with self.lock:
            self.collect()
            for observe in observers if batch.commands else ():
                batch = observe(self, timeline, batch)
            try:
                point = self._submit(timeline, batch, after, awaited)
            except BaseException:
                # Ctrl-C may have come before or after the driver took the ticket. Submitting an
                # empty batch with a later ticket ensures that a wait for it ends either way.
                if self.usable:
                    self._submit(timeline, self.record(()), after)
                raise
        telemetry.count("runtime.submissions")
        telemetry.count("runtime.launches", batch.launches)
        return point

    def replay(
        self, timeline: Timeline, submit: Replay, addresses: Sequence[int], blocks: list[Block]
    ) -> None:
        """Like `submit`, for commands that `Driver.prepare` has made replayable."""
        if len(timeline.in_flight) >= _MAX_IN_FLIGHT:
            self.wait(Point(timeline, timeline.last - _MAX_IN_FLIGHT // 2))
        with self.lock:
            if timeline.last % _REPLAYS_A_COLLECTION:
                self.check()
            else:
                self.collect_locked()
            try:
                ticket = timeline.last = timeline.last + 1
                if not submit(timeline.queue, addresses, ticket):
                    self._busy.add(timeline)
                    timeline.in_flight.append((ticket, CommandList(submit, blocks), ()))
            except BaseException:
                if self.usable:
                    self._submit(timeline, self.record((), blocks), ())
                raise

    def _submit(
        self, timeline: Timeline, batch: CommandList, after: Sequence[Point], awaited: bool = False
    ) -> Point:
        timeline.last += 1
        self._busy.add(timeline)
        timeline.in_flight.append((timeline.last, batch, after))
        if awaited and not after and self._driver.info.backend == "cpu":
            cast(HostDriver, self.driver).run(timeline.queue, batch.recording, timeline.last)
        else:
            waits = [(point.timeline.queue, point.ticket) for point in after]
            self.driver.submit(timeline.queue, batch.recording, timeline.last, waits)
        return Point(timeline, timeline.last)

    def reached(self, point: Point) -> bool:
        with self.lock:
            return self.driver.wait(point.timeline.queue, point.ticket, 0)

    def wait(self, point: Point) -> None:
        lease = self.lease  # Another thread may close the device meanwhile.
        while not self.driver.wait(point.timeline.queue, point.ticket, WAIT_SECONDS):
            pass
        self.check()  # Work that was abandoned or lost ends a wait too.
        del lease

    def pending(self, touching: Block | None = None) -> list[Point]:
        """Each timeline's last pending submission, or its last that touches the given block."""
        with self.lock:
            ends = {
                timeline: ticket
                for timeline in self._busy
                for ticket, batch, _ in timeline.in_flight
                if touching is None or batch.touches(touching)
            }
        return [Point(*end) for end in ends.items()]

    def synchronize(self, touching: Block | None = None) -> None:
        for point in self.pending(touching):
            self.wait(point)
        self.collect()

    def collect(self) -> None:
        """Release finished submissions, then run the clean-ups of garbage-collected objects."""
        with self.lock:
            self.collect_locked()

    def collect_locked(self) -> None:
        """`collect`, for a caller that holds the lock."""
        self.check()
        for timeline in list(self._busy) if self._busy else ():
            reached, in_flight = self._driver.completed(timeline.queue), timeline.in_flight
            while in_flight and in_flight[0][0] <= reached:
                if finished := in_flight.popleft()[1].finished:
                    finished()
            if not in_flight:
                self._busy.remove(timeline)
        self.reaper.collect()

    def close(self) -> None:
        if self.usable:
            self.synchronize()
        with self.lock:
            self.lease = None


def _ready(commands: Sequence[Command]) -> int:
    """Wait for the programs to load, and count the launches."""
    launches = [command for command in commands if isinstance(command, Launch)]
    for launch in launches:
        launch.program.ready()
    return len(launches)


_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def _after_fork() -> None:
    for dispatcher in _dispatchers:
        dispatcher._inherited, dispatcher.lock = True, threading.RLock()


forking.in_child(_after_fork)
