"""Worker processes, started as jobs arrive and ended when they have been idle for a while."""

import json
import os
import pickle
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from greta import forking, host, telemetry
from greta.compilers.triton.job import Job
from greta.errors import CompileError

Finish: TypeAlias = Callable[[bytes | CompileError], None]

_IDLE_SECONDS = 10
_MOST_WORKERS = 16  # Each takes about 300 MB.
# Workers use the parent's sys.path, so that modules in the current folder cannot shadow it.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from greta.compilers.triton.worker import main; main()"
)


class _Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        paths = json.dumps([*map(os.path.abspath, sys.path)])
        self._process = host.start_helper(
            [sys.executable, "-I", "-c", _BOOT, paths], stderr=self._log
        )

    def compile(self, job: Job) -> bytes:
        process = self._process
        assert process.stdin and process.stdout  # noqa: PT018
        self._log.seek(0)
        self._log.truncate()
        try:
            pickle.dump(job, process.stdin)
            process.stdin.flush()
            answer: bytes | str = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            answer = f"the compiler ended with status {process.wait()}"
        if isinstance(answer, bytes):
            return answer
        self._log.seek(0)
        raise CompileError(f"{answer}\n{self._log.read(2000).decode(errors='replace')}".strip())

    def close(self) -> None:
        with suppress(OSError):
            self._process.communicate()
        self._log.close()


class _Pool:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Job, Finish]] = deque()
        self._threads = self._done = self._total = 0

    def submit(self, job: Job, finish: Finish) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        with self._changed:
            self._waiting.append((job, finish))
            self._total += 1
            if self._threads < min(self._total - self._done, cores, _MOST_WORKERS):
                self._threads += 1
                threading.Thread(target=self._serve, name="greta-triton", daemon=True).start()
            self._changed.notify()
            self._report()

    def _serve(self) -> None:
        worker = None
        while next_job := self._take():
            job, finish = next_job
            outcome: bytes | CompileError
            try:
                worker = worker or _Worker()
                with telemetry.timer("kernel.compiled", kernel=job.function):
                    outcome = worker.compile(job)
            except Exception as error:  # Any failure must reach the caller, who is waiting.
                outcome = CompileError(
                    f"{job.function} did not compile for {job.architecture}: {error}"
                )
                if worker:
                    worker.close()
                worker = None
            with self._changed:
                self._done += 1
                self._report()
            finish(outcome)
        if worker:
            worker.close()

    def _take(self) -> tuple[Job, Finish] | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                return self._waiting.popleft()
            self._threads -= 1
            return None

    def _report(self) -> None:
        telemetry.emit("kernel.compiling", done=self._done, total=self._total)
        if self._done == self._total:
            self._done = self._total = 0


_pool = _Pool()
forking.in_child(_pool.__init__)  # type: ignore[misc]  # A child has none of our threads.


def submit(job: Job, finish: Finish) -> None:
    """`finish` is called on another thread, with a cache entry or with the error."""
    _pool.submit(job, finish)
