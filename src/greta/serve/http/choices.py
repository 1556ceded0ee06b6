"""A job's updates, as an entry of `choices`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from greta.llm.engine import Job, Scored, Update
from greta.llm.tokenizer import Detokenizer, Tokenizer
from greta.serve.http.tools import CallFinder

_IMPOSSIBLE = -9999.0  # JSON has no infinity.


class Choice(ABC):
    def __init__(self, job: Job, tokenizer: Tokenizer | None) -> None:
        self.job, self._tokenizer = job, tokenizer

    @abstractmethod
    def pieces(self, update: Update) -> list[dict[str, Any]]:
        """For a stream: an entry for each chunk that is due."""

    @abstractmethod
    def whole(self, update: Update) -> dict[str, Any]:
        """From all updates, joined."""

    def _spell(self, token: int) -> tuple[str, bytes]:
        data = self._tokenizer.token_bytes(token) if self._tokenizer else b""
        try:
            return data.decode() or f"token_id:{token}", data
        except UnicodeDecodeError:  # a part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


class TextChoice(Choice):
    """Of /v1/completions. `prompt` is the text that the client sent, if it sent one."""

    def __init__(
        self, job: Job, tokenizer: Tokenizer | None, prompt: str | None, echo: bool
    ) -> None:
        super().__init__(job, tokenizer)
        self._echo = echo
        self._prompt_scores: list[Scored] = []
        self._detokenizer = tokenizer and Detokenizer(tokenizer, job.prompt)
        spelt = [""] * len(job.prompt)
        if tokenizer and (echo or job.sampling.logprobs):
            spelt = list(map(Detokenizer(tokenizer, [], controls=True).push, job.prompt))
            if prompt is not None and not prompt.startswith(spelt[0]):
                spelt[0] = ""  # a start token that the tokenizer has added
        self._prompt = "".join(spelt) if prompt is None else prompt
        self._prompt_offsets = [0, *accumulate(map(len, spelt[:-1]))]
        self._offset = len(self._prompt)

    def pieces(self, update: Update) -> list[dict[str, Any]]:
        if update.tokens or update.outcome:
            return [self.whole(update)]
        self._prompt_scores += update.prompt_scores
        return []

    def whole(self, update: Update) -> dict[str, Any]:
        echo, self._echo = self._echo, False
        logprobs = None
        if self.job.sampling.logprobs:
            tokens, offsets = list(update.tokens), list(map(self._advance, update.tokens))
            scores: list[Scored | None] = list(update.scores)
            if echo:
                tokens, offsets = self.job.prompt + tokens, self._prompt_offsets + offsets
                scores = [None, *self._prompt_scores, *update.prompt_scores, *scores]
            logprobs = {
                "tokens": [self._spell(token)[0] for token in tokens],
                "token_logprobs": [s and max(s.logprob, _IMPOSSIBLE) for s in scores],
                "top_logprobs": [
                    s and self._top(t, s) for t, s in zip(tokens, scores, strict=True)
                ],
                "text_offset": offsets,
            }
        text = self._prompt + update.text if echo else update.text
        return {"text": text, "logprobs": logprobs, "finish_reason": update.outcome}

    def _advance(self, token: int) -> int:
        offset = self._offset
        self._offset += len(self._detokenizer.push(token)) if self._detokenizer else 0
        return offset

    def _top(self, token: int, score: Scored) -> dict[str, float]:
        """The token itself is always among them. Of two with one spelling, the likelier stays."""
        top: dict[str, float] = {}
        for other, logprob in (score.alternatives | {token: score.logprob}).items():
            top.setdefault(self._spell(other)[0], max(logprob, _IMPOSSIBLE))
        return top


class ChatChoice(Choice):
    """Of /v1/chat/completions. `tools` are the names that the answer may call."""

    def __init__(self, job: Job, tokenizer: Tokenizer, tools: Sequence[str], several: bool) -> None:
        super().__init__(job, tokenizer)
        self._finder = CallFinder(tools) if tools else None
        self._most_calls = None if several else 1
        self._begun = False

    def pieces(self, update: Update) -> list[dict[str, Any]]:
        """As OpenAI sends them: the role, then text and calls, then the reason, each by itself."""

        def piece(delta: object, logprobs: object = None, reason: object = None) -> dict[str, Any]:
            return {"delta": delta, "logprobs": logprobs, "finish_reason": reason}

        text, calls, reason = self._split(update)
        pieces = [] if self._begun else [piece({"role": "assistant", "content": ""})]
        self._begun = True
        if text or update.scores:
            pieces.append(piece({"content": text}, self._logprobs(update)))
        pieces += [piece({"tool_calls": [{"index": i, **call}]}) for i, call in enumerate(calls)]
        return [*pieces, piece({}, reason=reason)] if reason else pieces

    def whole(self, update: Update) -> dict[str, Any]:
        text, calls, reason = self._split(update)
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if calls:
            message |= {"content": text or None, "tool_calls": calls}
        return {"message": message, "logprobs": self._logprobs(update), "finish_reason": reason}

    def _split(self, update: Update) -> tuple[str, list[dict[str, Any]], object]:
        if not self._finder:
            return update.text, [], update.outcome
        text = self._finder.push(update.text)
        rest, calls = self._finder.finish() if update.outcome else ("", [])
        reason = "tool_calls" if calls and update.outcome == "stop" else update.outcome
        return text + rest, calls[: self._most_calls], reason

    def _logprobs(self, update: Update) -> dict[str, Any] | None:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            spelling, data = self._spell(token)
            return {"token": spelling, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

        if not self.job.sampling.logprobs:
            return None
        content = [
            entry(token, own) | {"top_logprobs": [entry(*pair) for pair in others.items()]}
            for token, (own, others) in zip(update.tokens, update.scores, strict=True)
        ]
        return {"content": content, "refusal": None}
