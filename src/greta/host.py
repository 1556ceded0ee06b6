"""What greta does differently on Linux, macOS and Windows, where no portable call does the job.

Finding out about the machine is `hardware`'s business, and each driver knows its library's names.
"""

import ctypes
import mmap
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

LIBRARY_SUFFIX = ".dll" if sys.platform == "win32" else ".so"  # of those that CMake builds for us


def start_helper(
    command: Sequence[str], environment: Mapping[str, str] | None = None, stderr: Any = None
) -> "subprocess.Popen[bytes]":
    """A process that talks over its standard input and output, out of Ctrl-C's reach."""
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=environment,
        start_new_session=True,  # POSIX only; the next flag is Windows's equivalent.
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def anonymous_memory(size: int) -> mmap.mmap:
    """An anonymous mapping, in huge pages where the system has them."""
    region = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return region


def release_pages(region: mmap.mmap, start: int = 0, size: int | None = None) -> None:
    """Drop the pages from this process's resident memory. A file's pages can be read again."""
    size = len(region) - start if size is None else size
    if sys.platform == "win32":
        import numpy as np

        # Unlocking pages that are not locked takes them out of the working set.
        address = np.frombuffer(region, np.uint8).ctypes.data + start
        ctypes.windll.kernel32.VirtualUnlock(ctypes.c_void_p(address), ctypes.c_size_t(size))
    else:
        with suppress(OSError):  # Locked pages stay until the region goes.
            region.madvise(mmap.MADV_DONTNEED, start, size)


def limit_memory(process: "subprocess.Popen[bytes]", size: int) -> None:
    """Limit a child process's memory to `size` bytes. macOS has no such limit."""
    if sys.platform == "linux":
        import resource

        with suppress(ValueError, OSError):  # A stricter limit cannot be raised.
            resource.prlimit(process.pid, resource.RLIMIT_AS, (size, size))
    elif sys.platform == "win32":
        kernel32 = ctypes.WinDLL("kernel32")
        kernel32.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel32.CreateJobObjectW(None, None))
        # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with LimitFlags and ProcessMemoryLimit.
        limits = (ctypes.c_uint64 * 18)()
        limits[2], limits[14] = 0x100, size
        kernel32.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        kernel32.AssignProcessToJobObject(job, ctypes.c_void_p(int(process._handle)))
        kernel32.CloseHandle(job)  # The job lasts as long as its process.


def most_open_files() -> int | None:
    """Raise the limit on open files towards 10,240, and return it. None for no limit."""
    if sys.platform == "win32":
        return None
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 10_240)  # macOS's ceiling
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def is_loaded(library: str) -> bool:
    """Whether this process has that shared library already."""
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.GetModuleHandleW(library))
    with suppress(OSError):
        ctypes.CDLL(library, os.RTLD_NOLOAD)
        return True
    return False


def has_input(descriptor: int, seconds: float) -> bool:
    """Whether a pipe gets data, or is closed, within that time."""
    if sys.platform == "win32":
        import msvcrt
        import time

        handle, waiting = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), ctypes.c_ulong()
        peek, deadline = ctypes.windll.kernel32.PeekNamedPipe, time.monotonic() + seconds
        while peek(handle, None, 0, None, ctypes.byref(waiting), None) and not waiting.value:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True
    import select

    return bool(select.select([descriptor], [], [], seconds)[0])
