"""Deferred finalisers: clean-up that runs at a safe point after an object is garbage-collected."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any


class Reaper:
    """A queue of deferred finalisers.

    A finaliser can fire on any thread, in the midst of any call, and swallows Ctrl-C. So the
    weakref callback only appends to a queue, without running Python code, and `collect` does the
    clean-up.
    """

    def __init__(self) -> None:
        self._cleanups: dict[weakref.ref[Any], Callable[[], None]] = {}
        self._dead: deque[weakref.ref[Any]] = deque()

    def watch(self, owner: object, cleanup: Callable[[], None]) -> None:
        self._cleanups[weakref.ref(owner, self._dead.append)] = cleanup

    def collect(self) -> None:
        while self._dead:
            self._cleanups.pop(self._dead.popleft())()
