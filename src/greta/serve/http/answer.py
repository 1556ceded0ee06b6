"""Running a task on a worker for as long as its client stays."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from greta.errors import Error
from greta.llm.engine import Update
from greta.serve.http.errors import Refusal, encoded, json_response
from greta.serve.http.metrics import Metrics
from greta.serve.http.tasks import Task
from greta.serve.worker import Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


class Courier:
    """Carries updates from the workers' threads to the event loop, with one wake-up for many."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._bag: deque[tuple[Answer, int, Update]] = deque()
        self._called = False

    def post(self, answer: "Answer", index: int, update: Update) -> None:
        self._bag.append((answer, index, update))
        if not self._called:
            self._called = True
            with suppress(RuntimeError):  # The server has stopped.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._called = False
        while self._bag:
            answer, index, update = self._bag.popleft()
            answer.receive(index, update)


class _Left(Exception):
    """The client has gone."""


class Answer(Response):
    """The status line waits for the first token, so that an early failure gets its proper code.

    Updates that pile up are sent as one chunk, so a busy server falls no further behind.
    """

    def __init__(self, task: Task, worker: Worker, courier: Courier, metrics: Metrics) -> None:
        super().__init__()
        self._task, self._metrics = task, metrics
        self._inbox: dict[int, list[Update]] = {}
        self._news = asyncio.Event()
        self._streaming = self._left = False
        self._generated = 0
        self._head = {
            "id": task.id,
            "object": task.object,
            "created": task.created,
            "model": worker.name,
            "system_fingerprint": worker.fingerprint,
        }
        self._began = time.monotonic()
        jobs = [choice.job for choice in task.choices]
        self._cancel = worker._submit(jobs, lambda i, update: courier.post(self, i, update))

    def receive(self, index: int, update: Update) -> None:
        self._inbox.setdefault(index, []).append(update)
        self._news.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._task.body.stream:
                await self._stream(send)
            else:
                await (await self._gather())(scope, receive, send)
        except (_Left, OSError):
            self._metrics.disconnects.inc()
        except Error as error:
            self._cancel()
            await self._fail(Refusal.of(error), scope, receive, send)
        except asyncio.CancelledError:  # It ends the task either way, and uvicorn would log it.
            refusal = Refusal(503, "the server stopped before the answer ended", "shutting_down")
            await self._fail(refusal, scope, receive, send)
        finally:
            self._cancel()
            watcher.cancel()
            self._metrics.prompt_tokens.inc(self._task.prompt_tokens)

    async def _watch(self, receive: Receive) -> None:
        """No framework cancels a handler whose client has gone, unless it streams."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self._cancel()
        self._news.set()

    async def _updates(self) -> AsyncIterator[list[tuple[int, Update]]]:
        unfinished, first = len(self._task.choices), True
        while unfinished:
            await self._news.wait()
            self._news.clear()
            if self._left:
                raise _Left
            inbox, self._inbox = self._inbox, {}
            news = [(index, Update.joined(updates)) for index, updates in inbox.items()]
            for _, update in news:
                if isinstance(update.outcome, Error):
                    raise update.outcome
                unfinished -= update.outcome is not None
                self._generated += len(update.tokens)
            if first and self._generated:
                first = False
                self._metrics.first_token.observe(time.monotonic() - self._began)
            yield news
        self._metrics.duration.observe(time.monotonic() - self._began)

    async def _gather(self) -> Response:
        parts: list[list[Update]] = [[] for _ in self._task.choices]
        async for news in self._updates():
            for index, update in news:
                parts[index].append(update)
        # A long answer with log probabilities takes a while to spell out.
        return await asyncio.to_thread(self._whole, parts)

    def _whole(self, parts: Sequence[list[Update]]) -> Response:
        choices = [
            self._entry(index, self._task.choices[index].whole(update), update.tokens)
            for index, update in enumerate(map(Update.joined, parts))
        ]
        return json_response({**self._head, "choices": choices, "usage": self._usage()})

    async def _stream(self, send: Send) -> None:
        with_usage = self._task.body.stream_options.include_usage
        head = self._head | ({"usage": None} if with_usage else {})
        async for news in self._updates():
            chunks = []
            for index, update in news:
                pieces = self._task.choices[index].pieces(update)
                if not pieces and update.tokens and self._task.body.return_token_ids:
                    pieces = [{"delta": {}, "logprobs": None, "finish_reason": None}]
                for place, piece in enumerate(pieces):
                    entry = self._entry(index, piece, () if place else update.tokens)
                    chunks.append({**head, "choices": [entry]})
            await self._send(send, [encoded(chunk) for chunk in chunks])
        last = [encoded({**head, "choices": [], "usage": self._usage()})] if with_usage else []
        await self._send(send, [*last, b"[DONE]"], more=False)

    async def _send(self, send: Send, events: Sequence[bytes], more: bool = True) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if body := b"".join(b"data: %b\n\n" % event for event in events):
            await send({"type": "http.response.body", "body": body, "more_body": more})

    async def _fail(self, refusal: Refusal, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streaming:
            await self._send(send, [encoded(refusal.body()), b"[DONE]"], more=False)
        else:
            await refusal.response()(scope, receive, send)

    def _entry(self, index: int, choice: dict[str, Any], tokens: Sequence[int]) -> dict[str, Any]:
        ids = {"token_ids": list(tokens)} if self._task.body.return_token_ids else {}
        return {"index": index, **choice, **ids}

    def _usage(self) -> dict[str, int]:
        prompt = self._task.prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
        }
