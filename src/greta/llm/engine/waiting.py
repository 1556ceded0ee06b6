"""The scheduler's waiting queue."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import chain

from greta.llm.engine.request import Request


class Waiting:
    """A FIFO queue for each owner, which is one call or HTTP request with all of its sequences."""

    def __init__(self) -> None:
        self._lines: dict[int, deque[Request]] = {}
        # How many of one owner's sequences may run with a grammar. A step waits for all the masks.
        self.most_constrained: float = math.inf

    def __len__(self) -> int:
        return sum(map(len, self._lines.copy().values()))

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(self._lines.values())

    def add(self, request: Request, first: bool = False) -> None:
        line = self._lines.setdefault(request.owner, deque())
        line.appendleft(request) if first else line.append(request)

    def take(self, head: Request) -> None:
        line = self._lines[head.owner]
        line.popleft()
        if not line:
            del self._lines[head.owner]

    def heads(self, running: Sequence[Request]) -> list[Request]:
        """The head of each owner's queue, ordered by fewest running sequences and then by age."""
        if not self._lines:
            return []
        active = Counter(request.owner for request in running)
        heads = (self._lines[o][0] for o in sorted(self._lines, key=lambda o: (active[o], o)))
        return [
            r for r in heads if not r.job.has_grammar or active[r.owner] < self.most_constrained
        ]

    def drop_ended(self) -> None:
        kept = [request for request in self if not request.outcome]
        self._lines = {}
        for request in kept:
            self.add(request)
