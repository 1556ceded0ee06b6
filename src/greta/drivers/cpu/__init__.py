"""The CPU back end: native queues over one thread pool."""

from greta.drivers.cpu.driver import CpuDriver
from greta.drivers.cpu.native import instruction_sets, kernels_path, library_path

__all__ = ["CpuDriver", "instruction_sets", "kernels_path", "library_path"]
