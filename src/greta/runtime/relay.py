"""Running one forward pass over several streams and devices, copying tensors between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

from greta import dtypes
from greta.drivers.commands import Command, Copy, Span
from greta.drivers.protocol import ALIGNMENT
from greta.runtime.block import Block
from greta.runtime.bridge import Bridge
from greta.runtime.capture import Capture
from greta.runtime.memory import Memory
from greta.runtime.pipeline import Leg, Pipeline
from greta.runtime.stream import Stream, entered
from greta.runtime.tensor import Tensor
from greta.runtime.work import Work


class Relay:
    """Sends ops to one of several streams at a time, starting with the first.

    Ops run eagerly, and tensors move between devices through the host.
    """

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.place = 0  # the index of the current stream
        self._streams = streams
        self._copies: WeakKeyDictionary[Memory, Memory] = WeakKeyDictionary()

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._streams[self.place]:
            yield

    def carry(self, place: int, *tensors: Tensor) -> list[Tensor]:
        """Switch to stream `place`, and return copies of the tensors on its device.

        A tensor's whole `Memory` is copied, so views of one buffer take a single copy, and keep
        their strides and their alignment.
        """
        memories, stream = list(dict.fromkeys(x.memory for x in tensors)), self._streams[place]
        self._copies.update(zip(memories, self._cross(memories, stream), strict=True))
        self.place = place
        entered.set((stream, *entered.get()[1:]))
        return list(map(self.latest, tensors))

    def latest(self, x: Tensor) -> Tensor:
        """The same view as x, of the latest copy of its memory if there is one."""
        memory = x.memory
        while memory in self._copies:
            memory = self._copies[memory]
        return Tensor(memory, x.shape, x.strides, x.dtype, x.offset)

    def _cross(self, memories: Sequence[Memory], stream: Stream) -> list[Memory]:
        return [stream.device.tensor(_bytes(memory).numpy()).memory for memory in memories]


class _Parcel(NamedTuple):
    """One `Memory` to copy between streams.

    It holds addresses and no tensor, so that the capture can reuse both buffers.
    """

    source: Span
    destination: Span
    offset: int  # in the bridge


@dataclass
class _Section:
    """The commands of one stream between two calls of `carry`."""

    stream: Stream
    incoming: list[_Parcel] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    outgoing: list[_Parcel] = field(default_factory=list)


class CapturingRelay(Relay):
    """A relay that captures the work instead of running it, and builds pipelines from it.

    Each stream has one capture throughout, so all of its sections share their temporaries.
    """

    def __init__(self, streams: Sequence[Stream]) -> None:
        super().__init__(streams)
        self._sections = [_Section(streams[0])]
        self._captures: dict[Stream, Capture] = {}
        self._bridge_bytes: dict[tuple[Stream, Stream], int] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stream in self._streams:
                stack.enter_context(stream.capture())
                assert stream._capture
                self._captures[stream] = stream._capture
            with super().running():
                yield
            self._end_section()

    def pipeline(self, before: Callable[[], None], after: Callable[[], None]) -> Pipeline:
        """A pipeline of the captured work, with `before` captured at the start of its first graph
        and `after` at the end of its last.

        The pipelines of one relay share their activations, and each has bridges of its own. One
        bridge serves all transfers from stream A to stream B, as execution must return to A before
        the next one.
        """
        bridges = {
            (source, destination): Bridge(source.device, destination.device, nbytes)
            for (source, destination), nbytes in self._bridge_bytes.items()
        }
        crossed = [bridges[a.stream, b.stream] for a, b in pairwise(self._sections)]
        legs = []
        for section, (behind, ahead) in zip(
            self._sections, pairwise([None, *crossed, None]), strict=True
        ):
            stream = section.stream
            with stream.capture() as graph:
                if behind:
                    for _, span, offset in section.incoming:
                        part = _part(behind.exit, offset, span.size)
                        stream._enqueue([Copy(span, part)], _blocks(behind.exit))
                else:
                    before()
                stream._enqueue(section.commands, self._captures[stream].blocks)
                if ahead:
                    for span, _, offset in section.outgoing:
                        part = _part(ahead.entry, offset, span.size)
                        stream._enqueue([Copy(part, span)], _blocks(ahead.entry))
                else:
                    after()
            legs.append(Leg(stream, graph, behind))
        return Pipeline(legs)

    def _cross(self, memories: Sequence[Memory], stream: Stream) -> list[Memory]:
        ended, parcels, size = self._end_section(), [], 0
        copies = [Work(stream).empty((memory.nbytes,), dtypes.uint8).memory for memory in memories]
        for memory, copy in zip(memories, copies, strict=True):
            parcels.append(_Parcel(_bytes(memory)._span(), _bytes(copy)._span(), size))
            size += memory.nbytes + -memory.nbytes % ALIGNMENT
        self._captures[ended.stream].blocks.update(_blocks(*memories))
        self._captures[stream].blocks.update(_blocks(*copies))
        ends = ended.stream, stream
        self._bridge_bytes[ends] = max(size, self._bridge_bytes.get(ends, 0))
        ended.outgoing = parcels
        self._sections.append(_Section(stream, parcels))
        return copies

    def _end_section(self) -> _Section:
        section = self._sections[-1]
        capture = self._captures[section.stream]
        section.commands, capture.commands = capture.commands, []
        return section


def _bytes(memory: Memory) -> Tensor:
    return memory.view(memory.nbytes, dtypes.uint8)


def _part(memory: Memory, offset: int, nbytes: int) -> Span:
    return memory.view(nbytes, dtypes.uint8, offset)._span()


def _blocks(*memories: Memory) -> list[Block]:
    return [memory._block() for memory in memories]
