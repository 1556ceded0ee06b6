"""An answer as a sequence of blocks, which is how the Responses and Messages APIs send it."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

from greta.llm.chat import reader_of
from greta.llm.dialects.parts import Part, joined
from greta.llm.engine import Job, Update
from greta.serve.http.task import Json, Task, event


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "content", "call"]
    name: str = ""  # of a call's function
    id: str = ""  # of a call
    pieces: list[str] = field(default_factory=list)
    broken: bool = False  # a call that was not completed

    @property
    def text(self) -> str:
        """The block's text, or a call's arguments."""
        return "".join(self.pieces)


class Blocks(Task):
    """Subclasses give the events of a block's start, growth and end. A response that is not
    streamed is built from the same blocks."""

    def __init__(self, job: Job, stream: bool, today: date | None) -> None:
        super().__init__([job], stream, today)
        self.blocks: list[Block] = []
        self.last = Update()  # the latest update, which has any outcome
        self.reasoning_tokens = 0
        self.reader = reader_of(job)
        self._open: Block | None = None

    @abstractmethod
    def started(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def stopped(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def result(self, blocks: Sequence[Block]) -> Json: ...

    def sent(self, data: Json) -> bytes:
        return event(data, named=True)

    def whole(self, updates: Sequence[Sequence[Update]]) -> Json:
        for _ in self._read(updates[0]):
            pass
        return self.result([block for block in self.blocks if not block.broken])

    def events(self, index: int, updates: Sequence[Update]) -> Iterator[bytes]:
        return map(self.sent, self._read(updates))

    def _read(self, updates: Sequence[Update]) -> Iterator[Json]:
        parts: list[Part] = []
        for self.last in updates:
            was_reasoning = self.reader.reasoning
            parts += self.reader.push(self.last.text, last=self.last.outcome is not None)
            if was_reasoning or self.reader.reasoning:
                self.reasoning_tokens += len(self.last.tokens)
        for part in joined(parts):
            yield from self._take(part)
        if self.last.outcome:
            yield from self._stop()

    def _take(self, part: Part) -> Iterator[Json]:
        kind, block = part.kind, self._open
        if kind == "complete" or kind == "broken":
            assert block
            block.broken = kind == "broken"
            yield from self._stop()
            return
        if kind != "arguments" and (block is None or block.kind != kind):
            yield from self._stop()
            block = self._open = Block(
                len(self.blocks), kind, part.text * (kind == "call"), part.id
            )
            self.blocks.append(block)
            yield from self.started(block)
        if block and kind != "call":
            block.pieces.append(part.text)
            yield from self.grown(block, part.text)

    def _stop(self) -> Iterator[Json]:
        block, self._open = self._open, None
        if block:
            yield from self.stopped(block)
