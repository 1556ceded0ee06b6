"""A model on its devices, in a process that is started again when it dies."""

import os
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from datetime import date
from queue import SimpleQueue
from typing import Literal, TypeAlias

from greta import telemetry
from greta.errors import Closed, Error
from greta.hardware import selection, system
from greta.llm.checkpoints import Checkpoint
from greta.llm.client import Client
from greta.llm.engine import Job, Update
from greta.llm.engine.job import follow
from greta.llm.prompter import Prompter
from greta.llm.receipts.recorder import Recorder
from greta.llm.receipts.witness import Evidence
from greta.serve import fingerprint
from greta.serve.link import Link, WorkerLost
from greta.serve.wire import Ready, Spec, Status

State: TypeAlias = Literal["starting", "ready", "stalled", "down", "closed"]

_LONGEST_PAUSE = 30.0  # seconds between two starts


class Worker(Client):
    """Given by `WorkerPool.checkout`. It has `greta.LLM`'s generating methods, and its bits.

    Callers share it, and their requests share its batches, so there is nothing to hand back.
    It may stand in a `with`, which changes nothing.
    """

    def __init__(
        self,
        spec: Spec,
        checkpoint: Checkpoint,
        environment: Mapping[str, str],
        recorder: Recorder | None,
    ) -> None:
        self.device = spec.device
        self.restarts = 0
        self.error: Error | None = None  # why its last process ended
        self._spec = spec._replace(witnessed=recorder is not None)
        self._checkpoint, self._environment, self._recorder = checkpoint, environment, recorder
        self._cores = _cores_for(spec)
        self._link: Link | None = None
        self._ready: Ready | None = None
        self._state: State = "starting"
        self._changed = threading.Condition()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    @property
    def state(self) -> State:
        """A worker is "down" once a start has failed, and "stalled" if it has fallen silent."""
        link = self._link
        return "stalled" if self._state == "ready" and link and link.stalled else self._state

    @property
    def load(self) -> int:
        """How many sequences it is running, or has queued."""
        return self._link.load if self._link else 0

    @property
    def pid(self) -> int | None:
        return self._link.process.pid if self._link else None

    @property
    def fingerprint(self) -> str:
        """Workers with equal fingerprints give equal bits."""
        return self._fingerprint(date.today())

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"Worker({self._checkpoint.name} on {self.device}, {self.state})"

    @property
    def _facts(self) -> Ready:
        assert self._ready
        return self._ready

    @property
    def _status(self) -> Status:
        return self._link.status if self._link else Status()

    def _fingerprint(self, today: date | None) -> str:
        """`today` is None for a request that names its own date."""
        tokenizer = self._checkpoint.tokenizer
        dated = today and tokenizer and tokenizer.tells_the_date
        return fingerprint.on_day(self._facts.fingerprint, today if dated else None)

    def _wait(self) -> None:
        """Wait for any start in progress. Raises if the worker is down or closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._state != "starting")
            if self._state == "closed":
                raise Closed(f"the worker on {self.device} was used after its pool was closed")
            if self._state == "down":
                assert self.error
                raise self.error

    def _submit(
        self, jobs: Sequence[Job], sink: Callable[[int, Update], object]
    ) -> Callable[[], None]:
        """`sink` is called on another thread. Returns a function that cancels the jobs."""
        with self._changed:
            link, state = self._link, self._state
        if link is None or state != "ready":
            raise WorkerLost(f"the worker on {self.device} is {state}; try again")
        transcripts = self._recorder.begin(jobs) if self._recorder else []

        def take(index: int, update: Update, evidence: Evidence | None) -> None:
            if transcripts:  # Record first, so that the receipt has all that a caller has seen.
                transcripts[index].add(update, evidence or Evidence())
            sink(index, update)

        withdraw = link.submit(jobs, take)

        def cancel() -> None:
            withdraw()
            for transcript in transcripts:
                transcript.end()

        return cancel

    def _run(self, jobs: Sequence[Job]) -> Generator[tuple[int, Update], None, None]:
        inbox: SimpleQueue[tuple[int, Update]] = SimpleQueue()
        self._wait()
        cancel = self._submit(jobs, lambda index, update: inbox.put((index, update)))
        try:
            yield from follow(len(jobs), inbox.get)
        finally:
            cancel()

    def _close(self) -> None:
        with self._changed:
            self._move("closed")
            if self._link:
                self._link.process.kill()
        self._supervisor.join()

    def _move(self, state: State) -> None:
        with self._changed:
            if self._state != "closed":
                self._state = state
            self._changed.notify_all()

    def _supervise(self) -> None:
        pause = 0.0
        while True:
            began = time.monotonic()
            self._live()
            if self._ready is None:  # If the first start fails, the caller gets the error instead.
                return
            if time.monotonic() - began > 2 * _LONGEST_PAUSE and self._state == "starting":
                pause = 0.0
            with self._changed:
                if self._changed.wait_for(lambda: self._state == "closed", pause):
                    return
            pause = min(_LONGEST_PAUSE, max(0.5, 2 * pause))
            self.restarts += 1

    def _live(self) -> None:
        link = None
        try:
            with self._changed:
                if self._state == "closed":
                    return
                link = self._link = Link(self._spec, self._cores, self._environment)
            self._adopt(link.handshake())
            link.relay()
        except Exception as cause:  # If this thread died, callers would wait for ever.
            self.error = cause if isinstance(cause, Error) else WorkerLost(repr(cause))
        served = self._state == "ready"
        self._move("starting" if served else "down")
        closed = self._state == "closed"
        if link:
            link.end(
                Closed("the pool was closed")
                if closed
                else WorkerLost(f"{self.error}; it is being restarted, so try again")
            )
        self._link = None
        if self._ready and not closed:
            telemetry.emit("serve.worker_lost", device=self.device, reason=str(self.error))

    def _adopt(self, ready: Ready) -> None:
        if self._recorder:
            self._recorder.admit(ready.context, ready.layout, ready.fingerprint)
        c = self._checkpoint
        self._prompter = Prompter(c.name, ready.context, c.config, c.tokenizer, c.sampling)
        # A restarted process must accept the same prompts, and give the same bits.
        settled = {"context": ready.context, **ready.layout.options()}
        self._spec = self._spec._replace(options={**self._spec.options, **settled})
        self._ready, self.error = ready, None
        self._move("ready")
        telemetry.emit("serve.worker_ready", device=self.device, pid=self.pid)


def _cores_for(spec: Spec) -> set[int]:
    """The cores near any of the worker's devices. Empty means all, as when it also uses the CPU."""
    devices = filter(None, [*spec.devices, spec.options.get("experts_device")])
    near = list(map(_cores_near, devices))
    return set().union(*near) if all(near) else set()


def _cores_near(device: str) -> set[int]:
    """The cores of the device's NUMA node that this process may use. Empty if unknown."""
    node = selection.numa_node(device)
    if node is None or not hasattr(os, "sched_getaffinity"):
        return set()
    cores: set[int] = set()
    for span in system.read(f"/sys/devices/system/node/node{node}/cpulist").strip().split(","):
        first, _, last = span.partition("-")
        if first:
            cores.update(range(int(first), int(last or first) + 1))
    return cores & os.sched_getaffinity(0)
