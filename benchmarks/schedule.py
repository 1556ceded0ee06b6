"""Running trials: many processes prepare at once, and then one run is timed at a time."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

from benchmarks.ops import Op
from benchmarks.sides import base
from benchmarks.sides.bandwidth import Bandwidth
from benchmarks.sides.base import Setup, Team
from benchmarks.sides.embedding import Embedders
from benchmarks.sides.greta_model import GretaModel
from benchmarks.sides.llama_cpp import LlamaCpp
from benchmarks.sides.single_ops import SingleOps
from benchmarks.sides.torch_model import TorchModel
from benchmarks.sides.vllm import Vllm
from benchmarks.works import Embed, Trial, Work
from greta.kernels.triton import tables

# Forking spares each worker the import of PyTorch. So the parent must never initialise a GPU.
FORK = multiprocessing.get_context("fork")

# The order in which teams are timed. Those that hold loaded models go first and exit, which frees
# memory for the peers that load theirs later.
_TURNS = GretaModel, Vllm, Bandwidth, SingleOps, Embedders, TorchModel, LlamaCpp
_WAITING_SHARE = 0.7  # of device memory for waiting jobs; the rest is for checks and peers' models
_EXIT_SECONDS = 10  # that a killed process may take to give its memory back


class Outcome(NamedTuple):
    trial: Trial
    seconds: list[float]
    error: str | None = None
    versions: dict[str, str] | None = None


class Job(NamedTuple):
    team: type[Team]
    trials: list[Trial]

    @property
    def works(self) -> set[Work]:
        return {trial.work for trial in self.trials}

    @property
    def name(self) -> str:
        (side, work), more = self.trials[0], len(self.trials) - 1
        return f"{side}: {type(work).__name__} {work.name}" + f" and {more} more" * (more > 0)


@contextmanager
def steady_clocks(setup: Setup) -> Iterator[None]:
    """Hold a CUDA context during a Vulkan run, so that all sides get the same clocks.

    NVIDIA's driver lowers its clocks under a light Vulkan load, unless some process has a CUDA
    context. greta's sides have one anyway for their reference checks.
    """
    if setup.kind != "vulkan":
        yield
        return
    with ProcessPoolExecutor(1, FORK) as process:
        process.submit(_open_cuda).result()
        yield


def _open_cuda() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def waves(
    trials: Iterable[Trial], setup: Setup, memory_bytes: int, processes: int
) -> list[list[Job]]:
    """Group the trials into jobs (one process each), and the jobs into waves that prepare together.

    A wave must fit in device memory. Where sides alternate, its jobs also have work in common.
    """
    grouped = defaultdict(list)
    for trial in dict.fromkeys(trials):
        grouped[_assignment(trial)].append(trial)
    jobs = [Job(team, members) for (team, _), members in grouped.items()]
    packed: list[list[Job]] = []
    # vLLM is the slowest to start, so its engines go first and share as few waves as they can.
    for job in sorted(jobs, key=lambda job: job.team is not Vllm):
        for wave in packed:
            held = sum(member.team.memory(member.trials) for member in (*wave, job))
            rivals = any(member.works & job.works for member in wave)
            fits = len(wave) < processes and held <= _WAITING_SHARE * memory_bytes
            if fits and (rivals or not setup.alternates):
                wave.append(job)
                break
        else:
            packed.append([job])
    return [sorted(wave, key=lambda job: _TURNS.index(job.team)) for wave in packed]


def _assignment(trial: Trial) -> tuple[type[Team], Hashable]:
    """A trial's team, and a key: trials with the same team and key share a process."""
    side, work = trial
    if side == base.BANDWIDTH:
        return Bandwidth, None
    if isinstance(work, Op):
        return SingleOps, (type(work), side == base.GRETA_SHARED)
    if isinstance(work, Embed):
        return Embedders, None
    if side in base.OURS:
        return GretaModel, (side, work.model)
    if side == base.VLLM:
        return Vllm, work.model
    if side in (base.COMPILED, base.FLOAT32):
        return TorchModel, trial
    return LlamaCpp, (side, work.model, work.depth)


def run(wave: Sequence[Job], setup: Setup, patience: float) -> Iterator[Outcome]:
    """Yield an outcome for every trial. A job gets `patience` seconds to prepare, then to time."""
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(_Worker(job, setup))) for job in wave]
        deadline = time.monotonic() + patience
        for worker in workers:
            worker.receive(deadline)
        for group in [workers] if setup.alternates else [[worker] for worker in workers]:
            start = time.monotonic()
            owners = {trial: worker for worker in group for trial in worker.job.trials}
            for work in dict.fromkeys(trial.work for trial in owners):
                sides = {trial: worker for trial, worker in owners.items() if trial.work == work}
                yield from _time(sides, setup.repeats, start + patience * len(group))
            for worker in group:
                worker.close()
                _log(f"timed in {time.monotonic() - start:.1f} s", worker.job)


def _time(sides: dict[Trial, "_Worker"], repeats: int, deadline: float) -> Iterable[Outcome]:
    """The sides alternate run by run, so that all see the same clocks, heat and other load."""
    outcomes = {trial: Outcome(trial, []) for trial in sides}
    for _ in range(repeats):
        for trial, worker in sides.items():
            if not (before := outcomes[trial]).error:
                now = worker.time(trial, deadline)
                outcomes[trial] = now._replace(seconds=now.seconds and before.seconds + now.seconds)
    return outcomes.values()


class _Worker:
    def __init__(self, job: Job, setup: Setup) -> None:
        self.job, self._failure, self._closed = job, "", False
        self._pipe, far_end = FORK.Pipe()
        self._process = FORK.Process(target=_work, args=(job, setup, far_end))
        self._process.start()
        os.setpgid(self._process.pid, self._process.pid)  # so that `close` ends its children too
        far_end.close()

    def receive(self, deadline: float) -> Any:
        """The worker's next message, or None once its process has failed."""
        if self._failure:
            return None
        try:
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
            self._failure = "it took longer than --patience allows"
        except (EOFError, OSError):
            self.close()
            self._failure = f"its process ended with status {self._process.exitcode}"
        self.close()

    def time(self, trial: Trial, deadline: float) -> Outcome:
        """Time one run of the trial."""
        with suppress(OSError):  # `receive` reports a dead process.
            self._pipe.send(trial)
        return self.receive(deadline) or Outcome(trial, [], self._failure)

    def close(self) -> None:
        """Ends the process's children too, even if it has died before them."""
        if self._closed:
            return
        self._closed = True
        with suppress(ProcessLookupError, PermissionError):  # macOS's answer for a dead group
            os.killpg(self._process.pid, signal.SIGKILL)
        wait([self._process.sentinel], _EXIT_SECONDS)  # Forked children hold this open as well.
        self._process.join()


def _work(job: Job, setup: Setup, pipe: Connection) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The other processes fill the cores.
    # Otherwise a child would keep the pipe open, and hide this process's death from the parent.
    os.register_at_fork(after_in_child=pipe.close)
    shared = job.trials[0].side == base.GRETA_SHARED
    with tables.shared_only() if shared else nullcontext():
        start = time.monotonic()
        team, errors = _prepare(job, setup)
        _log(f"ready in {time.monotonic() - start:.1f} s", job)
        pipe.send("ready")
        runs: dict[Trial, Iterator[float]] = {}
        while pipe in wait([pipe, multiprocessing.parent_process().sentinel]):
            trial = pipe.recv()
            runs = {other: run for other, run in runs.items() if other.work == trial.work}
            failed = trial in errors
            pipe.send(Outcome(trial, [], errors[trial]) if failed else _once(team, trial, runs))
    os.killpg(os.getpid(), signal.SIGKILL)  # The parent has died, so end this process group.


def _prepare(job: Job, setup: Setup) -> tuple[Any, dict[Trial, str]]:
    try:
        if setup.has_graphs and job.team.opens_gpu:
            torch.cuda.set_device(setup.torch_device)
        team = job.team(setup, job.trials)
    except Exception as error:
        return None, dict.fromkeys(job.trials, _report(error))
    errors = {}
    for trial in job.trials:
        try:
            team.prepare(trial)
        except Exception as error:
            errors[trial] = _report(error)
        torch.cuda.empty_cache()
    return team, errors


def _once(team: Team, trial: Trial, runs: dict[Trial, Iterator[float]]) -> Outcome:
    try:
        if trial not in runs:
            runs[trial] = team.seconds(trial)
        return Outcome(trial, [next(runs[trial])], None, team.versions())
    except Exception as error:
        return Outcome(trial, [], _report(error))


def _report(error: Exception) -> str:
    traceback.print_exception(error, limit=-4)
    return f"{type(error).__name__}: {error}"[:1500]


def _log(event: str, job: Job) -> None:
    print(f"{event:<18}{job.name}", file=sys.stderr, flush=True)
