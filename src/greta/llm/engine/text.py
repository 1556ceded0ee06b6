"""Incremental detokenization of an answer, up to its first stop string."""

from collections.abc import Sequence
from itertools import compress

from greta.llm.engine.job import Job
from greta.llm.tokenizer import Detokenizer, Tokenizer


class Text:
    """Detokenizes an answer, and holds back text that could be the start of a stop string.

    Control tokens are left out of the text, except the markers of the job's format. A stop string
    still matches a hidden control token if it contains that token's spelling.
    """

    def __init__(self, tokenizer: Tokenizer, job: Job) -> None:
        format, sampling = job.format, job.sampling
        marks = tokenizer.controls_in(format.marks) if format else frozenset()
        ends = format.dialect.ends if format and not sampling.ignore_eos else ()
        self._stops: Sequence[str] = (*sampling.stop, *ends)
        hidden = tokenizer.controls_in(*self._stops) - marks if self._stops else ()
        self._hidden = {token: tokenizer.controls[token] for token in hidden}
        self.detokenizer = Detokenizer(tokenizer, job.prompt, marks)
        self._held = ""
        self._shown: list[bool] = []  # whether each held character belongs in the output
        self.stop: str | None = None  # the stop string that ended the text

    def push(self, token: int) -> str:
        if token in self._hidden:
            return self._release(self._hidden[token], shown=False)
        piece = self.detokenizer.push(token)
        return self._release(piece) if self._stops else piece

    def flush(self) -> str:
        return "" if self.stop else self._release(self.detokenizer.flush(), final=True)

    def _release(self, piece: str, shown: bool = True, final: bool = False) -> str:
        text = self._held + piece
        self._shown += [shown] * len(piece)
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            cut, self.stop = min(found)
        else:
            cut = len(text) if final else min(_unfinished(text, stop) for stop in self._stops)
        released = "".join(compress(text[:cut], self._shown))
        self._held, self._shown = text[cut:], self._shown[cut:]
        return released


def _unfinished(text: str, marker: str) -> int:
    """The start of the longest suffix of `text` that is a prefix of `marker`, or `len(text)`."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
