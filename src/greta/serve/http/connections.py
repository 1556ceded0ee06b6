"""Timeouts and a cap for idle connections."""

import asyncio
from typing import ClassVar

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from greta import host

PATIENCE = 20.0  # seconds for a request's headers, and for each part of its body
_OWN_FILES = 96  # for workers, models and logs, and for connections that are being accepted


def bounded() -> type[H11Protocol]:
    """Uses h11, since httptools drops the body of a request that offers h2c, as Java's do."""
    most = max(16, (host.most_open_files() or 10_240) - _OWN_FILES)

    class Bounded(H11Protocol):
        """When descriptors run short, the connection that has been silent longest makes room."""

        # Connections that await a request, the oldest first.
        waiting: ClassVar[dict["Bounded", asyncio.TimerHandle]] = {}

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._await_request(PATIENCE)
            if len(self.connections) > most:
                next(iter(self.waiting))._give_up()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self.conn.their_state is not h11.IDLE:
                self._stop_waiting()

        def on_response_complete(self) -> None:
            super().on_response_complete()  # type: ignore[no-untyped-call,unused-ignore]
            if self.conn.their_state is h11.IDLE:
                self._await_request(self.timeout_keep_alive + PATIENCE)

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(exc)

        def _await_request(self, seconds: float) -> None:
            self._stop_waiting()
            self.waiting[self] = self.loop.call_later(seconds, self._give_up)

        def _stop_waiting(self) -> None:
            if timer := self.waiting.pop(self, None):
                timer.cancel()

        def _give_up(self) -> None:
            self._stop_waiting()
            self.connections.discard(self)
            self.transport.close()

    return Bounded
