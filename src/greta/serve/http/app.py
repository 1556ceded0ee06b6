"""The routes, and what stands before them: the key and the limits."""

import asyncio
import hmac
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from greta.errors import Error, InvalidArgument
from greta.serve.http.answer import Answer, Courier
from greta.serve.http.errors import Refusal, json_response
from greta.serve.http.metrics import Metrics
from greta.serve.http.tasks import Reader, Task
from greta.serve.limits import Limits
from greta.serve.link import WorkerLost
from greta.serve.pool import WorkerPool, by_readiness
from greta.serve.worker import Worker

_COUNTED = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/health", "/metrics")


def application(pool: WorkerPool, limits: Limits, api_key: str | None = None) -> FastAPI:
    check_key(api_key)
    api = _Api(pool, limits)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_route("/v1/chat/completions", api.chat, ["POST"])
    app.add_route("/v1/completions", api.completion, ["POST"])
    app.add_route("/v1/models", api.models, ["GET"])
    app.add_route("/v1/models/{name:path}", api.model, ["GET"])
    app.add_route("/health", api.health, ["GET"])
    app.add_route("/metrics", api.prometheus, ["GET"])
    for kind in (Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(_Gate, api_key=api_key, metrics=api.metrics)
    return app


def check_key(api_key: str | None) -> None:
    """An empty key is most likely a variable that was not set, and must not open the server."""
    if api_key is not None and not (
        isinstance(api_key, str) and api_key and all("!" <= symbol <= "~" for symbol in api_key)
    ):
        raise InvalidArgument("an API key must be printable ASCII with no spaces, and not empty")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Refusal(400, "the body was cut short").response()
    if not isinstance(error, HTTPException):
        return Refusal.of(error).response()
    problem = f"there is no {request.method} {request.scope['path']:.200}"
    response = Refusal(error.status_code, problem, "unknown_url").response()
    response.headers.update(error.headers or {})
    return response


class _Gate:
    """Checks the key, and counts responses. Without the key, only /health answers, and briefly."""

    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._key, self._metrics = app, api_key, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # A client's base URL may end in a slash, and few follow a redirect of a POST.
        scope["path"] = "/" + "/".join(filter(None, scope["path"].split("/")))
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                label = path if path in _COUNTED else "other"
                self._metrics.responses.labels(label, message["status"]).inc()
            await send(message)

        scope["greta.trusted"] = trusted = self._trusts(Headers(scope=scope))
        if trusted or path == "/health":
            return await self._app(scope, receive, counting)
        problem = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        await Refusal(401, problem, "invalid_api_key").response()(scope, receive, counting)

    def _trusts(self, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        return self._key is None or (
            scheme.lower() == "bearer"
            and hmac.compare_digest(given.strip().encode(), self._key.encode())
        )


class _Api:
    def __init__(self, pool: WorkerPool, limits: Limits) -> None:
        self._workers, self._limits = pool._replicas, limits
        # What any one worker can take is what the server takes.
        self._prompter = min((w._prompter for w in self._workers), key=lambda p: p.context)
        self._capacity = min(w._facts.max_batch for w in self._workers) + limits.max_queue
        self._reader = Reader(self._prompter, self._capacity)
        self._reading = 0  # requests that are being tokenized
        self._created = int(time.time())
        self.metrics = Metrics(pool)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, self._reader.chat)

    async def completion(self, request: Request) -> Response:
        return await self._answer(request, self._reader.completion)

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: Request) -> Response:
        name, own = request.path_params["name"], self._prompter.name
        if name.strip("/") != own.strip("/"):
            problem = f"there is no model {name:.200}; this server has {own}"
            raise Refusal(404, problem, "model_not_found", "model")
        return json_response(self._card())

    async def health(self, request: Request) -> Response:
        states = [worker.state for worker in self._workers]
        ready = states.count("ready")
        report: dict[str, Any] = {
            "status": "ok" if ready == len(states) else "degraded" if ready else "unavailable"
        }
        if request.scope["greta.trusted"]:
            report["workers"] = [
                {
                    "device": worker.device,
                    "name": worker._facts.device_name,
                    "state": state,
                    "error": worker.error and str(worker.error),
                    "pid": worker.pid,
                    "restarts": worker.restarts,
                    "load": worker.load,
                    "system_fingerprint": worker.fingerprint,
                }
                for worker, state in zip(self._workers, states, strict=True)
            ]
        return json_response(report, 200 if ready else 503)

    async def prometheus(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @cached_property
    def _courier(self) -> Courier:
        return Courier(asyncio.get_running_loop())

    def _card(self) -> dict[str, Any]:
        return {
            "id": self._prompter.name,
            "object": "model",
            "created": self._created,
            "owned_by": "greta",
            "max_model_len": self._prompter.context,
        }

    async def _answer(self, request: Request, read: Callable[[bytes], Task]) -> Response:
        data = await self._body(request)
        self._route(1 + self._reading // len(self._workers))
        self._reading += 1
        try:
            task = await asyncio.to_thread(read, data)
        finally:
            self._reading -= 1
        return Answer(task, self._route(len(task.choices)), self._courier, self.metrics)

    async def _body(self, request: Request) -> bytes:
        most, data = self._limits.max_body, bytearray()
        too_large = Refusal(
            413, f"the body is over the limit of {most} bytes; send less", "request_too_large"
        )
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            raise Refusal(415, f"the body is in {encoding:.40}; send it uncompressed")
        if (size := request.headers.get("content-length", "")).isdecimal() and int(size) > most:
            raise too_large
        async for piece in request.stream():
            data += piece
            if len(data) > most:
                raise too_large
        return bytes(data)

    def _route(self, sequences: int) -> Worker:
        """All of a request's answers come from one worker, where they share their prompt."""
        worker = by_readiness(self._workers)[0]
        if worker.state != "ready":
            why = f" ({worker.error})" if worker.error else ""
            raise WorkerLost(f"the worker on {worker.device} is {worker.state}{why}; try again")
        if worker.load + sequences > self._capacity:
            problem = f"the queue of {self._limits.max_queue} sequences is full; try again"
            raise Refusal(429, problem, "queue_full")
        return worker
