"""Calls that may hang, run in parallel threads under a deadline."""

import threading
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

from greta import forking
from greta.errors import Error

T = TypeVar("T")
Default = TypeVar("Default")

SECONDS = 4.0  # for one tool or driver, which leaves all of detection within 5 s


class _Work(threading.Thread):
    """A daemon, since a thread that is stuck in a driver can be neither stopped nor joined."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Hashable, ...]) -> None:
        super().__init__(name="greta-probe", daemon=True)
        self._call = partial(function, *arguments)
        self.value: Any = None
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self.value = self._call()
        except Exception as error:
            self.error = error


_guard = forking.Guard()
_running: dict[Hashable, _Work] = {}


class Probe(Generic[T]):
    """Starts `function(*arguments)`, and waits for it `extra` seconds past the deadline.

    A call that is still running is joined, not repeated, so a wedged driver costs one thread.
    """

    def __init__(
        self, title: str, function: Callable[..., T], *arguments: Hashable, extra: float = 0
    ) -> None:
        self._title, self._seconds = title, SECONDS + extra
        self._deadline = time.monotonic() + self._seconds
        self.failure: str | None = None
        self.timed_out = False
        with _guard.lock:
            work = _running.get((function, arguments))
            if work is None or not work.is_alive():
                work = _running[function, arguments] = _Work(function, arguments)
                try:
                    work.start()
                except RuntimeError as error:  # The process is at its limit of threads.
                    work.error = error
        self._work = work

    @property
    def elapsed(self) -> float:
        return time.monotonic() - (self._deadline - self._seconds)

    def answer(self, default: Default) -> T | Default:
        """The result, or else the default, with the cause in `failure`."""
        work = self._work
        if work.is_alive():
            work.join(max(self._deadline - time.monotonic(), 0))
        self.timed_out = work.is_alive() or isinstance(work.error, TimeoutError)
        if self.timed_out:
            self.failure = (
                f"{self._title} timed out after {self._seconds:.0f} s; "
                "if it does so again, the driver is stuck and a reboot is the usual cure"
            )
        elif isinstance(work.error, Error):
            self.failure = str(work.error)
        elif work.error:
            self.failure = f"{self._title} failed with {work.error!r}"
        else:
            return work.value  # type: ignore[no-any-return]
        return default
