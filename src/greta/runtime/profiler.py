"""Timing every command on its device."""

import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import NamedTuple

from greta.drivers.commands import Command, Copy, Launch
from greta.errors import InvalidArgument
from greta.runtime.dispatcher import Dispatcher, observers
from greta.runtime.timeline import CommandList, Timeline

_lock = threading.Lock()


class Interval(NamedTuple):
    """One timed run of a command."""

    name: str
    start: float  # in seconds since the profile began
    seconds: float
    flops: int
    nbytes: int
    bounded: bool


class Submission(NamedTuple):
    device: str
    stream: int  # numbered in order of first use
    graph: bool
    intervals: list[Interval]


@dataclass
class _Clock:
    """A device's first timestamp, and the host's time when it was taken."""

    origin: CommandList
    seconds: float
    streams: weakref.WeakKeyDictionary[Timeline, int] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    numbers: "count[int]" = field(default_factory=count)


class Profiler:
    """Between `start` and `stop`, each submission runs with timestamps between its commands."""

    def __init__(self) -> None:
        self.submissions: list[Submission] = []
        self._clocks: dict[Dispatcher, _Clock] = {}
        self._began = time.perf_counter()

    def start(self) -> None:
        with _lock:
            if observers:
                raise InvalidArgument("a profile is being taken already; end that one first")
            observers.append(self._timed)

    def stop(self) -> None:
        observers.clear()
        clocks, self._clocks = self._clocks, {}
        for dispatcher in clocks:
            if dispatcher.usable:
                dispatcher.synchronize()

    def _timed(self, dispatcher: Dispatcher, timeline: Timeline, batch: CommandList) -> CommandList:
        if (clock := self._clocks.get(dispatcher)) is None:
            origin = dispatcher.record_clock()
            dispatcher.wait(dispatcher.submit(dispatcher.timeline(), origin))
            # Raise early if the device has no timestamps.
            dispatcher.driver.elapsed(origin.recording, origin.recording)
            clock = self._clocks[dispatcher] = _Clock(origin, time.perf_counter() - self._began)
        if timeline not in clock.streams:
            clock.streams[timeline] = next(clock.numbers)
        timed = dispatcher.record_clock(batch.commands)
        entry = Submission(dispatcher.name, clock.streams[timeline], batch.reusable, [])
        read = partial(self._read, dispatcher, clock, timed, batch.commands, entry)
        return replace(batch, recording=timed.recording, finished=read)

    def _read(
        self,
        dispatcher: Dispatcher,
        clock: _Clock,
        timed: CommandList,
        commands: Sequence[Command],
        entry: Submission,
    ) -> None:
        times = dispatcher.driver.elapsed(clock.origin.recording, timed.recording)
        for command, start, end in zip(commands, times, times[1:], strict=False):
            span = (clock.seconds + start / 1e3, (end - start) / 1e3)
            entry.intervals.append(_interval(command, *span))
        self.submissions.append(entry)


def _interval(command: Command, start: float, seconds: float) -> Interval:
    if isinstance(command, Launch):
        cost = (command.flops, command.nbytes, command.bounded)
        return Interval(command.program.name, start, seconds, *cost)
    name, passes = ("copy", 2) if isinstance(command, Copy) else ("fill", 1)
    return Interval(name, start, seconds, 0, passes * command.destination.size, bounded=False)
