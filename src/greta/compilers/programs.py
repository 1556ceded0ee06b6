"""Loading a kernel on a device, once, with the driver's own compilation cached on disk."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from greta import telemetry
from greta.compilers import cache
from greta.drivers.commands import Program
from greta.drivers.protocol import Binary
from greta.runtime.device import Device


def program(device: Device, identity: Hashable, build: Callable[[], Binary]) -> Program:
    dispatcher = device._dispatcher
    if identity not in dispatcher.programs:
        binary = build()
        name = cache.key(binary.code, str(binary.subgroup_size), device._info.target)
        stored = cache.read(name)
        with telemetry.timer("kernel.loaded", kernel=binary.name), dispatcher.lock:
            loaded = dispatcher.driver.load(replace(binary, machine_code=stored or b""))
            fresh = dispatcher.driver.machine_code(loaded)
        if fresh and not stored:
            cache.write(name, fresh)
        dispatcher.programs[identity] = loaded
    return dispatcher.programs[identity]
