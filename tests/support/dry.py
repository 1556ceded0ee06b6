"""Devices that plan and compile as a GPU would, and run nothing."""

import ctypes
from dataclasses import replace

import greta
from greta.drivers.commands import Program
from greta.drivers.cpu import CpuDriver


def _vendor(backend, sms, lanes, shared_memory):
    return dict(backend=backend, sms=sms, subgroup_size=lanes, shared_memory=shared_memory)


TARGETS = {
    "sm_90": _vendor("cuda", 132, 32, 227 << 10),  # H100
    "gfx942": _vendor("rocm", 304, 64, 64 << 10),  # MI300X
    "sm_80": _vendor("cuda", 108, 32, 163 << 10),  # A100
    "sm_89": _vendor("cuda", 128, 32, 99 << 10),  # RTX 4090
    "sm_100": _vendor("cuda", 148, 32, 227 << 10),  # B200
    "sm_120": _vendor("cuda", 170, 32, 99 << 10),  # RTX 5090
    "gfx950": _vendor("rocm", 256, 64, 160 << 10),  # MI355X
    "gfx1100": _vendor("rocm", 48, 32, 64 << 10),  # Radeon RX 7900 XTX
    "gfx1103": _vendor("rocm", 6, 32, 64 << 10),  # Radeon 780M
    "spirv": dict(backend="vulkan", subgroup_size=32, shared_memory=32 << 10),
}


class _Driver(CpuDriver):
    def __init__(self, target, changes):
        super().__init__(target, "portable", 1, memory_bytes=192 << 30)
        facts = dict(target=target, threads=1024, matrix_size=16, shares_host_memory=False)
        self.info = replace(self.info, **facts | TARGETS[target] | changes)
        self.binaries = []

    def allocate(self, size, kind):
        """Device memory is never touched, so it costs nothing. Results read as 0."""
        allocation = super().allocate(size, kind)
        if kind != "device":
            ctypes.memset(allocation.host, 0, size)
        return allocation

    def enable_peer(self, other):
        return True

    def load(self, binary):
        self.binaries.append(binary)
        return Program(binary.name, handle=len(self.binaries))

    def record(self, stages, reusable=False):
        return super().record([], reusable)


def device(target, **changes):
    """Also the list of the binaries that it has been asked to load."""
    driver = _Driver(target, changes)
    return greta.Device(driver), driver.binaries
