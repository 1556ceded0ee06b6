"""`greta serve`."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Annotated, Any

from typer import Option

from greta import lock, telemetry
from greta.cli import options, receipts, terminal
from greta.errors import InvalidArgument
from greta.llm import DEFAULT_MODEL
from greta.serve import WorkerPool
from greta.serve.limits import Limits
from greta.serve.pool import replicas_of

_USUAL = Limits()


def serve(
    model: options.ModelUnlessLocked = None,
    device: options.Device = "auto",
    split: options.Split = None,
    layers: options.Layers = None,
    experts_device: options.ExpertsDevice = None,
    replicas: Annotated[
        str | None,
        Option(
            help="A worker on each of these: rocm:all, or cuda:0,cuda:1. In "
            "cuda:0+cuda:1,cuda:2+cuda:3, each of two splits the model."
        ),
    ] = None,
    host: Annotated[str, Option(help="0.0.0.0 opens the server to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(help="The key that clients must send; or set GRETA_API_KEY.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(help="Let in web pages from this origin, such as http://localhost:5173."),
    ] = None,
    revision: options.Revision = None,
    quantize: options.Quantize = None,
    cache_format: options.CacheFormat = None,
    numerics: options.Numerics = "invariant",
    speculate: options.Speculate = "auto",
    locked: options.Locked = False,
    no_graphs: options.NoGraphs = False,
    receipt: options.Receipt = None,
    context: Annotated[int | None, Option(help="The most tokens of a prompt and answer.")] = None,
    max_batch: Annotated[int | None, Option(help="Sequences that a worker runs at once.")] = None,
    prefill_chunk: Annotated[int | None, Option(help="Prompt tokens in one step.")] = None,
    cache_tokens: Annotated[int | None, Option(help="The size of a worker's KV cache.")] = None,
    max_queue: Annotated[
        int, Option(min=0, help="Sequences that may wait for a worker.")
    ] = _USUAL.max_queue,
    max_body: Annotated[int, Option(min=1, help="Bytes of a request.")] = _USUAL.max_body,
    drain_seconds: Annotated[
        int, Option(min=1, help="How long answers may go on after SIGTERM.")
    ] = _USUAL.drain_seconds,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs."""
    from greta.serve import http  # slow to import, and an extra

    if replicas is not None and device != "auto":
        raise InvalidArgument("--replicas names the devices already; leave out --device")
    # Typer would treat an empty variable as unset, and leave the server open.
    api_key = os.environ.get("GRETA_API_KEY") if api_key is None else api_key
    devices = device if replicas is None else replicas
    run = lock.Run(
        devices, model, revision, numerics, quantize, cache_format, split, layers, experts_device
    )
    run = lock.completed(run) if locked else run
    model = DEFAULT_MODEL if run.model is None else run.model

    def start() -> AbstractContextManager[WorkerPool]:
        for ids in dict.fromkeys(map(tuple, replicas_of(devices, run.split))) if locked else ():
            lock.enforce(run._replace(model=model, device="auto", split=ids))
        terminal.notice(f"Loading {model}")
        pool = WorkerPool(
            model,
            devices,
            revision=run.revision,
            quantize=run.quantize,
            cache_format=run.cache_format,
            numerics=run.numerics,
            split=run.split,
            layers=run.layers,
            experts_device=run.experts_device,
            speculate=speculate,
            context=context,
            max_batch=max_batch,
            prefill_chunk=prefill_chunk,
            cache_tokens=cache_tokens,
            graphs=False if no_graphs else None,
            receipt=receipt,
        )
        return receipts.closing(pool, receipt)

    def announce(pool: WorkerPool, url: str) -> None:
        for w in pool.workers:
            terminal.notice(f"{w.name} on {w._facts.description}, context {w.context:,}")
            if w._facts.suggests_tuning:
                terminal.suggest_tuning(w.name, w.device)
        if api_key is None and not url.startswith(("http://127.", "http://[::1]")):
            terminal.notice("Anyone who can reach this port can use it; --api-key prevents that.")
        reports.callback(telemetry.subscribe(_report))
        terminal.notice(f"Listening on {url}")

    with ExitStack() as reports:
        limits = Limits(max_body, max_queue, drain_seconds)
        http.run(host, port, start, limits, api_key, announce, allow_origin or ())


def _report(name: str, fields: Mapping[str, Any]) -> None:
    if name == "serve.worker_lost":
        terminal.notice(f"greta: {fields['reason']}; restarting it")
    elif name == "serve.worker_ready":
        terminal.notice(f"The worker on {fields['device']} is ready again.")
