"""A server's limits on requests, queues and shutdown."""

from typing import NamedTuple


class Limits(NamedTuple):
    max_body: int = 4 << 20  # bytes of a request
    max_queue: int = 256  # sequences that wait for each worker, beyond its batch
    drain_seconds: int = 60  # for answers to finish, once the server is told to stop
