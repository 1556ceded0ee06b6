"""Loading a kernel on a device, once, with the driver's own compilation cached on disk."""

import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import replace

from greta import telemetry
from greta.compilers import cache
from greta.drivers.commands import Program
from greta.drivers.protocol import Binary
from greta.runtime import internal
from greta.runtime.device import Device
from greta.runtime.dispatcher import Dispatcher


def program(device: Device, identity: Hashable, build: Callable[[], Binary]) -> Program:
    dispatcher = device._dispatcher
    if identity not in dispatcher.programs:
        binary = build()
        name = cache.key(binary.code, str(binary.subgroup_size), internal.info(device).target)
        stored = cache.read(name)
        with telemetry.timer("kernel.loaded", kernel=binary.name), dispatcher.lock:
            loaded = dispatcher.driver.load(replace(binary, machine_code=stored or b""))
            fresh = dispatcher.driver.machine_code(loaded)
        if fresh and not stored:
            cache.write(name, fresh)
        dispatcher.programs[identity] = loaded
    return dispatcher.programs[identity]


def promised(
    device: Device, identity: Hashable, name: str, start: Callable[[], Future[Binary]]
) -> Program:
    """A program that is awaited only on submission, so a graph's kernels compile in parallel."""
    dispatcher = device._dispatcher
    if identity not in dispatcher.programs:
        dispatcher.programs[identity] = _Promised(dispatcher, identity, name, start())
    return dispatcher.programs[identity]


class _Promised(Program):
    def __init__(
        self, dispatcher: Dispatcher, identity: Hashable, name: str, binary: Future[Binary]
    ) -> None:
        super().__init__(name, None)
        self._dispatcher = weakref.proxy(dispatcher)
        self._identity, self._binary = identity, binary

    def ready(self) -> None:
        if self._handle is not None:
            return
        if self._binary.exception():
            self._dispatcher.programs.pop(self._identity, None)  # The next call may try again.
        binary = self._binary.result()
        with self._dispatcher.lock:
            if self._handle is None:
                with telemetry.timer("kernel.loaded", kernel=self.name):
                    self._handle = self._dispatcher.driver.load(binary).handle
