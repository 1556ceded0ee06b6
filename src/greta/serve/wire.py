"""The messages between a worker process and its parent, as pickles over a pair of pipes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from greta.diagnostics.random_model import is_random, random_checkpoint
from greta.llm.checkpoints import Checkpoint, open_checkpoint
from greta.llm.engine import Job, Update
from greta.llm.placement import Layout
from greta.llm.receipts.witness import Evidence

JOIN = "+"  # stands between the devices of one replica, as in "rocm:0+rocm:1"


class Spec(NamedTuple):
    """The parent's first message: what to load. `options` are those of `greta.LLM`."""

    model: str
    device: str  # or several, joined
    options: Mapping[str, Any]
    witnessed: bool = False  # whether updates carry evidence for the parent's receipt

    @property
    def devices(self) -> list[str]:
        return self.device.split(JOIN)

    def open(self) -> tuple[Checkpoint, dict[str, Any]]:
        """The model's files, and the options that are left to apply."""
        options = dict(self.options)
        revision = options.pop("revision", None)
        if is_random(self.model):
            return random_checkpoint(self.model, options.pop("quantize", None)), options
        return open_checkpoint(self.model, revision), options


class Run(NamedTuple):
    jobs: dict[int, Job]  # by key


class Cancel(NamedTuple):
    keys: list[int]


class Ready(NamedTuple):
    """The worker's first message, unless that is an error."""

    device_name: str  # of the first device
    layout: Layout
    description: str  # of the devices, for people
    fingerprint: str
    context: int
    max_batch: int
    pages: int
    suggests_tuning: bool


class Status(NamedTuple):
    busy: bool = False
    running: int = 0
    waiting: int = 0
    pages_used: int = 0
    counters: Mapping[str, int] = {}


class Report(NamedTuple):
    """Sent after each step, and every second while the worker is idle."""

    updates: list[tuple[int, Update, Evidence | None]]  # by key
    status: Status
