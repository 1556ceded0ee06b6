"""What the runtime asks of a back end."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from greta.drivers.commands import Allocation, Command, Program, Relocatable, Stages
from greta.errors import DeviceUnavailable

MemoryKind: TypeAlias = Literal["device", "pinned", "unified"]
ALIGNMENT = 256  # of every allocation's address and size

# Opaque handles, each specific to the driver that made it.
Queue: TypeAlias = Any
Recording: TypeAlias = Any

# Submits prepared commands to a queue, given their slots' addresses and a ticket. It returns True
# if they have finished already.
Replay: TypeAlias = Callable[[Queue, Sequence[int], int], bool]


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """The facts about a device that kernels and the planner depend on."""

    backend: str
    name: str
    target: str  # Equal targets run the same machine code.
    memory_bytes: int
    max_allocation: int
    shares_host_memory: bool
    threads: int  # the size of the CPU's pool, or of a GPU's largest workgroup
    software: bool = False  # a GPU driver that computes on the CPU
    subgroup_size: int = 1  # the width that matrix kernels are pinned to
    matrix_size: int | None = None  # the side of the matrix unit's fp16 tile, if there is one
    byte_matrix_depth: int | None = None  # K of its int8 tile of that side, if it has one
    subgroups: int = 1  # the most subgroups of `subgroup_size` in a workgroup
    integer_dots: bool = False  # whether one instruction sums four products of signed bytes
    sms: int = 1  # streaming multiprocessors, or AMD's compute units, if the driver reports them
    graph_fault: str | None = None  # what is known to be wrong with the driver's own graphs
    max_grid: int = 2**31 - 1  # the most workgroups along the first axis of a user's launch
    shared_memory: int = 0  # the bytes that one workgroup may use; 0 on the CPU


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, ready to load."""

    name: str
    code: bytes  # SPIR-V, a cubin, an hsaco, or the path of a shared library that exports `name`
    subgroup_size: int | None = None  # set if the code requires this subgroup size
    machine_code: bytes = b""  # a cached result of `Driver.machine_code`, to load faster
    # Launch parameters, for CUDA and HIP.
    threads: int = 1
    shared_bytes: int = 0
    scratch_bytes: int = 0  # of device memory for each workgroup, which Triton's code is passed
    overlaps: bool = False  # It supports programmatic dependent launch.


def refuse_after_fork(library: str, started_in: int) -> None:
    """A GPU's library has threads and handles that a forked child does not inherit."""
    if started_in != os.getpid():
        raise DeviceUnavailable(
            f"{library} was started before this process was forked, and does not survive that; "
            'start processes with "spawn"'
        )


class Driver(Protocol):
    """One open device. The runtime calls it under a lock, except for `wait`.

    A queue runs its submissions in order. Each carries a ticket greater than the last, and the
    queue's timeline moves to that ticket once the work is done and visible to the host.
    """

    info: DeviceInfo

    @property
    def lost(self) -> bool: ...

    def free_bytes(self) -> int:
        """How much more device memory could be allocated now."""

    def allocate(self, size: int, kind: MemoryKind) -> Allocation:
        """Raises OutOfMemory. Pinned and unified memory have a host address."""

    def free(self, allocation: Allocation) -> None: ...

    def load(self, binary: Binary) -> Program:
        """The program lasts until the driver is closed."""

    def machine_code(self, program: Program) -> bytes:
        """What the driver compiled while loading, for a cache. May be empty."""

    def create_queue(self) -> Queue: ...

    def destroy_queue(self, queue: Queue) -> None:
        """The queue is idle, and no unfinished submission waits on it."""

    def record(self, stages: Stages, reusable: bool = False) -> Recording:
        """Prepare commands for any number of submissions. If `reusable`, there will be many, and
        the driver may make a graph of its own."""

    def record_clock(self, commands: Sequence[Command] = ()) -> Recording:
        """Record a timestamp, then the commands one by one with a timestamp after each.

        The recording is submitted only once.
        """

    def elapsed(self, start: Recording, end: Recording) -> list[float]:
        """The milliseconds from the first timestamp of `start` to each timestamp of `end`."""

    def release(self, recording: Recording) -> None: ...

    def submit(
        self, queue: Queue, recording: Recording, ticket: int, after: Sequence[tuple[Queue, int]]
    ) -> None:
        """Run a recording once the queues in `after` have reached their tickets."""

    def prepare(self, commands: Relocatable) -> Replay | None:
        """A quick way to submit the commands again and again, if the driver has one."""

    def completed(self, queue: Queue) -> int:
        """A ticket that the queue has reached. It may lag behind replays that nobody waits for."""

    def wait(self, queue: Queue, ticket: int, seconds: float) -> bool:
        """Block until the queue reaches the ticket. False if the time ran out first."""

    def abandon(self) -> None:
        """Nobody will read what the queued work writes, so the driver may skip that work."""

    def close(self) -> None:
        """Finish or abandon what is queued, and free everything."""


class HostDriver(Driver, Protocol):
    """The CPU, where the thread that submits work can also do it."""

    def run(self, queue: Queue, recording: Recording, ticket: int) -> None:
        """`submit`, for a caller that will wait for the work at once.

        The work may run on the caller's thread.
        """


class SharingDriver(Driver, Protocol):
    """CUDA and HIP, whose memory and streams other libraries in the process can use.

    A `stream` argument is a native handle, as is a queue's `stream` attribute. A submission may
    wait for a submission to another device of the same library.
    """

    def create_queue(self, stream: int | None = None) -> Queue:
        """Wraps another library's stream if one is given. That library still owns the stream."""

    def idle(self, stream: int) -> bool: ...

    def capturing(self, stream: int) -> bool: ...

    def hold(self, stream: int, after: Sequence[tuple[Queue, int]]) -> None:
        """Make a stream wait until the queues have reached their tickets."""

    def issue(self, commands: Sequence[Command], stream: int) -> None:
        """Queue commands and keep no track of them, so the stream may be capturing."""

    def enable_peer(self, other: "SharingDriver") -> bool:
        """Let this device address the memory of another of the same library, if it can."""

    def drain(self) -> None:
        """Wait for the work of every library on the device."""
