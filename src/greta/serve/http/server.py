"""The embedded server."""

import signal
import socket
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import uvicorn

from greta.errors import InvalidArgument
from greta.serve.http import connections
from greta.serve.http.app import application
from greta.serve.http.gate import check_key, origins_of
from greta.serve.limits import Limits
from greta.serve.pool import WorkerPool

_KEEP_ALIVE = 75  # seconds: longer than clients and proxies keep a connection that idles
_BACKLOG, _ACCEPTED_AT_ONCE = 2048, 8


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio uses `backlog` both for the kernel's queue and for how many connections it
        accepts at once. The latter must be small, or descriptors run out before idle ones can be
        closed, so the queue is enlarged afterwards."""
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)


def _listen(host: str, port: int) -> socket.socket:
    if not host:  # To a socket that means every interface.
        raise InvalidArgument("the host is empty; give 127.0.0.1, or 0.0.0.0 for every interface")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(
            f"cannot listen on {host}, port {port}: {error}; choose another --host or --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def run(
    host: str,
    port: int,
    start: Callable[[], AbstractContextManager[WorkerPool]],
    limits: Limits,
    api_key: str | None,
    announce: Callable[[WorkerPool, str], None],
    origins: Iterable[str] = (),
) -> None:
    """Serve until SIGTERM or Ctrl-C, then refuse connections and let answers finish.

    The port is taken before the pool is started, so that a clash shows at once.
    """
    check_key(api_key)
    origins = origins_of(origins)
    signal.signal(signal.SIGTERM, _exit)  # uvicorn raises it again once it has drained.
    with _listen(host, port) as listener, start() as pool:
        config = uvicorn.Config(
            application(pool, limits, api_key, origins),
            http=connections.bounded(),
            backlog=_ACCEPTED_AT_ONCE,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=limits.drain_seconds,
        )
        address, port = listener.getsockname()[:2]
        announce(pool, f"http://{f'[{address}]' if ':' in address else address}:{port}")
        _Server(config).run([listener])


def _exit(*_: object) -> None:
    raise SystemExit(0)
