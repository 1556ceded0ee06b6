"""The Driver protocol on the host's own cores."""

import ctypes
import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from greta.drivers.commands import (
    Allocation,
    Command,
    Copy,
    Fill,
    Launch,
    Program,
    Relocatable,
    Stages,
    into_stages,
)
from greta.drivers.cpu import native
from greta.drivers.cpu.heap import Heap
from greta.drivers.protocol import Binary, DeviceInfo, MemoryKind, Replay
from greta.errors import OutOfMemory

_PIECE = 1 << 18  # the bytes that one task of a copy or fill takes
_BRIEF = 20_000  # nanoseconds. A shorter replay runs on the caller's thread.
_PROMPT = 50_000_000  # nanoseconds of work that a waiting caller may run, blocking Ctrl-C


@dataclass(frozen=True)
class _Recording:
    commands: ctypes.Array[native.Command]
    words: ctypes.Array[ctypes.c_uint64]  # the arguments that the commands point to
    starts: list[int]  # the index in `words` of each command's arguments
    nanoseconds: float  # the estimated time on one core; infinite unless reusable


class CpuDriver:
    lost = False

    def __init__(self, name: str, instruction_set: str, threads: int, memory_bytes: int) -> None:
        self.info = DeviceInfo(
            backend="cpu",
            name=name,
            target=instruction_set,
            memory_bytes=memory_bytes,
            max_allocation=2**63,
            shares_host_memory=True,
            threads=threads,
        )
        self._native = native.library()
        self._pool = self._native.greta_pool_create(threads)
        self._queues: set[int] = set()
        self._heap = Heap()
        self._used = 0
        self._copy, self._fill, self._clock = (
            _entry(self._native, name) for name in ("greta_copy", "greta_fill", "greta_clock")
        )

    def free_bytes(self) -> int:
        return self.info.memory_bytes - self._used

    def allocate(self, size: int, kind: MemoryKind) -> Allocation:
        # The OS overcommits, and kills the process on first touch, so count the bytes here.
        if size > (free := self.free_bytes()):
            raise OutOfMemory(f"{free:,} of the host's {self.info.memory_bytes:,} bytes are left")
        address = self._heap.allocate(size)
        if not address:
            raise OutOfMemory("the operating system refused the allocation")
        self._used += size
        return Allocation(address, size, host=address)

    def free(self, allocation: Allocation) -> None:
        self._used -= allocation.size
        self._heap.free(allocation.address)

    def load(self, binary: Binary) -> Program:
        return Program(binary.name, _entry(ctypes.CDLL(os.fsdecode(binary.code)), binary.name))

    def machine_code(self, program: Program) -> bytes:
        return b""

    def create_queue(self) -> int:
        queue: int = self._native.greta_queue_create(self._pool)
        if not queue:
            raise OutOfMemory("the operating system refused a thread for a stream; close some")
        self._queues.add(queue)
        return queue

    def destroy_queue(self, queue: int) -> None:
        self._queues.remove(queue)
        self._native.greta_queue_destroy(queue)

    def record(self, stages: Stages, reusable: bool = False) -> _Recording:
        rows, words, end = [], bytearray(), 0
        for stage in stages:
            after = end
            for command in stage:
                kernel, tasks, packed = self._as_launch(command)
                end += tasks
                rows.append((kernel, len(words), end, after))
                words += packed + bytes(8 - len(packed) % 8)
        held = (ctypes.c_uint64 * (len(words) // 8)).from_buffer_copy(words)
        first = ctypes.addressof(held)
        commands = (native.Command(kernel, first + at, *tasks) for kernel, at, *tasks in rows)
        starts = [at // 8 for _, at, *_ in rows]
        cost = sum(map(_nanoseconds, chain(*stages))) if reusable else math.inf
        return _Recording((native.Command * len(rows))(*commands), held, starts, cost)

    def prepare(self, commands: Relocatable) -> Replay | None:
        recording = self.record(into_stages(commands.commands))
        pointers = [
            (start + at // 8, slot, offset)
            for start, command in zip(recording.starts, commands.commands, strict=False)
            for at, slot, offset in commands.pointers(command)
        ]
        prepared = native.Relocatable(
            recording.commands,
            recording.words,
            (ctypes.c_uint64 * (3 * len(pointers)))(*chain(*pointers)),
            len(recording.commands),
            len(recording.words),
            len(pointers),
            sum(map(_nanoseconds, commands.commands)) <= _BRIEF,
        )
        submit, pack = self._native.greta_queue_replay, struct.Struct(f"{commands.slots}Q").pack
        reference = ctypes.byref(prepared)
        return lambda queue, addresses, ticket: submit(reference, queue, pack(*addresses), ticket)

    def _as_launch(self, command: Command) -> tuple[int, int, bytes]:
        match command:
            case Launch():
                return command.program.handle, command.workgroups, command.arguments
            case Copy():
                kernel, source = self._copy, command.source.start
            case Fill():
                kernel, source = self._fill, command.word
        span = command.destination
        return (
            kernel,
            -(-span.size // _PIECE),
            struct.pack("4Q", span.start, source, span.size, _PIECE),
        )

    def record_clock(self, commands: Sequence[Command] = ()) -> _Recording:
        """The clock is a kernel that writes the time into its own arguments."""
        clock = Launch(Program("clock", self._clock), 1, b"", (), (), 0, 0)
        return self.record([[clock], *([step] for one in commands for step in (one, clock))])

    def elapsed(self, start: _Recording, end: _Recording) -> list[float]:
        return [(end.words[at] - start.words[0]) / 1e6 for at in end.starts[::2]]

    def release(self, recording: _Recording) -> None:
        """Nothing to do: a recording's memory is Python's."""

    def submit(
        self, queue: int, recording: _Recording, ticket: int, after: Sequence[tuple[int, int]]
    ) -> None:
        for other, reached in after:
            self._native.greta_queue_follow(queue, other, reached)
        self._native.greta_queue_submit(queue, recording.commands, len(recording.commands), ticket)

    def run(self, queue: int, recording: _Recording, ticket: int) -> None:
        prompt = recording.nanoseconds <= _PROMPT * self.info.threads
        start = self._native.greta_queue_run if prompt else self._native.greta_queue_submit
        start(queue, recording.commands, len(recording.commands), ticket)

    def completed(self, queue: int) -> int:
        return int(self._native.greta_queue_completed(queue))

    def wait(self, queue: int, ticket: int, seconds: float) -> bool:
        return bool(self._native.greta_queue_wait(queue, ticket, seconds))

    def abandon(self) -> None:
        self._native.greta_pool_abandon(self._pool)

    def close(self) -> None:
        self.abandon()
        # Stop all before destroying any, as they may wait on each other.
        for queue in self._queues:
            self._native.greta_queue_stop(queue)
        for queue in list(self._queues):
            self.destroy_queue(queue)
        self._native.greta_pool_destroy(self._pool)
        self._heap.close()


def _nanoseconds(command: Command) -> float:
    """A rough guess, for one core."""
    if isinstance(command, Launch):
        return max(command.flops / 50, command.nbytes / 20)
    return command.destination.size / 10


def _entry(library: ctypes.CDLL, name: str) -> int:
    address = ctypes.cast(library[name], ctypes.c_void_p).value
    assert address is not None
    return address
