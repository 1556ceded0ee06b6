"""Recording commands into reusable command buffers."""

import ctypes
import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref
from typing import NamedTuple

from greta.drivers.commands import Command, Copy, Fill, Launch, Span, Stages
from greta.drivers.vulkan import binding as vk
from greta.drivers.vulkan import pacing
from greta.drivers.vulkan.buffers import locate
from greta.drivers.vulkan.context import Context
from greta.drivers.vulkan.heaps import SubAllocator
from greta.drivers.vulkan.spill import PUSHED, spilled
from greta.errors import Unsupported

_WORK = vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.ACCESS_SHADER_WRITE_BIT | vk.ACCESS_TRANSFER_WRITE_BIT
_READS = vk.ACCESS_SHADER_READ_BIT | vk.ACCESS_TRANSFER_READ_BIT
_BETWEEN_STAGES = vk.MemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
_AT_THE_END = vk.MemoryBarrier(
    srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES | vk.ACCESS_HOST_READ_BIT
)
_REUSABLE = vk.CommandBufferBeginInfo(flags=vk.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)

# A kernel's arguments, then the index of the dispatch's first workgroup.
_CONSTANTS = struct.Struct(f"<{PUSHED}sI")


class Recording(NamedTuple):
    buffers: list[ctypes.c_void_p]  # one for each vkQueueSubmit
    clock: int = 0  # a query pool
    notes: int = 0  # the number of timestamps in the pool
    upload: Copy | None = None  # copies the arguments that exceed the push constants


class Recorder:
    def __init__(self, context: Context, layout: int, allocator: SubAllocator) -> None:
        self._context = context
        self._allocator = allocator
        self._layout = layout
        self._pace = pacing.DISCRETE if context.adapter.kind == "discrete" else pacing.INTEGRATED
        self._pool = context.create(
            context.api.vkCreateCommandPool,
            vk.CommandPoolCreateInfo(
                flags=vk.COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                queueFamilyIndex=context.adapter.queue_family,
            ),
        )
        self._spare: list[ctypes.c_void_p] = []
        self._clocks: set[int] = set()

    def record(self, stages: Stages, clock: int = 0, notes: int = 0) -> Recording:
        stages, upload = spilled(stages, self._allocator)
        recording, noted = Recording([], clock, notes, upload), itertools.count()
        for pieces in pacing.into_submissions(stages, self._pace, self._context.adapter.max_groups):
            with self._command_buffer(recording) as buffer:
                if upload and not recording.buffers:
                    self._copy(buffer, upload.destination, upload.source)
                    self._barrier(buffer, _WORK, _BETWEEN_STAGES)
                if clock and not recording.buffers:
                    self._context.api.vkCmdResetQueryPool(buffer, clock, 0, notes)
                    self._note_time(buffer, clock, next(noted))
                for piece in pieces:
                    if piece.barrier:
                        self._barrier(buffer, _WORK, _BETWEEN_STAGES)
                    self._encode(buffer, piece)
                    if clock and piece.last:
                        self._note_time(buffer, clock, next(noted))
                # This one barrier orders the buffer before all later work, and before the host.
                self._barrier(buffer, _WORK | vk.PIPELINE_STAGE_HOST_BIT, _AT_THE_END)
        return recording

    def _encode(self, buffer: ctypes.c_void_p, piece: pacing.Piece) -> None:
        api = self._context.api
        match piece.command:
            case Launch(program=program, arguments=arguments, geometry=geometry):
                constants = _CONSTANTS.pack(arguments, piece.first)
                api.vkCmdBindPipeline(buffer, vk.PIPELINE_BIND_POINT_COMPUTE, program.handle.handle)
                api.vkCmdPushConstants(
                    buffer, self._layout, vk.SHADER_STAGE_COMPUTE_BIT, 0, len(constants), constants
                )
                api.vkCmdDispatch(
                    buffer, *(geometry.grid if geometry else (piece.workgroups, 1, 1))
                )
            case Copy(destination=destination, source=source):
                self._copy(buffer, piece.within(destination), piece.within(source))
            case Fill(destination=destination, word=word):
                destination = piece.within(destination)
                to, offset = locate(destination.allocation, destination.start)
                api.vkCmdFillBuffer(buffer, to, offset, destination.size, word)

    def _copy(self, buffer: ctypes.c_void_p, destination: Span, source: Span) -> None:
        to, to_offset = locate(destination.allocation, destination.start)
        origin, offset = locate(source.allocation, source.start)
        region = vk.BufferCopy(srcOffset=offset, dstOffset=to_offset, size=source.size)
        self._context.api.vkCmdCopyBuffer(buffer, origin, to, 1, byref(region))

    def _barrier(self, buffer: ctypes.c_void_p, before: int, memory: vk.MemoryBarrier) -> None:
        api = self._context.api
        api.vkCmdPipelineBarrier(buffer, _WORK, before, 0, 1, byref(memory), 0, None, 0, None)

    def record_clock(self, commands: Sequence[Command]) -> Recording:
        context, stages, notes = self._context, [[c] for c in commands], len(commands) + 1
        if not context.adapter.timestamp_bits:
            return self.record(stages)
        query = vk.QueryPoolCreateInfo(queryType=vk.QUERY_TYPE_TIMESTAMP, queryCount=notes)
        clock = context.create(context.api.vkCreateQueryPool, query)
        self._clocks.add(clock)
        return self.record(stages, clock, notes)

    def _note_time(self, buffer: ctypes.c_void_p, clock: int, index: int) -> None:
        api = self._context.api
        api.vkCmdWriteTimestamp(buffer, vk.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, clock, index)

    def elapsed(self, start: Recording, end: Recording) -> list[float]:
        adapter = self._context.adapter
        if not adapter.timestamp_bits:
            raise Unsupported(f"{adapter.name} has no timestamps; time it with the host's clock")
        period, first = 1 << adapter.timestamp_bits, self._ticks(start)[0]  # The counter wraps.
        ticks = ((note - first + period // 2) % period - period // 2 for note in self._ticks(end))
        return [count * adapter.timestamp_nanoseconds / 1e6 for count in ticks]

    def _ticks(self, recording: Recording) -> list[int]:
        api, notes = self._context.api, recording.notes
        ticks = (ctypes.c_uint64 * notes)()
        flags = vk.QUERY_RESULT_64_BIT | vk.QUERY_RESULT_WAIT_BIT
        api.vkGetQueryPoolResults(
            self._context.device, recording.clock, 0, notes, 8 * notes, byref(ticks), 8, flags
        )
        return list(ticks)

    @contextmanager
    def _command_buffer(self, recording: Recording) -> Iterator[ctypes.c_void_p]:
        api = self._context.api
        if self._spare:
            buffer = self._spare.pop()
        else:
            buffer = ctypes.c_void_p()
            request = vk.CommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
            api.vkAllocateCommandBuffers(self._context.device, byref(request), byref(buffer))
        api.vkBeginCommandBuffer(buffer, byref(_REUSABLE))
        yield buffer
        api.vkEndCommandBuffer(buffer)
        recording.buffers.append(buffer)

    def release(self, recording: Recording) -> None:
        api = self._context.api
        self._spare += recording.buffers
        if upload := recording.upload:
            self._allocator.free(upload.source.allocation)
            self._allocator.free(upload.destination.allocation)
        if recording.clock:
            self._clocks.remove(recording.clock)
            api.vkDestroyQueryPool(self._context.device, recording.clock, None)

    def close(self) -> None:
        api, device = self._context.api, self._context.device
        api.vkDestroyCommandPool(device, self._pool, None)
        for clock in self._clocks:
            api.vkDestroyQueryPool(device, clock, None)
