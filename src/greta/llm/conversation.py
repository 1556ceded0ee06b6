"""A chat that remembers its turns."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import NamedTuple

from greta.llm.chat import Chat, reader_of
from greta.llm.client import Client
from greta.llm.dialects import Part
from greta.llm.engine import Job, Sampling

_KEYS = {"reasoning": "reasoning_content", "content": "content"}


class Speed(NamedTuple):
    prompt_tokens: int
    first_token_seconds: float
    tokens: int
    later_seconds: float  # from the first token to the last


class Conversation:
    def __init__(
        self,
        llm: Client,
        system: str | None,
        notify: Callable[[str], None],
        sampling: Sampling,
        thinking: bool | None = None,
    ) -> None:
        self._llm, self._notify, self._sampling, self._thinking = llm, notify, sampling, thinking
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        self.speed: Speed | None = None  # of the last answer

    def clear(self) -> None:
        """Forget all but the system message."""
        self._turns = []

    def reply(self, text: str) -> Iterator[Part]:
        """Stream the reply's reasoning and content. An interrupted reply stays in the history."""
        prompter = self._llm._prompter
        prompter.check_generates()
        if not self._system and not prompter.text.can_chat:  # A base model just continues.
            yield from self._answer(prompter.job(text, self._sampling))
            return
        turns = self._fitted([*self._turns, {"role": "user", "content": text}])
        job = self._chat(turns).job(prompter, self._sampling)
        if len(turns) <= len(self._turns):
            self._notify("The context is full, so the oldest turns are forgotten.")
        answer = {"role": "assistant", "content": ""}
        self._turns = [*turns, answer]
        with closing(self._answer(job)) as parts:
            for part in parts:
                answer[_KEYS[part.kind]] = answer.get(_KEYS[part.kind], "") + part.text
                yield part

    def _answer(self, job: Job) -> Generator[Part, None, None]:
        reader, began, first, tokens = reader_of(job), time.perf_counter(), 0.0, 0
        self.speed = None
        with closing(self._llm._run([job])) as updates:
            for _, update in updates:
                now, tokens = time.perf_counter(), tokens + len(update.tokens)
                first = first or now
                self.speed = Speed(len(job.prompt), first - began, tokens, now - first)
                yield from reader.push(update.text, last=update.outcome is not None)

    def _chat(self, turns: list[dict[str, str]]) -> Chat:
        return Chat(messages=self._system + turns, thinking=self._thinking)

    def _fitted(self, turns: list[dict[str, str]]) -> list[dict[str, str]]:
        """The latest turns that leave an eighth of the context for the answer."""
        most = self._llm.context * 7 // 8
        while len(turns) > 1 and len(self._chat(turns).prompt(self._llm._prompter)[0]) > most:
            turns = turns[2:]
        return turns
