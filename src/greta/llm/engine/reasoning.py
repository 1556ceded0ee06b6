"""The thinking budget: a limit on the tokens of an answer's reasoning."""

from collections import deque

import numpy as np

from greta.dtypes import Array
from greta.llm.dialects import AnswerFormat, Reader
from greta.llm.tokenizer import Tokenizer


class ReasoningLimit:
    """At the limit, forces the mark that closes the reasoning (`</think>`), token by token.

    The limit covers the whole answer, so reasoning that opens again is closed within a token.
    """

    def __init__(self, format: AnswerFormat, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._reader, self._tokenizer = Reader(format), tokenizer
        self._left, self._words = format.reasoning_limit or 0, -(-vocabulary // 32)
        self._due: deque[int] = deque()

    def allowed(self) -> Array | None:
        """The next token's mask, if that token is forced."""
        if not self._due:
            return None
        mask = np.zeros(self._words, np.uint32)
        mask[self._due[0] // 32] = 1 << self._due[0] % 32
        return mask.view(np.int32)

    def push(self, text: str, within_character: bool) -> None:
        """Count one generated token, given the text that it added."""
        self._reader.push(text)
        span = self._reader.reasoning
        if self._due:
            self._due.popleft()
        elif span:
            self._left -= 1
            if self._left <= 0 and not within_character:
                self._due += self._tokenizer.encode_bare(span.close)
