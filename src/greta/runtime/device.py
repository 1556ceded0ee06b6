"""An open device, and `greta.device()`, which finds one."""

import math
import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from greta import config, dtypes, forking, telemetry
from greta.drivers.protocol import Driver, MemoryKind
from greta.errors import CaptureError, InvalidArgument
from greta.hardware import opening, selection
from greta.runtime import layout, transfer
from greta.runtime.block import Block
from greta.runtime.capture import Capture
from greta.runtime.closing import Closing
from greta.runtime.dispatcher import Dispatcher
from greta.runtime.foreign import ForeignStream
from greta.runtime.memory import Memory
from greta.runtime.operators import ops
from greta.runtime.pool import MemoryStats, Pool
from greta.runtime.stream import Stream, entered
from greta.runtime.tensor import Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Device(Closing):
    """Made by `greta.device()`. It may be used from any thread."""

    def __init__(self, driver: Driver, index: int = 0) -> None:
        self.kind = driver.info.backend
        self.id = f"{self.kind}:{'software' if driver.info.software else index}"
        self.name = driver.info.name
        self._index = index
        self._info = driver.info
        self._dispatcher = Dispatcher(driver, self.id)
        self._pool = Pool(self._dispatcher)
        self._transfers = self._dispatcher.timeline()
        self._captures: set[Capture] = set()
        self._constants: dict[Hashable, Tensor] = {}
        self._plans: dict[Hashable, Any] = {}
        self._replays: dict[Hashable, Any] = {}
        self._native_graphs = opening.native_graphs(driver.info)
        self.default_stream = Stream(self)

    @property
    def healthy(self) -> bool:
        """False once the device is closed or lost."""
        return self._dispatcher.usable

    @property
    def torch_device(self) -> str:
        """PyTorch's name for the same hardware, or "cpu" if PyTorch cannot reach it."""
        return opening.torch_device(self._info, self._index)

    def alloc(self, nbytes: int, memory: MemoryKind = "device") -> Memory:
        """Uninitialised memory. Kernels can use every kind; NumPy sees pinned and unified."""
        if memory not in get_args(MemoryKind):
            raise InvalidArgument(f'memory is "device", "pinned" or "unified", not {memory!r}')
        (nbytes,) = layout.as_shape([nbytes])
        return Memory(self, self._pool.allocate(nbytes, memory), nbytes, memory)

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        memory: MemoryKind = "device",
    ) -> Tensor:
        shape, dtype = layout.as_shape(shape), dtypes.resolve(dtype)
        return self.alloc(math.prod(shape) * dtype.itemsize, memory).view(shape, dtype)

    def tensor(
        self, data: ArrayLike, dtype: DTypeLike | None = None, memory: MemoryKind = "device"
    ) -> Tensor:
        """A copy of an array, made at once, even during a capture. Python floats become float32."""
        wanted = None if dtype is None else dtypes.resolve(dtype)
        try:
            array = np.asarray(data, wanted)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(
                f"cannot make a tensor of this {type(data).__name__}: {error}"
            ) from None
        if array.dtype == np.float64 and isinstance(data, float | list | tuple):
            array = array.astype(np.float32)
        tensor = self.empty(array.shape, array.dtype, memory)
        transfer.initialise(tensor, array)
        return tensor

    def full(
        self,
        shape: int | Sequence[int],
        fill_value: float,
        dtype: DTypeLike | None = None,
        *,
        stream: Stream | None = None,
    ) -> Tensor:
        """The default dtype follows the value's Python type: float32, int64 or bool."""
        return ops().full(self, shape, fill_value, dtype, stream=stream)  # type: ignore[no-any-return]

    def zeros(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        stream: Stream | None = None,
    ) -> Tensor:
        return self.full(shape, 0, dtype, stream=stream)

    def ones(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        stream: Stream | None = None,
    ) -> Tensor:
        return self.full(shape, 1, dtype, stream=stream)

    def arange(
        self,
        start: float,
        /,
        stop: float | None = None,
        step: float = 1,
        dtype: DTypeLike | None = None,
        *,
        stream: Stream | None = None,
    ) -> Tensor:
        """From `start` up to `stop`, or from 0 up to `start`.

        The default dtype is int64, or float32 if an argument is a float.
        """
        return ops().arange(self, start, stop, step, dtype, stream=stream)  # type: ignore[no-any-return]

    def stream(self, foreign: object = None) -> Stream:
        """A new stream, or another library's: an object with `__cuda_stream__`, or a handle."""
        return Stream(self) if foreign is None else ForeignStream(self, foreign)

    def synchronize(self) -> None:
        """Wait for the work of every stream."""
        self._refuse_during_capture("synchronizing the device")
        self._dispatcher.synchronize()

    def memory_stats(self) -> MemoryStats:
        return self._pool.stats()

    def empty_cache(self) -> None:
        """Hand the pool's unused memory back to the system."""
        self._pool.empty_cache()

    def close(self) -> None:
        """Wait for queued work and release the device, with all of its tensors and streams."""
        self._dispatcher.close()

    def __repr__(self) -> str:
        return f"Device({self.id}, {self.name})"

    def _shared_bytes_left(self) -> int | None:
        """The memory still available to a device that shares the host's RAM."""
        return opening.shared_bytes_left(self._info, self._index)

    def _stream(self, stream: Stream | None) -> Stream:
        """`stream` if given, else that of the innermost `with`, else the default stream."""
        if stream is None:
            for stream in entered.get():
                if stream.device is self:
                    return stream
            return self.default_stream
        if not isinstance(stream, Stream):
            raise InvalidArgument(f"stream must be a greta.Stream, not {stream!r}")
        if stream.device is not self:
            raise InvalidArgument(
                f"the stream is of device {stream.device.id}, but the work is for {self.id}"
            )
        return stream

    def _refuse_during_capture(self, action: str, block: Block | None = None) -> None:
        for capture in list(self._captures):
            if capture.thread == threading.get_ident() or block in capture.blocks:
                raise CaptureError(
                    f"{action} is not allowed during a graph capture, as captured work has not "
                    "run; do it after graph.launch()"
                )


_guard = forking.Guard()
_opened: dict[tuple[str, int], Device] = {}


def device(
    preference: str | Sequence[str] | Device = "auto", **settings: "Unpack[config.Arguments]"
) -> Device:
    """The device of that name, or the first available of a list. A process opens each once.

    "auto" takes the best usable GPU, else the CPU. A software driver is only "vulkan:software".
    Keywords override the settings of the same names.
    """
    if isinstance(preference, Device):
        return preference
    return selection.take(preference, config.settings(settings), _open)


def _open(kind: str, index: int) -> Device:
    kind = "vulkan" if kind == "mps" else kind  # MoltenVK's adapter has the same index.
    with _guard.lock:
        opened = _opened.get((kind, index))
        if opened and opened.healthy:
            return opened
        if opened:
            opened.close()  # A lost device still holds its memory, which the new one will need.
        opened = _opened[kind, index] = Device(opening.open_driver(kind, index), index)
    telemetry.emit("runtime.device_opened", device=opened.id, model=opened.name)
    return opened
