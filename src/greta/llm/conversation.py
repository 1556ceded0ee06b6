"""A chat that remembers its turns."""

from collections.abc import Callable, Iterator
from typing import Any

from greta.llm.client import Client


class Conversation:
    def __init__(
        self, llm: Client, system: str | None, notify: Callable[[str], None], **sampling: Any
    ) -> None:
        self._llm, self._notify, self._sampling = llm, notify, sampling
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

    def reply(self, text: str) -> Iterator[str]:
        """The answer, piece by piece. It stays in the history even if it is cut short."""
        if not self._system and not self._llm._text.can_chat:  # A base model just continues.
            yield from self._llm.stream(text, **self._sampling)
            return
        question = {"role": "user", "content": text}
        turns = self._fitted([*self._turns, question])
        pieces = self._llm.stream(self._system + turns, **self._sampling)
        if len(turns) <= len(self._turns):
            self._notify("The context is full, so the oldest turns are forgotten.")
        answer = {"role": "assistant", "content": ""}
        self._turns = [*turns, answer]
        try:
            for piece in pieces:
                answer["content"] += piece
                yield piece
        finally:
            pieces.close()

    def _fitted(self, turns: list[dict[str, str]]) -> list[dict[str, str]]:
        """The latest turns that leave an eighth of the context for the answer."""
        most = self._llm.context * 7 // 8
        while len(turns) > 1 and len(self._llm._text.encode_chat(self._system + turns)) > most:
            turns = turns[2:]
        return turns
