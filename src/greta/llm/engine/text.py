"""An answer's text, up to its first stop string."""

from collections.abc import Sequence

from greta.llm.tokenizer import Detokenizer


class Text:
    """Whatever may yet turn out to begin a stop string is held back."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str]) -> None:
        self._detokenizer, self._stops = detokenizer, stops
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        piece = self._detokenizer.push(token)
        return self._release(piece, final=False) if self._stops else piece

    def flush(self) -> str:
        return "" if self.stopped else self._release(self._detokenizer.flush(), final=True)

    def _release(self, piece: str, final: bool) -> str:
        text = self._held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        cut = len(text) if final else min(unfinished(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]


def unfinished(text: str, marker: str) -> int:
    """Where the longest end of `text` that begins `marker` starts. With none, the text's length."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
