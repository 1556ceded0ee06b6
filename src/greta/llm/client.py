"""Prompts in and completions out, wherever the engine runs."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, TypeAlias

import numpy as np

from greta.errors import InvalidArgument, ModelError
from greta.llm.engine import Job, Sampling, Update
from greta.llm.progress import Progress
from greta.llm.tokenizer import Messages, Tokenizer

Prompt: TypeAlias = str | Sequence[int]


class ContextExceeded(InvalidArgument):
    """A prompt does not fit."""


@dataclass(frozen=True)
class Completion:
    """Log probabilities are there if asked for, and are those of the model's own logits."""

    text: str  # without its stop string; empty if the model has no tokenizer
    token_ids: list[int]  # with the stop token, or those of the stop string
    logprobs: list[float] | None  # one a token
    finish_reason: Literal["stop", "length"]
    top_logprobs: list[dict[int, float]] | None = None  # for each token, the likeliest by id
    prompt_logprobs: list[float] | None = None  # from the prompt's second token on


@dataclass(frozen=True)
class Prompter:
    """Makes jobs that a model can run."""

    name: str
    context: int
    vocabulary: int
    tokenizer: Tokenizer | None

    @property
    def text(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ModelError(f"{self.name} has no tokenizer.json, so it takes only token ids")
        return self.tokenizer

    def job(self, prompt: Any, sampling: Sampling) -> Job:
        ids = self.ids(prompt, room=sampling.max_tokens != 0)
        self._check_known(list(sampling.logit_bias), "logit_bias")
        if self.tokenizer is None and (sampling.stop or sampling.json_schema is not None):
            raise ModelError(f"{self.name} has no tokenizer, which stop and json_schema need")
        room = self.context - len(ids)
        limit = room if sampling.max_tokens is None else min(room, int(sampling.max_tokens))
        return Job(ids, sampling, limit)

    def ids(self, prompt: Any, room: int) -> list[int]:
        ids = self.text.encode(prompt) if isinstance(prompt, str) else prompt
        ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
        if not isinstance(ids, list | tuple | range) or not all(
            issubclass(kind, Integral) for kind in set(map(type, ids))
        ):
            raise InvalidArgument(
                f"a prompt is a text or a list of token ids, not {prompt!r:.80}; messages go to "
                "chat()"
            )
        if not ids:
            raise InvalidArgument("the prompt is empty; it needs at least one token")
        if len(ids) + room > self.context:
            raise ContextExceeded(
                f"the prompt has {len(ids)} tokens, but the context of {self.context} takes at "
                f"most {self.context - room}; shorten it, or ask for a larger context"
            )
        self._check_known(ids, "the prompt")
        return list(map(int, ids))

    def _check_known(self, ids: Sequence[int], where: str) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocabulary:
                raise InvalidArgument(
                    f"in {where}, token id {token} is outside the vocabulary of {self.vocabulary}"
                )


class Client(ABC):
    """What an LLM and a worker of a pool have in common."""

    _prompter: Prompter

    @abstractmethod
    def _run(self, jobs: Sequence[Job]) -> Generator[tuple[int, Update], None, None]:
        """Each update, with the index of its job. A job that fails raises."""

    @property
    def name(self) -> str:
        return self._prompter.name

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its answer."""
        return self._prompter.context

    def generate(self, prompts: Prompt | Sequence[Prompt], **sampling: Any) -> list[Completion]:
        """Continue each prompt, a text or a list of token ids. Several run as a batch.

        On a terminal, long work shows a progress bar. The options, here and for `chat` and
        `stream`, are:

        - `max_tokens` (by default as many as fit), `stop` (a text or several) and `ignore_eos`;
        - `temperature` (0, which is greedy), `top_k`, `top_p`, `min_p` and `seed` (0);
        - `presence_penalty`, `frequency_penalty`, `repetition_penalty` and `logit_bias`;
        - `json_schema`, which the answer will follow;
        - `logprobs`, `top_logprobs` and `prompt_logprobs`.
        """
        listed = prompts.tolist() if isinstance(prompts, np.ndarray) else prompts
        single = not isinstance(listed, list | tuple) or any(
            isinstance(p, Integral) for p in listed[:1]
        )
        return self._complete([listed] if single else listed, Sampling.of(sampling))

    def chat(self, messages: Messages, **sampling: Any) -> Completion:
        """The assistant's next turn, for messages such as {"role": "user", "content": "Hello"}."""
        return self._complete([self._text.encode_chat(messages)], Sampling.of(sampling))[0]

    def stream(self, prompt: Prompt | Messages, **sampling: Any) -> Generator[str, None, None]:
        """The text of `generate` or `chat`, piece by piece. Closing the iterator stops the work."""
        tokenizer = self._text
        is_chat = isinstance(prompt, list | tuple) and any(
            isinstance(item, Mapping) for item in prompt
        )
        ids = tokenizer.encode_chat(prompt) if is_chat else prompt  # type: ignore[arg-type]
        return _pieces(self._run([self._prompter.job(ids, Sampling.of(sampling))]))

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` gives a text, the model's start token included."""
        return self._text.encode(text)

    @property
    def _text(self) -> Tokenizer:
        return self._prompter.text

    def _complete(self, prompts: Any, sampling: Sampling) -> list[Completion]:
        jobs = [self._prompter.job(prompt, sampling) for prompt in prompts]
        parts: list[list[Update]] = [[] for _ in jobs]
        with closing(self._run(jobs)) as updates, Progress(len(jobs)) as progress:
            for index, update in updates:
                parts[index].append(update)
                if update.outcome:
                    parts[index] = [Update.joined(parts[index])]
                progress.advance(len(update.tokens), finished=update.outcome is not None)
        return [_completion(whole, sampling) for (whole,) in parts]


def _pieces(updates: Generator[tuple[int, Update], None, None]) -> Generator[str, None, None]:
    with closing(updates):
        yield from (update.text for _, update in updates if update.text)


def _completion(whole: Update, sampling: Sampling) -> Completion:
    return Completion(
        whole.text,
        list(whole.tokens),
        [score.logprob for score in whole.scores] if sampling.logprobs else None,
        "stop" if whole.outcome == "stop" else "length",
        [score.alternatives for score in whole.scores] if sampling.top_logprobs else None,
        [score.logprob for score in whole.prompt_scores] if sampling.prompt_logprobs else None,
    )
