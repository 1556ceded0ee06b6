"""Work that is captured once and launched many times."""

from __future__ import annotations

from typing import TYPE_CHECKING

from greta import telemetry
from greta.drivers.commands import Command
from greta.errors import CaptureError, Closed
from greta.runtime.capture import Capture
from greta.runtime.timeline import CommandList, Point

if TYPE_CHECKING:
    from greta.runtime.device import Device
    from greta.runtime.stream import Stream


class Graph:
    """Made by `Stream.capture`. It keeps all the memory that it touches alive."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._commands: list[Command] = []
        self._batch: CommandList | None = None
        self._closed = False
        self._last_launch: Point | None = None

    def launch(self, stream: Stream | None = None) -> None:
        """Queue the work. It reads the current contents of the captured tensors.

        Launches of one graph never overlap, even on different streams.
        """
        if self._closed:
            raise Closed("the graph was launched after it was closed")
        if self._batch is None:
            raise CaptureError("the graph's capture is still open, or it failed; nothing to launch")
        stream = self.device._stream(stream)
        if stream._capture:
            telemetry.count("runtime.graph_launches")
            stream._enqueue(self._commands, self._batch.blocks)
        else:
            self._submit(stream, [])

    def close(self) -> None:
        """Release the graph's memory. Launches that are already queued still run."""
        self._closed, self._batch, self._commands = True, None, []

    def _submit(self, stream: Stream, after: list[Point], awaited: bool = False) -> None:
        assert self._batch
        telemetry.count("runtime.graph_launches")
        with self.device._dispatcher.lock:
            last = self._last_launch
            after = [*after, last] if last else after
            self._last_launch = stream._submit(self._batch, after, awaited)

    def _finish(self, capture: Capture, native: bool) -> None:
        self._commands = capture.commands
        self._batch = self.device._dispatcher.record(
            capture.commands, capture.blocks, reusable=True, native=native
        )
