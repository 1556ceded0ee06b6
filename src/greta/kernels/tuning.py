"""Autotuned tiles: those that beat the defaults on this device. They are kept in the disk cache."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

from greta.compilers import cache as disk
from greta.drivers.protocol import DeviceInfo

Tile: TypeAlias = tuple[int, ...]  # a family's own named tuple
T = TypeVar("T", bound=Tile)


class Problem(NamedTuple):
    """The tuning key: matmuls with the same key use the same tile."""

    format: str
    phase: str
    rows: int  # rounded up to a power of two
    sides: int
    columns: int
    depth: int
    kernel: str = ""  # where a family has several for one product


class Search(NamedTuple):
    """A kernel family's search space for tuning."""

    variants: Callable[[DeviceInfo, Problem, Any], Sequence[Tile]]  # other than the default
    version: Callable[[], str]  # of compiler and kernels; a change voids the tuned tiles
    is_measured: Callable[[DeviceInfo], bool]  # whether the usual tiles were timed on that card


@dataclass
class Trial:
    """Tiles that override the stored ones during a search, and the tile that each matmul used."""

    forced: Mapping[Problem, Tile]
    taken: dict[Problem, Tile] = field(default_factory=dict)


_trial: ContextVar[Trial | None] = ContextVar("greta_trial", default=None)


def tile(search: Search, device: DeviceInfo, problem: Problem, usual: T) -> T:
    trial = _trial.get()
    found = (trial.forced if trial else _kept(_entry(search, device))).get(problem, usual)
    kind: Any = type(usual)
    chosen: T = kind(*found)
    if trial:
        trial.taken[problem] = chosen
    return chosen


@contextmanager
def trying(forced: Mapping[Problem, Tile]) -> Iterator[Trial]:
    trial = Trial(forced)
    token = _trial.set(trial)
    try:
        yield trial
    finally:
        _trial.reset(token)


def keep(search: Search, device: DeviceInfo, tiles: Mapping[Problem, Tile]) -> None:
    """Store tuned tiles. Graphs that are captured afterwards use them, in any process."""
    entry = _entry(search, device)
    _kept(entry).update(tiles)
    disk.write(entry, json.dumps(list(_kept(entry).items())).encode())


def should_suggest(search: Search | None, device: DeviceInfo) -> bool:
    """Whether to suggest tuning to the user. It returns True at most once for a card."""
    if not search or device.software or search.is_measured(device):
        return False
    told = disk.key("tuning suggested", device.backend, device.name)
    if disk.read(told) or _kept(_entry(search, device)):
        return False
    disk.write(told, b"yes")
    return disk.read(told) is not None  # Without a cache, no winner could be kept either.


@cache
def _entry(search: Search, device: DeviceInfo) -> str:
    facts = (device.name, device.target, str((device.sms, device.matrix_size)), search.version())
    return disk.key("tiles", *facts, *Problem._fields)


@cache
def _kept(entry: str) -> dict[Problem, Tile]:
    stored = json.loads(disk.read(entry) or b"[]")
    return {Problem(*problem): tuple(tile) for problem, tile in stored}
