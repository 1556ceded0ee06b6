"""The memory budget: the context length and KV cache size that fit beside the weights."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from greta.errors import OutOfMemory
from greta.hardware import cpu
from greta.intents.formats import Format
from greta.llm.config import Config
from greta.llm.layers.state import DECODE_ROWS, GRID, PAGE_SIZE, Capacity, State, pages_for
from greta.runtime import internal
from greta.runtime.device import Device

_SHARED_CONTEXT = 4096
_LEAST_CONTEXT = 256  # A default below this would be of no use.
_HOST_RESERVE = 2 << 30
_LEAST_SLOTS = 3  # one for a sequence, one to resume from, and one for its next snapshot
_DRAFT_SLOTS = 5  # Each draft needs one, for the state before it.
_TOKENS_A_SLOT = 512  # One recurrent slot is wanted for this many tokens of KV cache.


class Room(NamedTuple):
    free: int  # the bytes that could be had
    spare: int  # the part of `free` that default sizes may use
    shared: bool  # whether the memory is shared with the host
    max_allocation: int


def room(device: Device) -> Room:
    info = internal.info(device)
    device.empty_cache()
    with device._dispatcher.lock:
        free = device._dispatcher.driver.free_bytes()
    own = own_room(free, info.shares_host_memory, info.max_allocation)
    if own.shared and (host := host_room([device])):
        return own._replace(free=min(own.free, host.free), spare=min(own.spare, host.spare))
    return own


def own_room(free: int, shared: bool, max_allocation: int) -> Room:
    """A twentieth is kept for the driver, and for the gaps between allocations."""
    return Room(free, free - free // 20, shared, max_allocation)


def host_room(devices: Sequence[Device]) -> Room | None:
    """The host memory left for all devices that share it, or None if the system does not say."""
    known = [left for device in devices if (left := device._shared_bytes_left()) is not None]
    if not known:
        return None
    reserve = min(_HOST_RESERVE, cpu.usable_memory() // 4)  # A small machine reserves less.
    return Room(max(known), max(known) - reserve, True, 2**63)


@dataclass(frozen=True)
class Needs:
    """The memory that a model needs on one device, in bytes."""

    config: Config
    weights: int
    cache_format: Format
    prefill_chunk: int
    sequences: int
    layers: tuple[int, ...] | None = None  # the layers whose state is on the device, if not all
    stages: int = 1  # Each has activations of its own.
    drafts: bool = False  # whether to reserve recurrent slots for draft tokens

    @cached_property
    def _allocations(self) -> Counter[tuple[State, int]]:
        """Counts the cache's allocations, by their state and their bytes per page or slot."""
        layers = self.config.layers
        own = layers if self.layers is None else [layers[index] for index in self.layers]
        states = [block.state for layer in own for block in layer.blocks if block.state]
        return Counter((s, size) for s in states for size in s.unit_bytes(self.cache_format))

    def cache_bytes(self, capacity: Capacity) -> int:
        return sum(n * size * s.units(capacity) for (s, size), n in self._allocations.items())

    def largest_allocation(self, capacity: Capacity) -> int:
        return max((size * state.units(capacity) for state, size in self._allocations), default=0)

    def least(self, tokens: int) -> Capacity:
        """The smallest cache that holds one sequence of that length."""
        slots = _LEAST_SLOTS + _DRAFT_SLOTS * self.drafts
        return Capacity(pages_for(tokens), pages_for(min(tokens, self._windows(1))), slots)

    def ample(self, context: int, tokens: int) -> Capacity:
        """A full-sized cache of `tokens`. Sliding-window layers get fewer pages, since a long
        sequence keeps only its window; short sequences need as many there as in any layer."""
        windowed = max(self._windows(1), tokens - context + context // 4)
        slots = min(self.sequences + max(2, self.sequences // 2), tokens // _TOKENS_A_SLOT)
        return Capacity(
            pages_for(tokens),
            pages_for(min(tokens, windowed, self._windows(self.sequences))),
            max(slots, _LEAST_SLOTS) + _DRAFT_SLOTS * self.drafts,
        )

    def _windows(self, sequences: int) -> int:
        """Tokens to keep in sliding-window layers. Each sequence keeps its current window, and the
        one at its prompt's end, from which a chat's next turn resumes."""
        step = max(self.prefill_chunk, self.sequences, GRID)
        return step + sequences * 2 * (self.config.window + 2 * PAGE_SIZE)

    def total(self, context: int, capacity: Capacity | None = None) -> int:
        cache = self.cache_bytes(capacity or self.least(context))
        return self.weights + cache + self.stages * self.activation_bytes(context)

    def activation_bytes(self, context: int) -> int:
        """The float32 activations of a few steps' graphs, whose layers share theirs."""
        c = self.config
        row = 2 * max(sum(b.activations(c.hidden) for b in layer.blocks) for layer in c.layers)
        scratch = max(block.scratch(context) for _, block in c.sublayers())
        logits = c.vocabulary * max(self.sequences, DECODE_ROWS)
        return 2 * 4 * (row * min(context, self.prefill_chunk) + scratch + logits)

    def fits(self, context: int, capacity: Capacity, free: int, max_allocation: int) -> bool:
        allowed = self.largest_allocation(capacity) <= max_allocation
        return allowed and self.total(context, capacity) <= free

    def longest(self, free: int, max_allocation: int) -> int:
        """The longest context that fits: the model's maximum, or else a multiple of 64."""
        most = self.config.max_positions
        found = _last(most, lambda n: self.fits(n, self.least(n), free, max_allocation))
        return found if found == most else found & -64


def _last(most: int, holds: Callable[[int], bool]) -> int:
    """The highest number up to `most` for which `holds` is true, or 0."""
    return bisect_left(range(1, most + 1), True, key=lambda n: not holds(n))


def fit(
    needs: Needs,
    room: Room,
    context: int | None,
    what: str,
    smaller: dict[str, int],
    splits: Callable[[], list[str]] = list,
) -> int:
    """Choose or check the context length, or raise OutOfMemory. For the error's advice, `smaller`
    has the weights' bytes for each `quantize`, and `splits` returns the flags of other placements
    that fit."""
    c = needs.config
    most = needs.longest(room.free, room.max_allocation)
    if context is None:
        caps = [c.usual_context, room.shared and needs.layers != () and _SHARED_CONTEXT]
        wanted = min([c.max_positions, *filter(None, caps)])
        context = min(wanted, needs.longest(room.spare, room.max_allocation))
        if context < min(wanted, _LEAST_CONTEXT):
            raise _refusal(needs, room, min(wanted, _LEAST_CONTEXT), most, what, smaller, splits())
    elif not needs.fits(context, needs.least(context), room.free, room.max_allocation):
        raise _refusal(needs, room, context, most, what, smaller, splits())
    return context


def capacity(needs: Needs, room: Room, context: int, tokens: int) -> Capacity:
    """The largest cache that fits, between one context and an ample cache of `tokens`."""
    tokens = max(context, min(tokens, context * needs.sequences))
    least, ample = needs.least(context), needs.ample(context, tokens)

    def between(step: int) -> Capacity:
        pairs = zip(least, ample, strict=True)
        return Capacity(*(low + (high - low) * step // ample.pages for low, high in pairs))

    limits = room.spare, room.max_allocation
    return between(_last(ample.pages, lambda step: needs.fits(context, between(step), *limits)))


def _refusal(
    needs: Needs,
    room: Room,
    context: int,
    most: int,
    what: str,
    smaller: dict[str, int],
    splits: list[str],
) -> OutOfMemory:
    needed = needs.total(context)
    found = f"{room.free:,} are free"
    if needs.largest_allocation(needs.least(context)) > room.max_allocation:
        found += f", and the driver limits a layer's keys to {room.max_allocation:,}"
    elif needed <= room.free:
        found += f", of which {room.free - max(room.spare, 0):,} are left to others by default"
    for_weights = room.spare - (needed - needs.weights)
    cures = [f"--context {most} or less"] if most else []
    cures += [f"--quantize {name}" for name, size in smaller.items() if size <= for_weights]
    if not cures and for_weights > 0:
        cures = [f"a model or quantisation with up to {for_weights:,} bytes of weights"]
    cures += splits
    return OutOfMemory(
        f"{what} needs {needed:,} bytes ({needs.weights:,} of weights, and the rest for a context "
        f"of {context:,} tokens), but {found}; "
        + (f"{', or '.join(cures)} would fit" if cures else "free some, or use another device")
    )
