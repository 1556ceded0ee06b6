"""Divides a model's layers among devices, and checks that each device's share fits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from greta import hardware
from greta.errors import Error, InvalidArgument, OutOfMemory
from greta.hardware import selection
from greta.llm import budget
from greta.llm.budget import Needs, Room
from greta.llm.config import Config
from greta.llm.layers.state import Capacity
from greta.llm.parameters import Footprint, Parameters
from greta.llm.placement import Layout, Placement, ranges
from greta.ops.weight import packed_nbytes
from greta.runtime import internal
from greta.runtime.device import Device
from greta.runtime.device import device as open_device

# Unless a context is asked for, a fast device is filled until it has room for this many tokens.
_RESERVED_CONTEXT = 4096

# The bytes of a draft model on the last stage's device. The flag says whether that device also has
# the first stage, and so the embeddings.
Beside: TypeAlias = Callable[[Device, bool], int]


class Fit(NamedTuple):
    placement: Placement  # with its layers, and without the devices that got none
    context: int
    capacity: Capacity


@dataclass(frozen=True, eq=False)
class _Site:
    """A device's memory."""

    id: str
    device: Device  # the device, or if that is not open, one that packs weights as it does
    room: Room

    @property
    def slowness(self) -> int:
        """A discrete GPU comes first, then an integrated one, the CPU, and a software driver."""
        info = internal.info(self.device)
        return 3 if info.software else 2 if info.backend == "cpu" else int(info.shares_host_memory)


class _Stage(NamedTuple):
    site: _Site
    layers: range


class Partitioner:
    """Partitions one model. `needs` covers the whole model, without its weights."""

    def __init__(
        self,
        name: str,
        parameters: Parameters,
        needs: Needs,
        quantize: str | None,
        alternatives: Sequence[str],
        context: int | None,
        cache_tokens: int | None,
    ) -> None:
        """`alternatives` are the values of `quantize` that a refusal may suggest."""
        self._name, self._parameters, self._needs = name, parameters, needs
        self._quantize, self._alternatives = quantize, alternatives
        self._context, self._cache_tokens = context, cache_tokens
        self._config, self._packed_nbytes = needs.config, cache(packed_nbytes)
        self._beside: Beside | None = None

    def fit(self, wanted: Placement, usual_cache_tokens: int, beside: Beside | None = None) -> Fit:
        """With `beside`, also leave room for speculation: the draft model's bytes, and slots."""
        self._beside, self._needs = beside, replace(self._needs, drafts=beside is not None)
        self._check(wanted)
        sites = {device: _site(device) for device in wanted.all_devices}
        members, experts = [sites[d] for d in wanted.devices], sites.get(wanted.experts)  # type: ignore[arg-type]
        stages = _stages(members, wanted.layers or self._divide(members, experts))

        def other_splits() -> list[str]:
            return self._other_splits(members, experts)

        claims = list(self._claims(stages, experts))
        context = min(
            budget.fit(needs, room, self._context, what, smaller, other_splits)
            for needs, room, what, smaller in claims
        )
        if tokens := self._cache_tokens:
            capacity = self._needs.ample(min(context, tokens), tokens)
            if beside and any(n.total(context, capacity) > room.free for n, room, *_ in claims):
                raise OutOfMemory(f"a cache of {tokens:,} tokens leaves no room for drafts")
        else:
            each = (budget.capacity(*claim[:2], context, usual_cache_tokens) for claim in claims)
            capacity = Capacity(*map(min, zip(*each, strict=True)))
        devices, counts = zip(*((site.device, len(own)) for site, own in stages), strict=True)
        return Fit(Placement(devices, counts, wanted.experts), context, capacity)

    def _check(self, wanted: Placement) -> None:
        total, cuts = len(self._config.layers), _cuts(self._config)
        if wanted.experts and not self._parameters.has_experts:
            raise InvalidArgument(f"{self._name} has no experts; leave out experts_device")
        if wanted.layers and sum(wanted.layers) != total:
            raise InvalidArgument(
                f"layers add up to {sum(wanted.layers)}, but {self._name} has {total}"
            )
        for cut in accumulate(wanted.layers or ()):
            if cut not in cuts:
                below = max(each for each in cuts if each < cut)
                above = min(each for each in cuts if each > cut)
                raise InvalidArgument(
                    f"layers cut {self._name} before layer {cut}, but its layers {below} to "
                    f"{above - 1} share their keys and values; keep those on one device"
                )

    def _divide(self, sites: Sequence[_Site], experts: _Site | None) -> list[int]:
        """The best counts, by dynamic programming over the cuts.

        In order of priority: no device overflows, slow devices get as few layers as possible, and
        equally fast devices are filled in proportion to their free memory.
        """
        total, cuts, needs = len(self._config.layers), _cuts(self._config), self._needs
        if len(sites) == 1:
            return [total]
        context = self._context or min(self._config.max_positions, _RESERVED_CONTEXT)
        tokens = self._cache_tokens
        capacity = needs.ample(min(context, tokens), tokens) if tokens else needs.least(context)
        states = [replace(needs, layers=(i,)).cache_bytes(capacity) for i in range(total)]
        activations = needs.activation_bytes(context)

        best: dict[int, tuple[tuple[float, ...], list[int]]] = {0: ((0, 0, 0), [])}  # by cut
        for site in sites:
            own = (self._layer_bytes(site, i, experts, self._quantize) for i in range(total))
            ends = [0, *accumulate(map(sum, zip(own, states, strict=True)))]
            spare = site.room.spare
            if site is experts:
                spare -= self._experts_bytes(site, self._quantize)
            spare = spare // sites.count(site) - activations
            outer_bytes = cache(partial(self._outer_bytes, site, quantize=self._quantize))
            # In reverse, so that earlier cuts do not include this site yet.
            for stop in reversed(cuts):
                options = [(best[stop][0], [*best[stop][1], 0])] if stop in best else []
                for start in (cut for cut in cuts if cut < stop and cut in best):
                    room = spare - outer_bytes(not start, stop == total)
                    size, (before, counts) = ends[stop] - ends[start], best[start]
                    overflow, slow = max(0, size - room), site.slowness * (stop - start)
                    cost = overflow**2, slow, size**2 / max(room, 1)
                    summed = tuple(a + b for a, b in zip(before, cost, strict=True))
                    options.append((summed, [*counts, stop - start]))
                best[stop] = min(options, key=lambda option: option[0])
        return best[total][1]

    def _claims(
        self, stages: Sequence[_Stage], experts: _Site | None
    ) -> Iterator[tuple[Needs, Room, str, dict[str, int]]]:
        """The needs and room of each device, and of the host's memory if several share it."""
        sites = list(dict.fromkeys(filter(None, (*(stage.site for stage in stages), experts))))
        groups = [([site], site.room) for site in sites]
        shared = [site for site in sites if site.room.shared]
        if len(shared) > 1 and (room := budget.host_room([site.device for site in shared])):
            groups.append((shared, room))
        for group, room in groups:
            own = [stage for stage in stages if stage.site in group]
            sizes = {
                quantize: sum(self._weights(site, stages, experts, quantize) for site in group)
                for quantize in (self._quantize, *self._alternatives)
            }
            needs = replace(
                self._needs,
                weights=sizes.pop(self._quantize),
                layers=tuple(layer for stage in own for layer in stage.layers),
                stages=max(1, len(own)),
            )
            what = f"{self._name} on {' and '.join(site.id for site in group)}"
            what = f"the share of {what}" if len(group) < len(sites) else what
            yield needs, room, what, {name: size for name, size in sizes.items() if name}

    def _weights(
        self, site: _Site, stages: Sequence[_Stage], experts: _Site | None, quantize: str | None
    ) -> int:
        layers = (layer for stage in stages if stage.site is site for layer in stage.layers)
        size = sum(self._layer_bytes(site, layer, experts, quantize) for layer in layers)
        size += self._outer_bytes(site, site is stages[0].site, site is stages[-1].site, quantize)
        return size + (self._experts_bytes(site, quantize) if site is experts else 0)

    def _layer_bytes(
        self, site: _Site, layer: int, experts: _Site | None, quantize: str | None
    ) -> int:
        own, routed = self._parameters.layer_footprints[layer]
        return self._bytes(site, own if experts else own + routed, quantize)

    def _experts_bytes(self, site: _Site, quantize: str | None) -> int:
        footprints = self._parameters.layer_footprints
        return sum(self._bytes(site, routed, quantize) for _, routed in footprints)

    def _outer_bytes(self, site: _Site, first: bool, last: bool, quantize: str | None) -> int:
        own = self._bytes(site, self._parameters.outer_footprint(first, last), quantize)
        return own + (self._beside(site.device, first) if last and self._beside else 0)

    def _bytes(self, site: _Site, footprint: Footprint, quantize: str | None) -> int:
        return sum(
            count * self._packed_nbytes(site.device, part.format_with(quantize), part.shape)
            for part, count in footprint.items()
        )

    def _other_splits(self, members: list[_Site], experts: _Site | None) -> list[str]:
        """The CLI flags of the first alternative placement that fits, using ever more of the
        CPU."""
        gpus = members + _siblings(members)
        candidates = [(members, experts), (gpus, experts)]
        if any(site.device.kind != "cpu" for site in members):
            known = (site for site in (*members, experts) if site and site.device.kind == "cpu")
            host = next(known, None) or _site(open_device("cpu"))
            if self._parameters.has_experts:
                candidates += [(members, host), (gpus, host)]
            candidates.append((gpus if host in gpus else [*gpus, host], experts))
        for sites, routed in candidates:
            stages = _stages(sites, self._divide(sites, routed))
            with suppress(OutOfMemory):
                for needs, room, what, _ in self._claims(stages, routed):
                    budget.fit(needs, room, self._context, what, {})
                ids, counts = zip(*((site.id, len(own)) for site, own in stages), strict=True)
                flags = Layout(ids, counts, routed.id if routed else None).flags()
                moved = len(ids) == 1 and ids != tuple(site.id for site in members)
                return [f"--device {ids[0]} {flags}".strip() if moved else flags]
        return []


def _site(device: Device) -> _Site:
    return _Site(device.id, device, budget.room(device))


def _siblings(members: Sequence[_Site]) -> list[_Site]:
    """The other GPUs of the first one's back end, as detection sees them. None is opened."""
    first, taken = members[0], {site.id for site in members}
    try:
        ids = [id for id in selection.expand(f"{first.device.kind}:all") if id not in taken]
    except Error:
        return []
    sites = []
    for gpu in map(hardware.detect().find, ids) if ids else ():
        if gpu and gpu.id and not gpu.memory_shared:
            free = (gpu.memory_total_mb if gpu.memory_free_mb is None else gpu.memory_free_mb) or 0
            room = budget.own_room(free << 20, False, first.room.max_allocation)
            sites.append(_Site(gpu.id, first.device, room))
    return sites


def _stages(sites: Sequence[_Site], counts: Sequence[int]) -> list[_Stage]:
    return [_Stage(site, own) for site, own in zip(sites, ranges(counts), strict=True) if own]


def _cuts(config: Config) -> list[int]:
    """The layer indices at which a stage may end. Layers that share a KV cache stay together."""
    inside = {
        cut
        for index, layer in enumerate(config.layers)
        for block in layer.blocks
        if block.kv_source is not None
        for cut in range(block.kv_source + 1, index + 1)
    }
    return [cut for cut in range(len(config.layers) + 1) if cut not in inside]
