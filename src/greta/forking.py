"""Forking and exiting: state that a child must not inherit, and clean-ups that must not run."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn


def in_child(reset: Callable[[], object]) -> None:
    """Call `reset` in every forked child, on systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def skip_native_exit_handlers() -> None:
    """At exit, flush C's streams and skip the C exit handlers that are registered so far.

    Python's exit handlers still run first. It needs glibc's `on_exit` to keep the exit status.
    """
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):  # The last to be registered runs first.
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def exit_at_once(status: int) -> NoReturn:
    """Exit without waiting for the work that the device has queued."""
    with suppress(OSError):
        sys.stderr.flush()
    os._exit(status)


class Guard:
    """A module's lock. A child gets a new one, as the thread that held it is not in the child."""

    def __init__(self) -> None:
        self._renew()
        in_child(self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()
