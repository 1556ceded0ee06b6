"""Prompt look-up (n-gram) drafts: the tokens that followed an earlier match in the context."""

import sys
from bisect import bisect_right
from collections.abc import Mapping, Sequence

from greta.llm.engine.request import Request
from greta.llm.engine.speculation.guesses import Drafter, Guess, Quota

# A guess's kind is the index of the longest of these match lengths that it has reached.
_MATCHES = (1, 2, 3, 4, 6, 10, 16)


class Lookup(Drafter):
    sequences = 8
    priors = (0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.93)

    def __init__(self) -> None:
        self._texts: dict[Request, str] = {}  # one character per token, for `str.rfind`

    def guess(self, quotas: Mapping[Request, Quota]) -> dict[Request, list[Guess]]:
        return {request: self._continue(request, quota.most) for request, quota in quotas.items()}

    def watch(self, running: Sequence[Request]) -> None:
        for request in self._texts.keys() - running:
            del self._texts[request]

    def _continue(self, request: Request, count: int) -> list[Guess]:
        """Continue the latest of the longest matches, and repeat on reaching the end."""
        ids, text = request.ids, self._texts.get(request, "")
        text += "".join(chr(token % sys.maxunicode) for token in ids[len(text) :])
        self._texts[request] = text
        length, end = 0, len(text) - 1
        while length < _MATCHES[-1] and (at := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = at + length
        return [
            Guess(ids[end + i % (len(ids) - end)], bisect_right(_MATCHES, length + i) - 1)
            for i in range(count if length else 0)
        ]
