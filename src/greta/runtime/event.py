"""A point in a stream."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

from greta.errors import CaptureError, InvalidArgument
from greta.runtime.capture import Capture
from greta.runtime.timeline import CommandList, Point

if TYPE_CHECKING:
    from greta.runtime.device import Device


class Submitted(NamedTuple):
    point: Point
    clock: CommandList


class Captured(NamedTuple):
    capture: weakref.ref[Capture]
    seen: dict[Hashable, int]


class Event:
    """Made by `Stream.record`. It is complete when the work queued before it is."""

    def __init__(self, device: Device, mark: Submitted | Captured) -> None:
        self.device = device
        self._mark = mark

    def query(self) -> bool:
        """Whether the event is complete. Never blocks."""
        return self.device._dispatcher.reached(self._submitted().point)

    def synchronize(self) -> None:
        self.device._dispatcher.wait(self._submitted().point)

    def __sub__(self, earlier: Event) -> float:
        """The milliseconds of device time since an earlier event. Waits for both."""
        if not isinstance(earlier, Event):
            return NotImplemented
        if earlier.device is not self.device:
            raise InvalidArgument(
                f"cannot time events of two devices, {earlier.device.id} and {self.device.id}"
            )
        earlier.synchronize()
        self.synchronize()
        dispatcher = self.device._dispatcher
        with dispatcher.lock:
            start, end = (event._submitted().clock.recording for event in (earlier, self))
            return dispatcher.driver.elapsed(start, end)[0]

    def _submitted(self) -> Submitted:
        if isinstance(self._mark, Captured):
            raise CaptureError(
                "this event was recorded during a capture, where it only orders that capture's "
                "streams; record another after graph.launch()"
            )
        return self._mark
