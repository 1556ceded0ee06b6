"""State that a forked child must not inherit."""

import os
import threading
from collections.abc import Callable


def in_child(reset: Callable[[], object]) -> None:
    """Call `reset` in every forked child, on systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


class Guard:
    """A module's lock. A child gets a new one, as the thread that held it is not in the child."""

    def __init__(self) -> None:
        self._renew()
        in_child(self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()
