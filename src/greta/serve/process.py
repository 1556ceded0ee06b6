"""The worker process: runs one engine, and serves its parent's messages."""

import gc
import os
import pickle
import signal
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from greta import telemetry
from greta.errors import DeviceLost, Error
from greta.forking import exit_at_once
from greta.llm import LLM
from greta.llm.engine import Engine, Job, Request, Update
from greta.llm.receipts import witness
from greta.llm.receipts.witness import Evidence
from greta.ops.elementwise import add
from greta.serve import fingerprint
from greta.serve.wire import Cancel, Ready, Report, Run, Spec, Status

_HEARTBEAT = 1.0  # seconds
_COMPILERS = 8  # threads that compile schemas, so that a large one delays no small one
# The most answers of one request that run with a grammar at once. A mask can take 0.2 s before it
# fails.
_CONSTRAINED = 4


class _Connection:
    """The pipes to the parent. This process's children do not inherit them."""

    def __init__(self, to_parent: int) -> None:
        self._out, self._in = os.fdopen(to_parent, "wb"), os.fdopen(os.dup(0), "rb")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)

    def recv(self) -> Any:
        return pickle.load(self._in)

    def send(self, message: object) -> None:
        self._out.write(pickle.dumps(message))
        self._out.flush()


def main(to_parent: int) -> NoReturn:
    """Serve until the parent hangs up. An error is the last message."""
    connection = _Connection(to_parent)
    with suppress(EOFError, ConnectionError):
        try:
            _Process(connection, connection.recv()).serve()
        except Error as error:
            connection.send(error)
            exit_at_once(1)
    exit_at_once(0)


class _Process:
    """The main thread runs steps and sends reports. One thread listens, and others compile
    schemas."""

    def __init__(self, connection: _Connection, spec: Spec) -> None:
        self._connection = connection
        self._requests: dict[int, Request | None] = {}  # None while its schema is compiled
        self._outbox: deque[tuple[int, Update, Evidence | None]] = deque()
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._helper = ThreadPoolExecutor(_COMPILERS)
        self._leaving = self._busy = False
        self._witnessed = spec.witnessed
        threading.Thread(target=self._listen, daemon=True).start()

        checkpoint, options = spec.open()
        contents = self._helper.submit(fingerprint.of_files, checkpoint)
        options.setdefault("split", spec.devices)
        llm = LLM(checkpoint, **options)
        self._devices, self._engine = llm._placement.all_devices, llm._engine
        self._engine.warm_up()
        self._engine.scheduler.waiting.most_constrained = _CONSTRAINED
        self._ones = [device.tensor([1.0]) for device in self._devices]
        self._probe()
        gc.freeze()  # A full collection would otherwise walk every graph in the middle of a step.

        signal.signal(signal.SIGTERM, self._leave_when_idle)
        connection.send(
            Ready(
                llm.device.name,
                llm._placement.layout,
                str(llm._placement),
                fingerprint.of_run(llm, contents.result(), options),
                llm.context,
                self._engine.scheduler.shapes.sequences,
                self._engine.cache.capacity.pages,
                llm._suggests_tuning(),
            )
        )

    def serve(self) -> None:
        engine = self._engine
        while self._requests or self._outbox or not self._leaving:
            try:
                if self._busy:  # as last reported, so the parent expects a long step
                    engine.step()
                elif self._wake.wait(_HEARTBEAT):
                    self._wake.clear()
                else:
                    self._probe()
            except Error:  # If a step raised it, that step's requests have been told.
                if not (self._busy and all(device.healthy for device in self._devices)):
                    raise
            finally:
                self._report()

    def _leave_when_idle(self, *_: object) -> None:
        """On SIGTERM, finish the running requests first: a service manager signals every process
        while the server is still draining."""
        self._leaving = True

    def _probe(self) -> None:
        """A device can be lost while idle, which shows only when it is given work."""
        for one in self._ones:
            if (found := add(one, one).numpy().item()) != 2:
                raise DeviceLost(f"{one.device.id} computes 1 + 1 as {found}; check the hardware")

    def _report(self) -> None:
        scheduler, self._busy = self._engine.scheduler, self._engine.busy
        updates = [self._outbox.popleft() for _ in range(len(self._outbox))]
        status = Status(
            self._busy,
            len(scheduler.running),
            len(scheduler.waiting) + len(scheduler.arrivals),
            scheduler.cache_manager.pages.count - scheduler.cache_manager.pages.idle,
            {name: n for name, n in telemetry.counters().items() if name.startswith("llm.")},
        )
        self._connection.send(Report(updates, status))

    def _listen(self) -> None:
        try:
            while True:
                match self._connection.recv():
                    case Run(jobs):
                        self._requests.update(dict.fromkeys(jobs))
                        if any(job.has_grammar for job in jobs.values()):
                            self._helper.submit(self._start, jobs)
                        else:
                            self._start(jobs)
                    case Cancel(keys):
                        self._cancel(keys)
        finally:
            exit_at_once(0)

    def _start(self, jobs: dict[int, Job]) -> None:
        jobs = {key: job for key, job in jobs.items() if key in self._requests}
        try:
            delivers = [partial(self._deliver, key) for key in jobs]
            make = witness.requests if self._witnessed else Engine.requests
            made = dict(zip(jobs, make(self._engine, [*jobs.values()], delivers), strict=True))
        except Exception as error:  # However a schema breaks the compiler, the job must fail.
            failure = error if isinstance(error, Error) else Error(f"cannot start: {error!r}")
            made = {}
            for key in jobs:
                self._deliver(key, Update(outcome=failure))
        with self._lock:
            wanted = {key: request for key, request in made.items() if key in self._requests}
            self._requests.update(wanted)
            self._engine.submit(wanted.values())
        self._wake.set()

    def _cancel(self, keys: list[int]) -> None:
        with self._lock:
            for key in keys:
                if request := self._requests.pop(key, None):
                    self._engine.cancel(request)

    def _deliver(self, key: int, update: Update, evidence: Evidence | None = None) -> None:
        self._outbox.append((key, update, evidence))
        if update.outcome:
            self._requests.pop(key, None)
