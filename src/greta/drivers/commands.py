"""The one record of device work: a launch, a copy or a fill, with what it touches and costs."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias


@dataclass(frozen=True, eq=False, slots=True)
class Allocation:
    """Bytes that a driver handed out."""

    address: int  # as kernels see it
    size: int
    host: int | None  # as the host sees it, if it can
    handle: Any = None  # the driver's own


class Span(NamedTuple):
    """The device addresses from `start` up to `stop`, all inside one allocation."""

    allocation: Allocation
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def overlaps(self, other: "Span") -> bool:
        return max(self.start, other.start) < min(self.stop, other.stop)


class Program:
    """A kernel that a driver has loaded."""

    def __init__(self, name: str, handle: Any) -> None:
        self.name = name
        self._handle = handle

    def ready(self) -> None:
        """Block until the kernel has been compiled and loaded."""

    @property
    def handle(self) -> Any:
        return self._handle


class Geometry(NamedTuple):
    """The launch configuration of a user's kernel. greta's own need only a workgroup count."""

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Launch:
    """Run `program` once for each of `workgroups` independent workgroups, in any order."""

    program: Program
    workgroups: int
    arguments: bytes
    reads: tuple[Span, ...]
    writes: tuple[Span, ...]  # A kernel may also read what it writes.
    flops: int
    nbytes: int
    geometry: Geometry | None = None  # If given, the launch is never cut into several.
    bounded: bool = False  # whether its cost is only an upper bound
    pointers: tuple[int, ...] = ()  # offsets in `arguments` of the pointers: reads, then writes


@dataclass(frozen=True, slots=True)
class Copy:
    """Copy between two spans of one size that do not overlap."""

    destination: Span
    source: Span

    @property
    def reads(self) -> tuple[Span, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[Span, ...]:
        return (self.destination,)


@dataclass(frozen=True, slots=True)
class Fill:
    """Repeat a 32-bit word over a span whose ends are multiples of four."""

    destination: Span
    word: int

    @property
    def reads(self) -> tuple[Span, ...]:
        return ()

    @property
    def writes(self) -> tuple[Span, ...]:
        return (self.destination,)


Command: TypeAlias = Launch | Copy | Fill
Stages: TypeAlias = Sequence[Sequence[Command]]


class Pointer(NamedTuple):
    """A relocation: the pointer at byte `at` of the arguments is a slot's address plus `offset`."""

    at: int
    slot: int
    offset: int


class Relocatable:
    """Commands that can be patched to run on other allocations, if those alias in the same way.

    A slot is an allocation with a base address, to which the commands' pointers are relative.
    Pointers into other allocations are left unchanged.
    """

    def __init__(
        self, commands: Sequence[Command], slots: Sequence[Allocation], addresses: Sequence[int]
    ) -> None:
        self.commands = commands
        self.slots = len(slots)
        self._slots = {allocation: slot for slot, allocation in enumerate(slots)}
        self._addresses = addresses

    def pointers(self, command: Command) -> Iterator[Pointer]:
        """A copy or a fill counts as having its destination and its source as arguments."""
        if isinstance(command, Launch):
            places = zip(command.pointers, command.reads + command.writes, strict=True)
        else:
            places = zip((0, 8), command.writes + command.reads, strict=False)
        for at, span in places:
            if (slot := self._slots.get(span.allocation)) is not None:
                yield Pointer(at, slot, span.start - self._addresses[slot])

    def moved(self, slots: Sequence[Allocation], addresses: Sequence[int]) -> list[Command]:
        def span(old: Span) -> Span:
            if (slot := self._slots.get(old.allocation)) is None:
                return old
            shift = addresses[slot] - self._addresses[slot]
            return Span(slots[slot], old.start + shift, old.stop + shift)

        def one(old: Command) -> Command:
            if isinstance(old, Copy):
                return Copy(span(old.destination), span(old.source))
            if isinstance(old, Fill):
                return Fill(span(old.destination), old.word)
            arguments = bytearray(old.arguments)
            for at, slot, offset in self.pointers(old):
                struct.pack_into("Q", arguments, at, addresses[slot] + offset)
            reads, writes = tuple(map(span, old.reads)), tuple(map(span, old.writes))
            return replace(old, arguments=bytes(arguments), reads=reads, writes=writes)

        return list(map(one, self.commands))


def into_stages(commands: Iterable[Command]) -> Stages:
    """Cut commands into runs that may execute concurrently. A barrier belongs between runs.

    A run ends only when the next command writes bytes that the run touches, or reads bytes that
    it writes.
    """
    stages: list[list[Command]] = []
    touched: list[Span] = []
    written: list[Span] = []
    for command in commands:
        if not stages or _meet(command.writes, touched) or _meet(command.reads, written):
            stages.append([])
            touched, written = [], []
        stages[-1].append(command)
        touched += command.reads + command.writes
        written += command.writes
    return stages


def _meet(these: Sequence[Span], those: Sequence[Span]) -> bool:
    return any(this.overlaps(that) for this in these for that in those)
