"""Getting many kernels compiled side by side."""

from collections.abc import Callable
from contextlib import suppress

from greta.runtime.device import Device


class _Abandoned(Exception):
    pass


def begin(device: Device, work: Callable[[], object]) -> None:
    """Start on the kernels that `work` launches. It does not run, and nothing waits for them."""
    with suppress(_Abandoned), device.stream().capture():
        work()
        raise _Abandoned
