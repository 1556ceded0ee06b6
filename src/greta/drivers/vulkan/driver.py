"""The Driver protocol on Vulkan.

A greta queue is a timeline semaphore. All share one compute queue, which cannot deadlock, as a
submission only ever waits on tickets that were submitted before it.
"""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_uint32, c_uint64
from dataclasses import replace
from functools import cache, partial

from greta.drivers.commands import Allocation, Command, Program, Relocatable, Stages
from greta.drivers.protocol import Binary, DeviceInfo, MemoryKind
from greta.drivers.vulkan import binding as vk
from greta.drivers.vulkan import heaps
from greta.drivers.vulkan.adapter import Adapter, heap_budgets
from greta.drivers.vulkan.buffers import Buffers
from greta.drivers.vulkan.context import Context
from greta.drivers.vulkan.pipelines import Pipelines
from greta.drivers.vulkan.recorder import Recorder, Recording
from greta.drivers.vulkan.structure import array
from greta.errors import DeviceLost

_ALLOCATION_OVERHEAD = 1 << 16  # kept under the limit, for alignment and the driver's rounding


class VulkanDriver:
    def __init__(self, adapter: Adapter) -> None:
        self._discrete = adapter.kind == "discrete"
        types = cache(
            partial(
                heaps.candidates, adapter.memory_types, adapter.heap_sizes, discrete=self._discrete
            )
        )
        self.info = DeviceInfo(
            backend="vulkan",
            name=adapter.name,
            target=adapter.target,
            memory_bytes=sum(adapter.heap_sizes[h] for h in {t.heap for t in types("device")}),
            max_allocation=(adapter.max_allocation - _ALLOCATION_OVERHEAD) & -_ALLOCATION_OVERHEAD,
            shares_host_memory=not self._discrete,
            threads=adapter.max_threads,
            software=adapter.kind == "software",
            subgroup_size=adapter.subgroup_size,
            matrix_size=adapter.matrix_size,
            byte_matrix_depth=adapter.byte_matrix_depth,
            subgroups=min(adapter.max_subgroups, adapter.max_threads // adapter.subgroup_size),
            integer_dots=adapter.integer_dots,
            shared_memory=adapter.shared_bytes,
            max_grid=adapter.max_groups,
        )
        self._context = context = Context(adapter)
        self._allocator = heaps.SubAllocator(
            Buffers(context), types, partial(heap_budgets, adapter), self.info.max_allocation
        )
        self._pipelines = Pipelines(context)
        self._recorder = Recorder(context, self._pipelines.layout, self._allocator)
        self._semaphores: set[int] = set()

    @property
    def lost(self) -> bool:
        return self._context.api.lost

    def free_bytes(self) -> int:
        return self._allocator.left("device")

    def allocate(self, size: int, kind: MemoryKind) -> Allocation:
        allocation = self._allocator.allocate(size, kind)
        if kind == "device" and self._discrete:
            return replace(allocation, host=None)  # Reading across the bus is slower than staging.
        return allocation

    def free(self, allocation: Allocation) -> None:
        self._allocator.free(allocation)

    def load(self, binary: Binary) -> Program:
        return Program(binary.name, self._pipelines.create(binary))

    def machine_code(self, program: Program) -> bytes:
        return bytes(program.handle.cache)

    def create_queue(self) -> int:
        api = self._context.api
        timeline = vk.SemaphoreTypeCreateInfo(semaphoreType=vk.SEMAPHORE_TYPE_TIMELINE)
        queue = self._context.create(api.vkCreateSemaphore, vk.SemaphoreCreateInfo(pNext=timeline))
        self._semaphores.add(queue)
        return queue

    def destroy_queue(self, queue: int) -> None:
        self._semaphores.remove(queue)
        self._context.api.vkDestroySemaphore(self._context.device, queue, None)

    def record(self, stages: Stages, reusable: bool = False) -> Recording:
        return self._recorder.record(stages)

    def record_clock(self, commands: Sequence[Command] = ()) -> Recording:
        return self._recorder.record_clock(commands)

    def elapsed(self, start: Recording, end: Recording) -> list[float]:
        return self._recorder.elapsed(start, end)

    def release(self, recording: Recording) -> None:
        self._recorder.release(recording)

    def submit(
        self, queue: int, recording: Recording, ticket: int, after: Sequence[tuple[int, int]]
    ) -> None:
        for buffer in recording.buffers:
            signals = int(buffer is recording.buffers[-1])
            tickets = vk.TimelineSemaphoreSubmitInfo(
                waitSemaphoreValueCount=len(after),
                pWaitSemaphoreValues=array(c_uint64, (reached for _, reached in after)),
                signalSemaphoreValueCount=signals,
                pSignalSemaphoreValues=c_uint64(ticket),
            )
            submission = vk.SubmitInfo(
                pNext=tickets,
                waitSemaphoreCount=len(after),
                pWaitSemaphores=array(c_uint64, (other for other, _ in after)),
                pWaitDstStageMask=array(
                    c_uint32, [vk.PIPELINE_STAGE_ALL_COMMANDS_BIT] * len(after)
                ),
                commandBufferCount=1,
                pCommandBuffers=buffer,
                signalSemaphoreCount=signals,
                pSignalSemaphores=c_uint64(queue),
            )
            self._context.api.vkQueueSubmit(self._context.queue, 1, byref(submission), 0)
            after = ()

    def prepare(self, commands: Relocatable) -> None:
        """A command buffer holds its addresses, so each submission needs a new one."""

    def completed(self, queue: int) -> int:
        ticket = ctypes.c_uint64()
        self._context.api.vkGetSemaphoreCounterValue(self._context.device, queue, byref(ticket))
        return ticket.value

    def wait(self, queue: int, ticket: int, seconds: float) -> bool:
        api = self._context.api
        until = vk.SemaphoreWaitInfo(
            semaphoreCount=1, pSemaphores=c_uint64(queue), pValues=c_uint64(ticket)
        )
        outcome: int = api.vkWaitSemaphores(self._context.device, byref(until), int(seconds * 1e9))
        return outcome == vk.SUCCESS

    def abandon(self) -> None:
        """Work that is queued on a GPU cannot be cancelled."""

    def close(self) -> None:
        api, device = self._context.api, self._context.device
        with suppress(DeviceLost):
            api.vkDeviceWaitIdle(device)
        for queue in list(self._semaphores):
            self.destroy_queue(queue)
        self._recorder.close()
        self._pipelines.close()
        self._allocator.close()
        api.vkDestroyDevice(device, None)
