"""A step's batch as rows of equal width, and the buckets that it is padded to."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from greta.intents import Phase
from greta.llm.engine.request import Request
from greta.llm.layers.state import DECODE_ROWS, PAGE_SIZE
from greta.llm.model import Model

_NARROW, _WIDE = 32, 128  # the two widths of a prefill row, in tokens
_NARROWEST = 4  # for an encoder, whose texts are mostly a sentence long
_COLUMNS = 256  # the width of the smallest page table, in pages


class Row(NamedTuple):
    """A request's tokens from `start` up to `stop`.

    A layer stores every row's keys before it attends, so one sequence may take several rows.
    """

    request: Request
    start: int
    stop: int
    draws: bool = False  # whether the request's next token is sampled from its last logits
    attempt: int = 0  # `Request.attempt` at the time when the row was scheduled
    # The slots that its recurrent state is read from and written to.
    slots: tuple[int, int] = (-1, -1)
    draft: int | None = None  # its token, if that is a draft of what the previous row samples


class StepShape(NamedTuple):
    """The padded size of a batch. One graph is captured for each shape."""

    phase: Phase
    rows: int
    width: int
    columns: int  # the page table's width; attention's scratch memory grows with it
    last_only: bool = False  # Only each row's last token needs its final hidden state.


class Batch(NamedTuple):
    shape: StepShape
    rows: Sequence[Row]

    @property
    def drafts(self) -> int:
        return sum(row.draft is not None for row in self.rows)


def bucket(count: int, most: int) -> int:
    """Round `count` up to one of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, capped at `most`."""
    power = 1 << (count - 1).bit_length()
    return min(most, 3 * power // 4 if 4 * count <= 3 * power else power)


class Shapes:
    """Pads batches to a few graph shapes. The choice of shape never changes a result's bits."""

    def __init__(self, model: Model, sequences: int, chunk: int, context_pages: int) -> None:
        self.causal = causal = model.config.causal  # An encoder must run a prompt in one step.
        self._last_only = model.config.generates and not model.gives_states
        if not causal:
            chunk = max(chunk, context_pages * PAGE_SIZE)
        self.sequences, self._chunk, self._context_pages = sequences, chunk, context_pages
        # Small prefill chunks imply a slow device, where padding costs the most.
        narrow = _NARROW if chunk > 4 * _WIDE else _NARROW // 2
        narrow = narrow if causal else _NARROWEST
        self.narrow, self._wide = min(narrow, chunk), min(_WIDE, chunk)
        self.prefill_rows = chunk // self.narrow
        self.decode_rows = max(sequences, DECODE_ROWS)

    def padded(self, rows: int) -> int:
        """The padded number of rows of a decode step."""
        return bucket(rows, self.sequences if rows <= self.sequences else self.decode_rows)

    def decode(self, rows: Sequence[Row]) -> Batch:
        return Batch(StepShape("decode", self.padded(len(rows)), 1, self._columns(rows)), rows)

    def prefill(self, spans: Sequence[Row]) -> Batch:
        """Cut spans into rows. Wide rows suit attention, and are used unless narrow ones save a
        fifth of the padded tokens."""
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
        """The shapes to capture at warm-up: those with the smallest page table."""
        columns = self._columns(())
        for rows in sorted({self.padded(n + 1) for n in range(self.decode_rows * self.causal)}):
            yield StepShape("decode", rows, 1, columns)
        for width in (self.narrow, self._wide):
            most = self._chunk // width
            for rows in sorted({bucket(n + 1, most) for n in range(most)}):
                yield StepShape("prefill", rows, width, columns, self._last_only)

    def _columns(self, rows: Sequence[Row]) -> int:
        columns, needed = (
            _COLUMNS,
            max((len(row.request.allocated.pages) for row in rows), default=0),
        )
        while columns < needed:
            columns *= 4
        return min(columns, self._context_pages)
