"""How an op turns tensors into commands."""

import math
import struct
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from greta.drivers.commands import Command, Copy, Fill, Geometry, Launch, Program, Span
from greta.dtypes import Array, DType
from greta.errors import InvalidArgument, Unsupported
from greta.runtime.block import Block
from greta.runtime.layout import Shape
from greta.runtime.memory import Memory
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Out:
    """Marks a kernel argument as written. A bare tensor is only read."""

    tensor: Tensor


# In a kernel's argument struct, a tensor or None is a pointer, an int is a uint32, a NumPy scalar
# keeps its type, `bytes` is the raw value of any other scalar, and a tuple is an array or a nested
# struct. Each has C's alignment.
Scalar: TypeAlias = int | np.uint64 | np.float32 | bytes
Argument: TypeAlias = "Tensor | Out | Scalar | tuple[Argument, ...] | None"
Arguments: TypeAlias = Mapping[str, Argument]


class Work:
    """A builder for one op's commands.

    They reach the stream together, or not at all if the op raises.
    """

    def __init__(self, stream: Stream) -> None:
        self.device = stream.device
        self.info = stream.device._info
        self.bounded = False  # Set once the launches' costs are upper bounds.
        self._stream = stream
        self._commands: list[Command] = []
        self._blocks: set[Block] = set()

    @property
    def capturing(self) -> bool:
        return self._stream._capture in self.device._captures

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        """Device memory for a result or a temporary."""
        nbytes, capture = math.prod(shape) * dtype.itemsize, self._stream._capture
        block = (capture and capture.spare(nbytes)) or self._stream._allocate(nbytes)
        memory = Memory(self.device, block, nbytes, "device")
        if capture:
            capture.lend(block, memory)
        return memory.view(shape, dtype)

    def constant(self, key: Hashable, make: Callable[[], Array]) -> Tensor:
        """A small table that is uploaded once and stays on the device."""
        constants = self.device._constants
        if key not in constants:
            constants[key] = self.device.tensor(make())
        return constants[key]

    def launch(
        self,
        program: Program,
        workgroups: int,
        arguments: Arguments,
        flops: int = 0,
        nbytes: int = 0,
        geometry: Geometry | None = None,
    ) -> None:
        """`nbytes` estimates the memory traffic. By default each tensor moves once."""
        packer = _Packer(self)
        for name, value in arguments.items():
            try:
                packer.add(value)
            except struct.error:
                raise Unsupported(
                    f"{program.name} counts in 32 bits, and its {name} ({value!r}) is too large; "
                    "split the tensors"
                ) from None
        if workgroups:
            reads, writes = tuple(packer.reads.values()), tuple(packer.writes.values())
            packed = bytes(packer.packed)
            pointers = (*packer.reads.keys(), *packer.writes.keys())
            rest = (flops, nbytes or packer.nbytes, geometry, self.bounded, pointers)
            self._commands.append(Launch(program, workgroups, packed, reads, writes, *rest))

    def copy(self, destination: Tensor, source: Tensor) -> None:
        """Copy between contiguous tensors of one size that do not overlap."""
        if destination.size:
            self._commands.append(Copy(self._use(destination, writing=True), self._use(source)))

    def fill(self, destination: Tensor, word: int) -> None:
        """Repeat a 32-bit word over a contiguous tensor whose ends are 4-byte aligned."""
        if destination.size:
            self._commands.append(Fill(self._use(destination, writing=True), word))

    def submit(self) -> None:
        self._stream._enqueue(self._commands, frozenset(self._blocks))

    def _use(self, tensor: Tensor, writing: bool = False) -> Span:
        block = tensor.memory._block()
        if writing and block.read_only:
            raise InvalidArgument(
                f"cannot write {tensor!r}: the array that it came from is read-only; "
                "greta.from_dlpack(array, copy=True) gives a tensor of its own"
            )
        self._blocks.add(block)
        return tensor._span()


class _Packer:
    def __init__(self, work: Work) -> None:
        self._work = work
        self.packed = bytearray()
        self.reads: dict[int, Span] = {}  # keyed by the pointer's offset in `packed`
        self.writes: dict[int, Span] = {}
        self.nbytes = 0

    def add(self, value: Argument) -> None:
        match value:
            case int():
                self.packed += struct.pack("I", value)
            case Tensor():
                self._pointer(value, self.reads)
            case Out():
                self._pointer(value.tensor, self.writes)
            case tuple():
                for item in value:
                    self.add(item)
            case bytes():
                self.packed += bytes(-len(self.packed) % len(value)) + value
            case np.floating():
                self.packed += value.tobytes()
            case _:
                self._wide(int(value or 0))

    def _pointer(self, tensor: Tensor, spans: dict[int, Span]) -> None:
        span = self._work._use(tensor, writing=spans is self.writes)
        self.nbytes += tensor.nbytes
        self._wide(span.start)
        spans[len(self.packed) - 8] = span

    def _wide(self, value: int) -> None:
        self.packed += bytes(-len(self.packed) % 8) + struct.pack("Q", value)
