"""Clean-up that follows an object's death, but runs at a moment of our choosing."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any


class Reaper:
    """A finaliser can fire on any thread, in the midst of any call, and swallows Ctrl-C.

    So a death only appends to a queue, with no Python code involved, and `collect` does the rest.
    """

    def __init__(self) -> None:
        self._cleanups: dict[weakref.ref[Any], Callable[[], None]] = {}
        self._dead: deque[weakref.ref[Any]] = deque()

    def watch(self, owner: object, cleanup: Callable[[], None]) -> None:
        self._cleanups[weakref.ref(owner, self._dead.append)] = cleanup

    def collect(self) -> None:
        while self._dead:
            self._cleanups.pop(self._dead.popleft())()
