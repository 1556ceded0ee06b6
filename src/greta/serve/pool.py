"""`greta.serve.WorkerPool`."""

import inspect
import os
import threading
from collections.abc import Sequence
from typing import Any

from greta import config, telemetry
from greta.errors import Closed, DeviceUnavailable, Error, InvalidArgument
from greta.hardware import choice, cpu, selection
from greta.llm import DEFAULT_MODEL, LLM
from greta.llm.drafting import MODES
from greta.llm.placement import Layout
from greta.llm.receipts import destination
from greta.llm.receipts.recorder import Recorder
from greta.runtime.closing import Closing
from greta.serve.wire import JOIN, Spec
from greta.serve.worker import Worker


class WorkerPool(Closing):
    """A model on several devices, each in a process of its own on the device's NUMA node.

    `devices` is such as "auto", "rocm:all", "cuda:0,cuda:1" or a list, and `options` are those of
    `greta.LLM`. The constructor returns once every worker is ready, or raises what stopped one.
    In "rocm:0+rocm:1,rocm:2+rocm:3", each of two workers splits the model over two devices, and
    the option `split` makes a pool of one such worker.
    A worker that dies later fails its own requests with `WorkerLost`, and is started again.
    With `receipt`, one file records the answers of all workers, which must give the same bits.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        devices: str | Sequence[str] = "auto",
        **options: Any,
    ) -> None:
        known = inspect.getfullargspec(LLM).kwonlyargs
        if unknown := options.keys() - set(known):
            raise InvalidArgument(
                f"there is no option {min(unknown)}; there are {', '.join(known)}"
            )
        if not isinstance(model, str | os.PathLike):
            raise InvalidArgument(f"a pool's model is a path or a name, not {model!r:.80}")
        receipt = options.pop("receipt", None)
        path = None if receipt is None else destination.writable(receipt)
        replicas = replicas_of(devices, options.pop("split", None))
        for split in replicas:  # A mistake shows before any process starts.
            layout = Layout.named(
                "auto", split, options.get("layers"), options.get("experts_device")
            )
        options["experts_device"] = layout.experts_device
        if isinstance(draft := options.get("speculate"), str | os.PathLike) and draft not in MODES:
            options["speculate"] = _lasting(draft)
        self._spec = Spec(os.fspath(model), "", options)
        self._checkpoint, _ = self._spec.open()  # One download serves every worker.
        self._recorder = Recorder(path, self._checkpoint, options) if path else None
        self._spec = self._spec._replace(model=_lasting(model))
        self._lock = threading.Lock()
        self._closed = False
        self._replicas: list[Worker] = []
        self._extras: dict[str, Worker] = {}  # started by `checkout`
        try:
            on_cpu = [split for split in replicas if choice.CPU in (*split, layout.experts_device)]
            for split in replicas:
                sharers = len(on_cpu) if split in on_cpu else 1
                self._replicas.append(
                    self._start(self._spec._replace(device=JOIN.join(split)), sharers)
                )
            for worker in self._replicas:
                worker._wait()
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> list[Worker]:
        return [*self._replicas, *self._extras.values()]

    def checkout(self, device: str = "auto") -> Worker:
        """The least loaded worker on that device. "auto" stands for all that the pool began with.

        A device that has no worker yet gets one. If the device is absent, or its worker cannot
        start, the answer is a worker on the CPU and a `hardware.device_unavailable` event.
        """
        try:
            return _first_to_serve(self._on(device))
        except (Closed, InvalidArgument):
            raise
        except Error as error:
            worker = _first_to_serve(self._on("cpu"))
            telemetry.emit(
                "hardware.device_unavailable",
                requested=device,
                fallback=worker.device,
                reason=str(error),
            )
            return worker

    def close(self) -> None:
        """End every process, and complete the receipt. Unfinished requests fail."""
        with self._lock:
            self._closed = True
        try:
            for worker in self.workers:
                worker._close()
        finally:  # Releasing a device can take so long that a second Ctrl-C arrives.
            if self._recorder:
                self._recorder.close()

    def _on(self, device: str) -> list[Worker]:
        if not isinstance(device, str):
            raise InvalidArgument(f"a device is named by a string, not {device!r}")
        name = device.strip().lower()
        if name == "auto":
            return self._replicas
        kinds = ((w, {id.rstrip("0123456789") for id in w._spec.devices}) for w in self._replicas)
        if of_kind := [worker for worker, own in kinds if f"{name}:" in own]:
            return of_kind
        id = selection.expand([name])[0]
        with self._lock:
            if self._closed:
                raise Closed("the pool was used after it was closed")
            if (extra := self._extras.get(id)) and not extra._supervisor.is_alive():
                del self._extras[id]  # That worker never started, so try again.
            if not any(id in worker._spec.devices for worker in self.workers):
                options = {**self._spec.options, "layers": None}  # One device gets all the layers.
                self._extras[id] = self._start(Spec(self._spec.model, id, options))
            return [worker for worker in self.workers if id in worker._spec.devices]

    def _start(self, spec: Spec, sharers: int = 1) -> Worker:
        """`sharers` is how many workers compute on the CPU, if this one does."""
        environment = {}
        if sharers > 1 and not config.cpu_threads():
            environment["GRETA_CPU_THREADS"] = str(max(1, cpu.usable_cores() // sharers))
        return Worker(spec, self._checkpoint, environment, self._recorder)


def _lasting(model: str | os.PathLike[str]) -> str:
    """Make a path absolute, since a worker may be restarted after a change of directory."""
    return os.path.abspath(model) if os.path.exists(model) else os.fspath(model)


def replicas_of(
    devices: str | Sequence[str], split: str | Sequence[str] | None = None
) -> list[list[str]]:
    """The ids of each replica's devices."""
    if split is not None:
        if devices != "auto":
            raise InvalidArgument(
                "split names the devices of one replica already; for several, leave it out and "
                f"join each one's devices, as in rocm:0{JOIN}rocm:1,rocm:2{JOIN}rocm:3"
            )
        return [list(Layout.named(split=split).split)]
    if devices == "auto":
        selection.select()  # This warns if it has to pass over a better device.
    replicas = []
    for name in devices.split(",") if isinstance(devices, str) else devices:
        if isinstance(name, str) and JOIN in name:
            replicas.append(selection.expand(name.split(JOIN)))
        else:
            replicas += [[id] for id in selection.expand([name])]
    if not replicas:
        raise InvalidArgument("the list of devices is empty; a pool needs at least one")
    return replicas


def by_readiness(workers: Sequence[Worker]) -> list[Worker]:
    """Sort ready workers first, and then by load."""
    return sorted(workers, key=lambda worker: (worker.state != "ready", worker.load))


def _first_to_serve(workers: Sequence[Worker]) -> Worker:
    failure: Error | None = None
    for worker in by_readiness(workers):
        try:
            worker._wait()
        except Error as error:
            failure = error
        else:
            if worker.state == "ready":
                return worker
    raise failure or DeviceUnavailable(f"the worker on {workers[0].device} does not answer")
