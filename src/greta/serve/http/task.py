"""What every API has in common: a request's jobs, and the response that is built from them."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from datetime import date
from typing import Any, TypeAlias

from greta.llm.engine import Job, Update
from greta.serve.http.errors import Refusal, encoded

Json: TypeAlias = dict[str, Any]


class Task(ABC):
    """One API request's jobs, and the formatting of its response. For a stream, `opening`, `events`
    and `closing` are called in that order, and return server-sent events."""

    def __init__(
        self, jobs: Sequence[Job], stream: bool = False, today: date | None = None
    ) -> None:
        self.jobs, self.stream = jobs, stream
        self.today = today  # the date in its prompts, if the server chose one
        self.prompt_tokens = sum(len(job.prompt) for job in jobs if not job.choice)
        self.created = int(time.time())
        self.model = self.fingerprint = ""  # set once a worker is chosen
        self.generated = 0  # tokens so far

    @abstractmethod
    def whole(self, updates: Sequence[Sequence[Update]]) -> Json:
        """The answer that is not streamed, from each job's updates."""

    def opening(self) -> Iterable[bytes]:
        return ()

    def events(self, index: int, updates: Sequence[Update]) -> Iterable[bytes]:
        return ()

    def closing(self) -> Iterable[bytes]:
        return ()

    def failure(self, refusal: Refusal) -> Iterable[bytes]:
        """Called instead of `closing` if the stream fails."""
        return ()

    @property
    def provenance(self) -> Json:
        """All that a client needs, beside its request, to get this answer again."""
        seed = self.jobs[0].sampling.seed
        return {"model": self.model, "system_fingerprint": self.fingerprint, "seed": seed}


def event(data: Json, named: bool = False) -> bytes:
    name = b"event: %b\n" % data["type"].encode() if named else b""
    return b"%bdata: %b\n\n" % (name, encoded(data))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
