"""What HIP's handles stand for."""

import mmap
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from tests.targets.gfx942 import AddressSpace, CodeObject

_NO_RESERVE = 0x4000  # Pages that nobody touches cost nothing, so a 70B model fits.
_GAP = 1 << 20  # after each allocation, so that an overrun does not land in the next
_MOST_POISONED = 1 << 24


class Misuse(Exception):
    """A call that HIP would refuse, or that is a bug even if HIP lets it pass."""


def require(condition, complaint):
    if not condition:
        raise Misuse(complaint)


class Card:
    def __init__(self, index):
        self.index = index
        self.memory = AddressSpace()
        self.used = 0
        self.peers = set()  # the cards whose memory it has been allowed to address
        self.clock = 0.0  # in milliseconds, of which each command takes one
        self.default_stream = Stream(self)


class Allocation:
    """Of a card's memory, or of the host's, which every card sees."""

    def __init__(self, card, size, pinned):
        self.card, self.pinned = card, pinned
        pages = mmap.mmap(-1, size + _GAP, mmap.MAP_PRIVATE | _NO_RESERVE)
        self.data = np.frombuffer(pages, np.uint8, size)
        if size <= _MOST_POISONED:
            self.data[:] = 0xFF


class Stream:
    """Work waits here until something depends on it, which is the latest that HIP allows.

    So a stream that forgets to wait for another always runs first, and reads stale values.
    """

    def __init__(self, card):
        self.card = card
        self.captured = None  # a list, during a capture
        self.last = Mark(self, time=0.0)
        self._queued = deque()

    def push(self, work):
        if self.captured is not None:
            self.captured.append(work)
        else:
            self.last = Mark(self)
            self._queued.append((work, self.last))

    def advance(self):
        work, mark = self._queued.popleft()
        try:
            work()
        finally:
            mark.time = self.card.clock


@dataclass(eq=False)
class Mark:
    """The end of a piece of work on a stream."""

    stream: Stream
    time: float | None = None

    @property
    def reached(self):
        return self.time is not None

    def reach(self):
        while not self.reached:
            self.stream.advance()


@dataclass(eq=False)
class Event:
    card: Card
    timed: bool
    mark: Mark | None = None


@dataclass(eq=False)
class Module:
    card: Card
    code: CodeObject
    function: int | None = None  # its handle


@dataclass(eq=False)
class Function:
    card: Card
    code: CodeObject


@dataclass(eq=False)
class Graph:
    card: Card
    work: list


@dataclass(eq=False)
class Executable:
    card: Card
    work: list
    launches: list = field(default_factory=list)  # their marks
