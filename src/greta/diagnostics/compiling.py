"""Compiling many kernels in parallel."""

from collections.abc import Callable
from contextlib import suppress

from greta.runtime.device import Device


class _Abandoned(Exception):
    pass


def begin(device: Device, work: Callable[[], object]) -> None:
    """Start compiling the kernels that `work` launches, without running or waiting for them."""
    with suppress(_Abandoned), device.stream().capture():
        work()
        raise _Abandoned
