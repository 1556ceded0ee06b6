"""The routes, and the limits on what reaches them."""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from greta.errors import Error, ModelError
from greta.serve.http import connections
from greta.serve.http.answer import Answer, Courier
from greta.serve.http.apis import chat, completions, embeddings, messages, responses, tokens
from greta.serve.http.errors import Refusal, json_response
from greta.serve.http.gate import Gate, check_key, origins_of, route_of
from greta.serve.http.intake import Intake
from greta.serve.http.metrics import Metrics
from greta.serve.http.task import Json, Task
from greta.serve.limits import Limits
from greta.serve.link import WorkerLost
from greta.serve.pool import WorkerPool, by_readiness
from greta.serve.worker import Worker

# Turns a request's body into a task for a worker, or into a response that needs no worker.
Read = Callable[[Intake, bytes], Task | Json]
_POSTS: dict[str, Read] = {
    "/v1/chat/completions": chat.read,
    "/v1/completions": completions.read,
    "/v1/responses": responses.read,
    "/v1/messages": messages.read,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/v1/embeddings": embeddings.read,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def application(
    pool: WorkerPool, limits: Limits, api_key: str | None = None, origins: Iterable[str] = ()
) -> FastAPI:
    """`origins` are those of the web pages that may use it."""
    check_key(api_key)
    api = _Api(pool, limits)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    gets = {
        "/v1/models": api.models,
        "/v1/models/{name:path}": api.model,
        "/tokenizer_info": api.endpoint(tokens.tokenizer_info),
        "/health": api.health,
        "/metrics": api.prometheus,
    }
    for path, read in _POSTS.items():
        app.add_route(path, api.endpoint(read), ["POST"])
    for path, endpoint in gets.items():
        app.add_route(path, endpoint, ["GET"])
    for kind in (Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Gate, api_key=api_key, metrics=api.metrics, routes={*_POSTS, *gets})
    if allowed := origins_of(origins):  # CORS runs before the gate, as a preflight has no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    route = route_of(request.scope)
    if isinstance(error, ClientDisconnect):
        return Refusal(400, "the body was cut short").response(route)
    if not isinstance(error, HTTPException):
        return Refusal.of(error).response(route)
    problem = f"there is no {request.method} {request.scope['path']:.200}"
    response = Refusal(error.status_code, problem, "unknown_url").response(route)
    response.headers.update(error.headers or {})
    return response


class _Api:
    def __init__(self, pool: WorkerPool, limits: Limits) -> None:
        self._workers, self._limits = pool._replicas, limits
        # The server accepts only what every worker can take.
        self._prompter = min((w._prompter for w in self._workers), key=lambda p: p.context)
        self._capacity = min(w._facts.max_batch for w in self._workers) + limits.max_queue
        self._intake = Intake(self._prompter, self._capacity)
        self._reading = 0  # requests that are being tokenized
        self._created = int(time.time())
        self.metrics = Metrics(pool)

    def endpoint(self, read: Read) -> Callable[[Request], Any]:
        return partial(self._answer, read)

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

    async def _answer(self, read: Read, request: Request) -> Response:
        data = await self._body(request)
        self._route(1 + self._reading // len(self._workers))
        self._reading += 1
        try:
            task = await asyncio.to_thread(read, self._intake, data)
        except ModelError as error:  # The model does not support this route.
            raise Refusal(400, str(error)) from None
        finally:
            self._reading -= 1
        if not isinstance(task, Task):
            return json_response(task)
        return Answer(task, self._route(len(task.jobs)), self._courier, self.metrics)

    async def _body(self, request: Request) -> bytes:
        most, data = self._limits.max_body, bytearray()
        too_large = Refusal(
            413, f"the body is over the limit of {most} bytes; send less", "request_too_large"
        )
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            raise Refusal(415, f"the body is in {encoding:.40}; send it uncompressed")
        if (size := request.headers.get("content-length", "")).isdecimal() and int(size) > most:
            raise too_large
        pieces = aiter(request.stream())
        try:
            while piece := await asyncio.wait_for(anext(pieces), connections.PATIENCE):
                data += piece
                if len(data) > most:
                    raise too_large
        except asyncio.TimeoutError:
            refusal = f"no more of the body came for {connections.PATIENCE:g} seconds"
            raise Refusal(408, refusal, "request_timeout") from None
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
