"""A step's work as rows of one width, and the few shapes that it is padded to."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from greta.intents import Phase
from greta.llm.engine.request import Request
from greta.llm.layers.state import DECODE_ROWS, PAGE_SIZE
from greta.llm.model import Model

_NARROW, _WIDE = 32, 128  # tokens in a row of prefill
_NARROWEST = 4  # for an encoder, whose texts are mostly a sentence long
_COLUMNS = 256  # of the smallest page table


class Row(NamedTuple):
    """A request's tokens from `start` up to `stop`.

    A layer stores every row's keys before it attends, so one sequence may take several rows.
    """

    request: Request
    start: int
    stop: int
    draws: bool = False  # whether its last logits give the request's next token
    attempt: int = 0  # the request's, when the row was booked
    slots: tuple[int, int] = (-1, -1)  # from which and into which its recurrent state goes
    draft: int | None = None  # its token, if that is a guess at what the row before draws


class StepShape(NamedTuple):
    """Each shape has a graph."""

    phase: Phase
    rows: int
    width: int
    columns: int  # of the page table. Attention's scratch memory grows with it.
    last_only: bool = False  # Only the final state of each row's last token is read.


class Batch(NamedTuple):
    shape: StepShape
    rows: Sequence[Row]

    @property
    def drafts(self) -> int:
        return sum(row.draft is not None for row in self.rows)


def bucket(count: int, most: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    power = 1 << (count - 1).bit_length()
    return min(most, 3 * power // 4 if 4 * count <= 3 * power else power)


class Shapes:
    """No shape has any bearing on the bits."""

    def __init__(self, model: Model, sequences: int, chunk: int, context_pages: int) -> None:
        self.causal = causal = model.config.causal  # Otherwise a prompt runs in one step.
        self._last_only = model.config.generates and not model.gives_states
        if not causal:
            chunk = max(chunk, context_pages * PAGE_SIZE)
        self.sequences, self._chunk, self._context_pages = sequences, chunk, context_pages
        # A device that takes short chunks is one where padding costs the most.
        narrow = _NARROW if chunk > 4 * _WIDE else _NARROW // 2
        narrow = narrow if causal else _NARROWEST
        self.narrow, self._wide = min(narrow, chunk), min(_WIDE, chunk)
        self.prefill_rows = chunk // self.narrow
        self.decode_rows = max(sequences, DECODE_ROWS)

    def padded(self, rows: int) -> int:
        """The rows of the decode step that holds that many."""
        return bucket(rows, self.sequences if rows <= self.sequences else self.decode_rows)

    def decode(self, rows: Sequence[Row]) -> Batch:
        return Batch(StepShape("decode", self.padded(len(rows)), 1, self._columns(rows)), rows)

    def prefill(self, spans: Sequence[Row]) -> Batch:
        """Wide rows suit attention, and are taken unless narrow ones save a fifth of the work."""
        columns = self._columns(spans)
        last_only = self._last_only and all(span.request.read >= span.stop - 1 for span in spans)

        def cut(width: int) -> Batch:
            rows = [
                span._replace(start=at, stop=stop, draws=span.draws and stop == span.stop)
                for span in spans
                for at, stop in pairwise([*range(span.start, span.stop, width), span.stop])
            ]
            size = bucket(len(rows), self._chunk // width)
            return Batch(StepShape("prefill", size, width, columns, last_only), rows)

        narrow, wide = cut(self.narrow), cut(self._wide)
        thrifty = 4 * wide.shape.rows * self._wide <= 5 * narrow.shape.rows * self.narrow
        return wide if thrifty and len(wide.rows) <= wide.shape.rows else narrow

    def usual(self) -> Iterator[StepShape]:
        """Every shape with the smallest page table."""
        columns = self._columns(())
        for rows in sorted({self.padded(n + 1) for n in range(self.decode_rows * self.causal)}):
            yield StepShape("decode", rows, 1, columns)
        for width in (self.narrow, self._wide):
            most = self._chunk // width
            for rows in sorted({bucket(n + 1, most) for n in range(most)}):
                yield StepShape("prefill", rows, width, columns, self._last_only)

    def _columns(self, rows: Sequence[Row]) -> int:
        columns, needed = _COLUMNS, max((len(row.request.seated.pages) for row in rows), default=0)
        while columns < needed:
            columns *= 4
        return min(columns, self._context_pages)
