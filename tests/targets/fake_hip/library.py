"""HIP's calls. A method's name and parameters are the C function's, with pointers as integers."""

import ctypes
import itertools
import struct
import threading
from collections import Counter
from ctypes import c_float, c_int, c_size_t, c_void_p
from functools import cache

import numpy as np

from tests.targets.fake_hip.objects import (
    Allocation,
    Card,
    Event,
    Executable,
    Function,
    Graph,
    Misuse,
    Module,
    Stream,
    require,
)
from tests.targets.gfx942 import CodeObject, dispatch

MEMORY_BYTES, LDS_BYTES = 192 << 30, 64 << 10
ERRORS = {
    2: "hipErrorOutOfMemory",
    101: "hipErrorInvalidDevice",
    200: "hipErrorInvalidImage",
    209: "hipErrorNoBinaryForGpu",
    500: "hipErrorNotFound",
    700: "hipErrorIllegalAddress",
    704: "hipErrorPeerAccessAlreadyEnabled",
}
_NOT_READY = 600
_ATTRIBUTES = {16: 0, 63: 304, 74: LDS_BYTES, 87: 64}  # integrated, sms, LDS, lanes
# A thread that asks this often, and queues nothing in between, is waiting. Only then does work run.
_PATIENCE = 20

# What a capture in the global mode, as PyTorch makes them, forbids a thread that is not relaxed.
_UNSAFE = ("Malloc", "Free", "Query", "Synchronize", "ModuleLoadData")

_code_object = cache(CodeObject)


class _Symbol:
    """Like a function of a ctypes.CDLL: arguments are checked and cut as `argtypes` says."""

    def __init__(self, library, method):
        self._library, self._method = library, method
        self.argtypes = self.restype = None

    def __call__(self, *arguments):
        values = [
            ctypes.cast(value, kind).value or 0 if kind is c_void_p else kind(value).value
            for kind, value in zip(
                self.argtypes or [c_int] * len(arguments), arguments, strict=True
            )
        ]
        library, name = self._library, self._method.__name__
        with library.lock:
            library.calls[name] += 1
            if library.lost and not name.startswith(("hipGet", "hipSetDevice")):
                return 700
            try:
                if library.strict_captures and name.endswith(_UNSAFE):
                    require(library._thread.capture_mode == 2, "it spoils a capture under way")
                return self._method(*values) or 0
            except Misuse as error:
                raise Misuse(f"{name}: {error}") from None


class _Thread(threading.local):
    def __init__(self):
        self.card, self.polls, self.capture_mode = 0, Counter(), 0


def _put(address, value, kind=c_void_p):
    kind.from_address(address).value = value


def _put_text(address, size, text):
    (ctypes.c_char * size).from_address(address).value = text.encode()


class Library:
    def __init__(self, cards=2):
        self.cards = [*map(Card, range(cards))]
        self.live = {}  # all that has been made and not destroyed, by handle or address
        self.calls = Counter()
        self.version = 6_03_42134
        self.lost = False  # A test sets it to play a GPU's fault.
        self.linked = True  # whether the cards can be each other's peers
        self.staggered = False  # See `dispatch`.
        self.strict_captures = set()  # A test adds a stream to play such a capture.
        self.lock = threading.RLock()
        self._thread = _Thread()
        self._handles = itertools.count(1 << 60, 8)  # They do not survive being cut to 32 bits.
        for name in dir(self):
            if name.startswith("hip"):
                setattr(self, name, _Symbol(self, getattr(self, name)))

    @property
    def current(self):
        """The index of the calling thread's device."""
        return self._thread.card

    @property
    def _card(self):
        return self.cards[self.current]

    def _new(self, result, thing):
        handle = next(self._handles)
        self.live[handle] = thing
        _put(result, handle)
        return handle

    def _get(self, handle, kind, any_card=False):
        thing = (
            self._card.default_stream if kind is Stream and not handle else self.live.get(handle)
        )
        require(isinstance(thing, kind), f"{handle:#x} is no live {kind.__name__}")
        require(
            any_card or thing.card is self._card,
            f"the {kind.__name__} is on device {thing.card.index}, which is not current",
        )
        return thing

    def _destroy(self, handle, kind):
        self._get(handle, kind)
        return self.live.pop(handle)

    def _push(self, stream, work):
        self._thread.polls.clear()
        self._get(stream, Stream).push(work)

    def _command(self, stream, run):
        card = self._card

        def work():
            card.clock += 1
            run()

        self._push(stream, work)

    def _poll(self, mark):
        self._thread.polls[mark] += 1
        if self._thread.polls[mark] >= _PATIENCE:
            mark.reach()
        return 0 if mark.reached else _NOT_READY

    # Errors.

    def hipGetErrorName(self, status):
        return ERRORS[status].encode()

    def hipGetErrorString(self, status):
        return ERRORS[status].encode()

    def hipGetLastError(self):
        pass

    # Devices.

    def hipInit(self, flags):
        require(flags == 0, "the flags must be 0")

    def hipDriverGetVersion(self, result):
        _put(result, self.version, c_int)

    def hipGetDeviceCount(self, result):
        _put(result, len(self.cards), c_int)

    def hipDeviceGet(self, result, index):
        _put(result, index, c_int)
        return 0 if 0 <= index < len(self.cards) else 101

    def hipDeviceGetName(self, result, size, device):
        _put_text(result, size, "AMD Instinct MI300X (emulated)")

    def hipDeviceGetUuid(self, result, device):
        _put_text(result, 16, f"{0xE3D1A7ED00000000 + device:x}")

    def hipDeviceGetPCIBusId(self, result, size, device):
        _put_text(result, size, f"0000:{0xC1 + device:02x}:00.0")

    def hipDeviceTotalMem(self, result, device):
        _put(result, MEMORY_BYTES, c_size_t)

    def hipDeviceGetAttribute(self, result, attribute, device):
        _put(result, _ATTRIBUTES[attribute], c_int)

    def hipGetDevicePropertiesR0600(self, result, device):
        ctypes.memset(result, 0, 1472)
        _put_text(result + 1160, 256, "gfx942:sramecc+:xnack-")

    def hipGetDevice(self, result):
        _put(result, self.current, c_int)

    def hipSetDevice(self, index):
        require(0 <= index < len(self.cards), f"there is no device {index}")
        self._thread.card = index

    def hipDeviceSynchronize(self):
        for stream in [self._card.default_stream, *self.live.values()]:
            if isinstance(stream, Stream) and stream.card is self._card:
                stream.last.reach()

    def hipDeviceCanAccessPeer(self, result, device, peer):
        _put(result, self.linked and device != peer, c_int)

    def hipDeviceEnablePeerAccess(self, index, flags):
        card, peer = self._card, self.cards[index]
        require(self.linked and peer is not card and not flags, "the cards cannot be peers")
        if peer in card.peers:
            return 704
        card.peers.add(peer)
        for thing in self.live.values():
            if isinstance(thing, Allocation) and thing.card is peer and not thing.pinned:
                card.memory.map(thing.data)

    # Memory.

    def _spaces(self, allocation):
        owner = allocation.card
        return [c.memory for c in self.cards if allocation.pinned or owner in (c, *c.peers)]

    def _allocate(self, result, size, pinned):
        require(size, "HIP answers with a null pointer for no bytes")
        allocation = Allocation(self._card, size, pinned)
        for space in self._spaces(allocation):
            address = space.map(allocation.data)
        self.live[address] = allocation
        _put(result, address)

    def _free(self, address, pinned):
        require(self._get(address, Allocation).pinned == pinned, "it is the other kind of memory")
        self.hipDeviceSynchronize()  # as HIP does
        allocation = self.live.pop(address)
        for space in self._spaces(allocation):
            space.unmap(address)
        return allocation

    def hipMemGetInfo(self, free, total):
        _put(free, MEMORY_BYTES - self._card.used, c_size_t)
        _put(total, MEMORY_BYTES, c_size_t)

    def hipPointerGetAttribute(self, result, attribute, address):
        require(attribute == 9, "only the device's ordinal is implemented")
        for start, thing in self.live.items():
            if isinstance(thing, Allocation) and 0 <= address - start < len(thing.data):
                return _put(result, thing.card.index, c_int)
        raise Misuse(f"{address:#x} is in no allocation")

    def hipMalloc(self, result, size):
        if self._card.used + size > MEMORY_BYTES:
            return 2
        self._card.used += size
        return self._allocate(result, size, pinned=False)

    def hipFree(self, address):
        self._card.used -= len(self._free(address, pinned=False).data)

    def hipHostMalloc(self, result, size, flags):
        require(flags == 0x40000003, "only portable, mapped, coherent memory acts as it does here")
        return 2 if size > MEMORY_BYTES else self._allocate(result, size, pinned=True)

    def hipHostGetDevicePointer(self, result, address, flags):
        require(self._get(address, Allocation).pinned and not flags, "it is not pinned memory")
        _put(result, address)

    def hipHostFree(self, address):
        self._free(address, pinned=True)

    def hipMemcpyAsync(self, destination, source, size, kind, stream):
        require(kind == 4, "only hipMemcpyDefault is implemented")
        require(abs(destination - source) >= size, "the two ranges overlap")
        span = self._card.memory.bytes  # HIP would stage a copy to a card that is no peer.
        self._command(stream, lambda: np.copyto(span(destination, size), span(source, size)))

    def hipMemsetD32Async(self, destination, word, count, stream):
        require(destination % 4 == 0, "the address is no multiple of 4")
        span, word = self._card.memory.bytes, word % 2**32
        self._command(stream, lambda: span(destination, 4 * count).view(np.uint32).fill(word))

    # Kernels.

    def hipModuleLoadData(self, result, image):
        if ctypes.string_at(image, 4) != b"\x7fELF":
            return 200
        sections, each, count = struct.unpack("<40xQ10xHH", ctypes.string_at(image, 62))
        code = _code_object(ctypes.string_at(image, sections + each * count))
        if code.architecture != "gfx942":
            return 209
        self._new(result, Module(self._card, code))

    def hipModuleGetFunction(self, result, handle, name):
        module = self._get(handle, Module)
        if ctypes.string_at(name).decode() != module.code.name:
            return 500
        module.function = module.function or self._new(result, Function(module.card, module.code))
        _put(result, module.function)

    def hipFuncGetAttribute(self, result, attribute, function):
        require(attribute == 0, "only the most threads of a group are implemented")
        _put(result, self._get(function, Function).code.metadata["max_flat_workgroup_size"], c_int)

    def hipModuleUnload(self, handle):
        self.live.pop(self._destroy(handle, Module).function, None)

    def hipModuleLaunchKernel(self, function, x, y, z, threads, ty, tz, lds, stream, params, extra):
        code, memory = self._get(function, Function).code, self._card.memory
        require((ty, tz) == (1, 1), "only groups of one dimension are implemented")
        require(0 < x * threads < 2**32, f"{x:,} groups of {threads} is no valid grid")
        wanted = code.metadata["max_flat_workgroup_size"]
        exact = code.metadata.get("language") != "OpenCL C"  # as clang calls HIP; Triton says none
        suits = threads == wanted if exact else threads <= wanted and threads % 64 == 0
        require(suits, f"{code.name} is compiled for {wanted} threads, not {threads}")
        require(code.lds_bytes + lds <= LDS_BYTES, f"{code.name} asks for {lds:,} bytes of LDS")

        pointer_tag, buffer, size_tag, size, end = (c_void_p * 5).from_address(extra)
        require((params, pointer_tag, size_tag, end) == (0, 1, 2, 3), "`extra` is malformed")
        arguments = ctypes.string_at(buffer, c_size_t.from_address(size).value)
        explicit = [a for a in code.metadata["args"] if not a[".value_kind"].startswith("hidden")]
        wanted = explicit[-1][".offset"] + explicit[-1][".size"]
        require(
            len(arguments) == wanted,
            f"{code.name} takes {wanted} bytes of arguments, not {len(arguments)}",
        )

        def run():
            require(function in self.live, f"{code.name} was unloaded before it ran")
            dispatch(code, (x, y, z), threads, lds, arguments, memory, self.staggered)

        self._command(stream, run)

    # Streams and events.

    def _outside_capture(self, handle):
        stream = self._get(handle, Stream)
        require(stream.captured is None, "the stream is being captured")
        return stream

    def hipStreamCreateWithFlags(self, result, flags):
        require(flags == 1, "a blocking stream would wait for others' work on the null stream")
        self._new(result, Stream(self._card))

    def hipStreamWaitEvent(self, stream, event, flags):
        mark = self._get(event, Event, any_card=True).mark
        require(mark and not flags, "the event was never recorded")
        self._outside_capture(stream)
        self._push(stream, mark.reach)

    def hipStreamQuery(self, stream):
        return self._poll(self._outside_capture(stream).last)

    def hipStreamSynchronize(self, stream):
        self._outside_capture(stream).last.reach()

    def hipStreamDestroy(self, stream):
        self._outside_capture(stream).last.reach()
        self._destroy(stream, Stream)

    def hipEventCreateWithFlags(self, result, flags):
        require(flags in (0, 2), "only hipEventDisableTiming is implemented")
        self._new(result, Event(self._card, timed=not flags))

    def hipEventRecord(self, handle, stream):
        event, queue = self._get(handle, Event), self._outside_capture(stream)
        self._push(stream, lambda: None)
        event.mark = queue.last

    def hipEventQuery(self, event):
        if not (mark := self._get(event, Event).mark):
            return 0
        stream = mark.stream  # Unlike CUDA, HIP looks at it.
        alive = stream is self._card.default_stream or any(stream is s for s in self.live.values())
        require(alive, "the event's stream was destroyed")
        require(stream.captured is None, "it spoils the capture of the event's stream")
        return self._poll(mark)

    def hipEventSynchronize(self, event):
        if mark := self._get(event, Event).mark:
            mark.reach()

    def hipEventElapsedTime(self, result, *events):
        start, end = events = [self._get(event, Event) for event in events]
        require(all(e.timed and e.mark for e in events), "both must be timed, and recorded")
        require(start.mark.reached and end.mark.reached, "an event has not been reached")
        _put(result, end.mark.time - start.mark.time, c_float)

    def hipEventDestroy(self, event):
        self._destroy(event, Event)

    # Graphs.

    def hipStreamBeginCapture(self, stream, mode):
        require(stream, "the null stream cannot be captured")
        require(mode == 2, "any mode but relaxed would break what other threads do meanwhile")
        self._outside_capture(stream).captured = []

    def hipStreamIsCapturing(self, stream, result):
        _put(result, self._get(stream, Stream).captured is not None, c_int)

    def hipThreadExchangeStreamCaptureMode(self, address):
        mode, thread = c_int.from_address(address), self._thread
        mode.value, thread.capture_mode = thread.capture_mode, mode.value

    def hipStreamEndCapture(self, handle, result):
        stream = self._get(handle, Stream)
        require(stream.captured is not None, "the stream is not being captured")
        self._new(result, Graph(stream.card, stream.captured))
        stream.captured = None
        self.strict_captures.discard(handle)

    def hipGraphInstantiateWithFlags(self, result, graph, flags):
        require(not flags, "no flag is implemented")
        self._new(result, Executable(self._card, self._get(graph, Graph).work))

    def hipGraphDestroy(self, graph):
        self._destroy(graph, Graph)

    def hipGraphLaunch(self, handle, stream):
        executable, queue = self._get(handle, Executable), self._outside_capture(stream)
        for work in executable.work:
            self._push(stream, work)
        executable.launches = [m for m in executable.launches if not m.reached] + [queue.last]

    def hipGraphExecDestroy(self, handle):
        launches = self._destroy(handle, Executable).launches
        require(all(mark.reached for mark in launches), "a launch of it has not finished")
