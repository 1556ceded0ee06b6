"""The same application as a Ray Serve deployment. Ray places, routes to and replaces replicas."""

import importlib.util
import os
from collections.abc import Iterable, Mapping
from typing import Any

from greta import hardware
from greta.errors import DeviceUnavailable, InvalidArgument, Unsupported
from greta.hardware import kfd, selection, visibility
from greta.llm import DEFAULT_MODEL
from greta.llm.api import MAX_BATCH
from greta.llm.engine.job import check_range
from greta.serve.limits import Limits
from greta.serve.link import WorkerLost
from greta.serve.pool import WorkerPool
from greta.serve.wire import JOIN

_COUNTS = (
    "replicas",
    "split",
    "context",
    "max_batch",
    "prefill_chunk",
    "cache_tokens",
    *Limits._fields,
)
_TEXTS = (
    *("model", "device", "revision", "quantize", "cache_format", "numerics"),
    *("api_key", "allow_origin", "layers", "experts_device", "speculate"),
)
_ROUTER = "ray.serve.experimental.round_robin_router:RoundRobinRouter"
_REFUSING = 256  # requests that a replica may be turning away at once
_VENDORS = ("cuda", "rocm")


def ray_app(arguments: Mapping[str, Any]) -> Any:
    """An application for `ray.serve.run`, or for `serve run greta.serve:ray_app replicas=4`.

    `arguments` has `model`, `replicas`, `api_key`, `allow_origin`, the limits and the options of
    `greta.LLM`.
    `device` is "auto", for the GPU that Ray assigns to each replica; a back end's name, to say how
    that GPU is reached; or "cpu". `split` is how many GPUs a replica splits the model over.
    `deployment` holds further options of Ray's.
    """
    if "receipt" in arguments:
        raise InvalidArgument(
            "Ray's replicas cannot share a receipt; leave it out, or use `greta serve --receipt`"
        )
    try:
        from ray import serve
    except ImportError:
        raise Unsupported("a cluster needs Ray; install greta with its extra `ray`") from None

    options = dict(arguments)
    deployment = options.pop("deployment", {})
    if unknown := options.keys() - {*_COUNTS, *_TEXTS, "graphs"}:
        known = ", ".join([*_TEXTS, *_COUNTS, "graphs", "deployment"])
        raise InvalidArgument(f"there is no argument {min(unknown)}; there are {known}")
    for name in options.keys() & _COUNTS:
        if isinstance(text := options[name], str) and text.isdecimal():  # from a command line
            options[name] = int(text)
        check_range(name, options[name], 0 if name == "max_queue" else 1, whole=True)
    device = str(options.pop("device", "auto")).strip().lower()
    if device not in ("auto", "cpu", "vulkan", *_VENDORS):
        raise InvalidArgument(
            f"device is {device!r}, but must be auto, cuda, rocm, vulkan or cpu, with no index"
        )
    if isinstance(text := options.get("graphs"), str):
        options["graphs"] = {"true": True, "false": False}.get(text.lower(), text)
    gpus = options.pop("split", 1)
    if device == "cpu" and gpus > 1:
        raise InvalidArgument('split counts the GPUs of a replica; leave it out with device="cpu"')
    if device != "cpu":
        _say_if_uncounted()
    limits = Limits(**{name: options.pop(name) for name in options.keys() & Limits._fields})
    replicas = options.pop("replicas", 1)
    # Ray needs the capacity before any replica has seen its GPU.
    capacity = options.setdefault("max_batch", MAX_BATCH) + limits.max_queue
    settings = {
        "name": "greta",
        "num_replicas": replicas,
        "ray_actor_options": {"num_gpus": 0 if device == "cpu" else gpus},
        # Ray's usual router would overfill the replicas on its own node while others idle.
        "request_router_config": {"request_router_class": _ROUTER},
        # A full replica must still get requests, so that it can refuse them with OpenAI's error
        # body. Ray's own refusal, whose body cannot be set, applies only under a flood.
        "max_ongoing_requests": capacity + _REFUSING,
        "max_queued_requests": replicas * _REFUSING,
        "backpressure_config": {"status_code": 429, "retry_after_s": 1},
        "graceful_shutdown_timeout_s": limits.drain_seconds,
    }
    replica = serve.deployment(**settings | deployment)(serve.ingress()(_Replica))
    model, api_key = options.pop("model", DEFAULT_MODEL), options.pop("api_key", None)
    api_key = os.environ.get("GRETA_API_KEY") if api_key is None else api_key
    origins = options.pop("allow_origin", ())
    origins = [origins] if isinstance(origins, str) else origins
    return replica.bind(model, device, gpus, options, (limits, api_key, origins))


def _say_if_uncounted() -> None:
    """Replicas would wait for ever for GPUs that Ray does not know of."""
    if (count := len(kfd.nodes(()))) and not importlib.util.find_spec("amdsmi"):
        selection.say_once(
            "greta: Ray counts AMD GPUs only through the package amdsmi, which is not installed; "
            f"install the one of your ROCm, or first run `ray start --head --num-gpus {count}`"
        )


class _Replica:
    def __init__(
        self,
        model: str,
        device: str,
        gpus: int,
        options: dict[str, Any],
        access: tuple[Limits, str | None, Iterable[str]],
    ) -> None:
        self._access = access
        devices = device if device == "cpu" else assigned(device, gpus)
        self._pool = WorkerPool(model, devices, **options)

    def __serve_build_asgi_app__(self) -> Any:
        from greta.serve.http import application

        return application(self._pool, *self._access)

    def check_health(self) -> None:
        """A restarting worker is healthy. One that is down or stalled makes Ray replace the
        replica."""
        (worker,) = self._pool.workers
        if worker.state in ("down", "stalled"):
            raise WorkerLost(f"the worker on {worker.device} is {worker.state}: {worker.error}")

    def __del__(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.close()


def assigned(backend: str, count: int = 1) -> str:
    """The ids of the GPUs that Ray has left visible, joined by "+". Vulkan ignores the visibility
    variables, so its devices are matched to the visible CUDA or ROCm cards.

    Where Ray has not recognised AMD's cards, it sets CUDA's variable, which HIP obeys too.
    """
    found = hardware.detect()
    for kind in _VENDORS:
        record = found.backends().get(kind)
        if (
            record
            and len(record.devices) == count
            and any(visibility.variables(kind, os.environ).values())
        ):
            return JOIN.join(_way_to(gpu, backend, found) for gpu in record.devices)
    wanted = "one NVIDIA or AMD GPU" if count == 1 else f"{count} NVIDIA or AMD GPUs"
    raise DeviceUnavailable(
        f"Ray has not left exactly {wanted} visible to this replica; give each replica "
        f'num_gpus={count}, or ask for device="cpu"'
    )


def _way_to(gpu: hardware.Gpu, backend: str, found: hardware.Hardware) -> str:
    ways = [way for way in (gpu, *map(found.find, gpu.also)) if way]
    ways = [way for way in ways if backend in ("auto", way.backend)]
    if usable := [way.id for way in ways if way.usable and way.id]:
        return usable[0]
    reasons = "; ".join(str(way.reason) for way in ways) or f"{backend} does not reach it"
    raise DeviceUnavailable(f"cannot use {gpu.name}, which Ray assigned: {reasons}")
