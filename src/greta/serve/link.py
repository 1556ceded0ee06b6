"""The parent's end of one worker process, from its start to its death."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeAlias

from greta import host
from greta.errors import Error
from greta.llm.engine import Job, Update
from greta.llm.receipts.witness import Evidence
from greta.serve.wire import Cancel, Ready, Report, Run, Spec, Status

# Called with a job's index, its update and, if a receipt is recorded, the update's evidence.
Sink: TypeAlias = Callable[[int, Update, Evidence | None], object]

# multiprocessing's spawn is avoided, as it would run the caller's script again. Standard output is
# redirected to standard error, so that a library's prints cannot corrupt the messages.
_START = (
    "import os, sys; sys.path[:] = sys.argv[1:]; to_parent = os.dup(1); os.dup2(2, 1); "
    "from greta.serve.process import main; main(to_parent)"
)
# Seconds of silence until a worker counts as stalled (idle, or in a step), and until it is killed.
_IDLE_PATIENCE, _STEP_PATIENCE, _HUNG = 5, 120, 600


class WorkerLost(Error):
    """A worker's process ended, or none is ready. The request can be sent again."""


class Link:
    """The connection to one worker process. One thread calls `handshake`, `relay` and `end`, in
    that order. Any thread may submit."""

    def __init__(self, spec: Spec, cores: Collection[int], environment: Mapping[str, str]) -> None:
        try:
            command = [sys.executable, "-c", _START, *map(str, sys.path)]
            self.process = host.start_helper(command, {**os.environ, **environment})
        except OSError as error:
            raise WorkerLost(f"cannot start a worker for {spec.device}: {error}") from None
        assert self.process.stdin
        assert self.process.stdout
        self._to_worker, self._from_worker = self.process.stdin, self.process.stdout
        if cores:  # Pin it now, before it starts threads or first touches its memory (NUMA).
            with suppress(OSError):
                os.sched_setaffinity(self.process.pid, cores)

        self.status = Status()
        self._device = spec.device
        self._heard = time.monotonic()
        self._serving = self._hung = False
        self._keys = itertools.count()
        self._sinks: dict[int, Callable[[Update, Evidence | None], object]] = {}
        self._lock = threading.Lock()
        self._failure: Error | None = None
        # A worker that has stopped reading must not block whoever submits.
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._outbox.put(pickle.dumps(spec))
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        self._ended = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def load(self) -> int:
        return len(self._sinks)

    @property
    def stalled(self) -> bool:
        patience = _STEP_PATIENCE if self.status.busy else _IDLE_PATIENCE
        return time.monotonic() - self._heard > patience

    def submit(self, jobs: Sequence[Job], sink: Sink) -> Callable[[], None]:
        """Returns a function that cancels what is left of the jobs."""
        keyed = {next(self._keys): job for job in jobs}
        message = pickle.dumps(Run(keyed))
        with self._lock:
            if self._failure:
                raise WorkerLost(str(self._failure))
            self._sinks.update({key: partial(sink, index) for index, key in enumerate(keyed)})
        self._outbox.put(message)
        return partial(self._cancel, list(keyed))

    def handshake(self) -> Ready:
        ready = self._receive()
        assert isinstance(ready, Ready)
        self._serving = True
        return ready

    def relay(self) -> None:
        """Hand out updates. Raises once the process has ended."""
        while True:
            report = self._receive()
            assert isinstance(report, Report)
            self.status = report.status
            for key, update, evidence in report.updates:
                if sink := self._sinks.pop(key, None) if update.outcome else self._sinks.get(key):
                    sink(update, evidence)

    def end(self, failure: Error) -> None:
        with self._lock:
            self._failure, sinks, self._sinks = failure, self._sinks, {}
        self.status = Status()
        for sink in list(sinks.values()):
            sink(Update(outcome=failure), None)
        self.process.kill()
        self.process.wait()
        self._ended.set()
        self._outbox.put(None)
        self._writer.join()
        for pipe in (self._to_worker, self._from_worker):
            with suppress(OSError):
                pipe.close()

    def _receive(self) -> object:
        try:
            message = pickle.load(self._from_worker)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise WorkerLost(f"the worker on {self._device} {self._fate()}") from None
        if isinstance(message, Error):
            raise message
        self._heard = time.monotonic()
        return message

    def _fate(self) -> str:
        if self._hung:
            return f"hung for {_HUNG} seconds"
        try:
            status = self.process.wait(1)
        except subprocess.TimeoutExpired:  # A GPU driver can delay a process's exit.
            return "ended"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"ended with status {status}"

    def _cancel(self, keys: list[int]) -> None:
        """It takes no lock, so a finaliser may call it."""
        if unfinished := [key for key in keys if self._sinks.pop(key, None)]:
            self._outbox.put(pickle.dumps(Cancel(unfinished)))

    def _write(self) -> None:
        with suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._to_worker.write(message)
                self._to_worker.flush()

    def _watch(self) -> None:
        while not self._ended.wait(min(_HUNG / 4, 10)):
            if self._serving and time.monotonic() - self._heard > _HUNG:
                self._hung = True
                self.process.kill()
