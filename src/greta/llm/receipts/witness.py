"""Hooks into an engine to collect the scores and logit hashes that a receipt holds."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from greta.dtypes import Array
from greta.llm.engine import Engine, Job, Request, Scored, Update
from greta.llm.receipts.contents import Score, Step


class Evidence(NamedTuple):
    """What one update adds to its answer. It can cross to another process."""

    scores: Sequence[Score] = ()
    steps: Sequence[Step] = ()


def digest(logits: Array) -> str:
    return f"sha256:{hashlib.sha256(np.ascontiguousarray(logits, '<f4').data).hexdigest()}"


def requests(
    engine: Engine, jobs: Sequence[Job], delivers: Iterable[Callable[[Update, Evidence], object]]
) -> list[Request]:
    """Like `Engine.requests`, but each update is delivered with its evidence."""
    witnesses = list(map(_Witness, delivers))
    made = engine.requests(jobs, [witness.deliver for witness in witnesses])
    for request, witness in zip(made, witnesses, strict=True):
        request.witness = witness.see
    return made


def run(engine: Engine, jobs: Sequence[Job]) -> Generator[tuple[int, Update, Evidence], None, None]:
    """Like `Engine.run`, but each update comes with its evidence."""
    inbox: deque[tuple[int, Update]] = deque()
    # Each job has its own queue, so that Ctrl-C between the two appends affects no other job.
    found: list[deque[Evidence]] = [deque() for _ in jobs]

    def deliver(index: int, update: Update, evidence: Evidence) -> None:
        found[index].append(evidence)
        inbox.append((index, update))

    def paired(made: list[Request]) -> Generator[tuple[int, Update, Evidence], None, None]:
        with closing(engine._drive(made, inbox)) as updates:
            for index, update in updates:
                yield index, update, found[index].popleft()

    return paired(requests(engine, jobs, (partial(deliver, i) for i in range(len(jobs)))))


class _Witness:
    def __init__(self, deliver: Callable[[Update, Evidence], object]) -> None:
        self._deliver = deliver
        self._digests: list[str] = []

    def see(self, logits: Array) -> None:
        self._digests.append(digest(logits))

    def deliver(self, update: Update) -> None:
        """`see` gets a token's logits just before the token is delivered. Any earlier logits belong
        to a discarded sample, as when a request is retried."""
        steps = []
        if count := len(update.tokens):
            steps = list(map(Step, update.tokens, self._digests[-count:]))
            self._digests.clear()
        self._deliver(update, Evidence(list(map(_score, update.prompt_scores)), steps))


def _score(scored: Scored) -> Score:
    if not scored.alternatives:
        return Score(scored.logprob, None)
    pairs = np.array([*scored.alternatives.items()], [("token", "<i4"), ("logprob", "<f4")])
    return Score(scored.logprob, f"sha256:{hashlib.sha256(pairs.tobytes()).hexdigest()}")
