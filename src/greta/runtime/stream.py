"""An ordered queue of device work."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from greta.drivers.commands import Command
from greta.errors import CaptureError, Closed, InvalidArgument
from greta.runtime.block import Block
from greta.runtime.capture import Capture
from greta.runtime.event import Captured, Event, Submitted
from greta.runtime.graph import Graph
from greta.runtime.timeline import CommandList, Point, Timeline

if TYPE_CHECKING:
    from greta.runtime.device import Device

# The streams of the `with` blocks that we are in, the innermost first.
entered: ContextVar[tuple[Stream, ...]] = ContextVar("greta_streams", default=())


class Stream:
    """Made by `Device.stream`. Its work runs in order; only events order it against others.

    Inside `with stream:`, ops on its device use it by default.
    """

    _open: Timeline | None = None
    _capture: Capture | None = None
    _own = True  # False if another library queues work on it too

    def __init__(self, device: Device) -> None:
        self.device = device
        self._native_graphs = device._native_graphs  # whether captures become driver graphs
        self._open = device._dispatcher.timeline()

    @property
    def __cuda_stream__(self) -> Callable[[], tuple[int, int]]:
        """The protocol's version and the native handle. Only CUDA and HIP streams have it."""
        if not self.device._dispatcher.shares:
            raise AttributeError(f"a stream of {self.device.id} is no CUDA or HIP stream")
        return lambda: (0, self._timeline().queue.stream)

    def record(self) -> Event:
        """An event that completes when the work queued so far has."""
        if capture := self._capture:
            return Event(self.device, Captured(weakref.ref(capture), dict(capture.clocks[self])))
        clock = self.device._dispatcher.record_clock()
        return Event(self.device, Submitted(self._submit(clock), clock))

    def wait(self, event: Event | Stream) -> None:
        """Hold later work back until an event, or all that a stream has queued, is complete.

        Waiting on an event of a capture makes this stream part of that capture. For an event of
        another device the host waits, unless both are CUDA devices or both are HIP devices.
        """
        self._timeline()
        if isinstance(event, Stream):
            event = event.record()
        if not isinstance(event, Event):
            raise InvalidArgument(f"a stream waits on an Event or a Stream, not {event!r}")
        mark = event._mark
        if isinstance(mark, Captured):
            capture = mark.capture()
            if capture not in self.device._captures or self._capture not in (None, capture):
                raise CaptureError("the event belongs to another capture, or to one that has ended")
            assert capture is not None
            self._capture = capture
            capture.follow(self, mark.seen)
        elif self._capture:
            raise CaptureError(
                "a capturing stream cannot wait on an event from outside its capture; "
                "wait before graph.launch()"
            )
        elif after := self._behind(event.device, mark.point):
            self._submit(self.device._dispatcher.record(()), after)

    def query(self) -> bool:
        """Whether all queued work is complete. Never blocks."""
        return self.device._dispatcher.reached(self._end("query"))

    def synchronize(self) -> None:
        self.device._dispatcher.wait(self._end("synchronize"))

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        """Record the block's work into a graph instead of running it. Implies `with stream:`."""
        self._end("start a second capture on")
        graph = Graph(self.device)
        capture = Capture(self)
        try:
            self._capture = capture
            self.device._captures.add(capture)
            with self:
                yield graph
        finally:
            self.device._captures.discard(capture)
            for stream in capture.clocks:
                assert isinstance(stream, Stream)
                stream._capture = None
        if count := capture.unjoined():
            raise CaptureError(
                f"the capture ended with {count} forked stream(s) not joined; "
                "call stream.wait(other.record()) before it ends"
            )
        graph._finish(capture, self._native_graphs)

    def close(self) -> None:
        """Work that is already queued still runs."""
        if self is self.device.default_stream:
            raise InvalidArgument("a device's own stream closes only with the device")
        self._open = None

    def __enter__(self) -> Stream:
        entered.set((self, *entered.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        entered.set(entered.get()[1:])

    def _timeline(self) -> Timeline:
        if self._open is None:
            raise Closed("the stream was used after it was closed")
        return self._open

    def _end(self, action: str) -> Point:
        if self._capture:
            raise CaptureError(f"cannot {action} a stream while it is capturing a graph")
        timeline = self._timeline()
        return Point(timeline, timeline.last)

    def _behind(self, device: Device, point: Point) -> list[Point]:
        """The points that a submission must wait for, to run after `point` of any device.

        If the two devices cannot share events, the host waits here, and the list is empty.
        """
        if self.device._dispatcher.shares_events_with(device._dispatcher):
            device._dispatcher.check()
            return [point]
        device._dispatcher.wait(point)
        return []

    def _allocate(self, nbytes: int) -> Block:
        return self.device._pool.allocate(nbytes, "device")

    def _enqueue(self, commands: list[Command], blocks: Collection[Block]) -> None:
        self._timeline()
        if self._capture:
            self._capture.add(self, commands, blocks)
        else:
            self._submit(self.device._dispatcher.record(commands, blocks))

    def _submit(
        self, batch: CommandList, after: Sequence[Point] = (), awaited: bool = False
    ) -> Point:
        timeline = self._timeline()
        others = [point for point in after if point.timeline is not timeline]
        return self.device._dispatcher.submit(timeline, batch, others, awaited)
