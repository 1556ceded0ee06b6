"""Closes a driver once nothing needs it or its memory."""

import os
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

from greta.drivers.protocol import Driver
from greta.errors import Error
from greta.runtime.timeline import WAIT_SECONDS, Timeline

if TYPE_CHECKING:
    from greta.runtime.dispatcher import Dispatcher


class Lease:
    """The driver stays open, and its memory mapped, for as long as this object lives."""


class ShutDown:
    """Closes the driver when the lease is garbage-collected, or else at interpreter exit."""

    def __init__(self, dispatcher: "Dispatcher", driver: Driver, busy: set[Timeline]) -> None:
        self._process = os.getpid()
        self._dispatcher, self._lease = weakref.ref(dispatcher), weakref.ref(dispatcher.lease)
        self._driver, self._busy = driver, busy
        self._loans = dispatcher.loans
        self._recordings = dispatcher.reaper  # Keeps the recordings of running work alive.

    def __call__(self) -> None:
        if os.getpid() != self._process:
            return
        if self._lease() and (dispatcher := self._dispatcher()):
            with dispatcher.lock:  # Daemon threads and later exit handlers now get an error.
                dispatcher.lease = None
        if not self._lease():
            self._driver.close()
            return
        # An array or a waiting thread still needs the memory, so the OS frees it at exit.
        if not self._loans:
            self._driver.abandon()
        with suppress(Error):
            for timeline in list(self._busy):
                while not self._driver.wait(timeline.queue, timeline.last, WAIT_SECONDS):
                    pass
