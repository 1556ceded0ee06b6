"""Prompts in and completions out, wherever the engine runs."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from greta.dtypes import Array
from greta.errors import InvalidArgument
from greta.llm.chat import Chat, Mode, reader_of
from greta.llm.dialects import Message
from greta.llm.engine import Job, Sampling, Update
from greta.llm.engine.job import check_range
from greta.llm.progress import Progress
from greta.llm.prompter import Prompter
from greta.llm.tokenizer import Messages

Prompt: TypeAlias = str | Sequence[int]

# The options of a chat, and the fields of `Chat` that they set.
_CHAT_OPTIONS = {
    "tools": "tools",
    "parallel_tool_calls": "parallel",
    "chat_template_kwargs": "variables",
    "reasoning_effort": "effort",
    "continue_final_message": "continues",
}


@dataclass(frozen=True)
class Completion:
    """Log probabilities are there if asked for, and are those of the model's own logits.

    The answer to a chat is split into `reasoning`, `content` and `tool_calls`. Of any other
    prompt, `content` is the text.
    """

    text: str  # with the marks of reasoning and calls, but no stop string; empty with no tokenizer
    token_ids: list[int]  # with the stop token, or those of the stop string
    logprobs: list[float] | None  # one for each token
    finish_reason: Literal["stop", "length", "tool_calls"]
    top_logprobs: list[dict[int, float]] | None = None  # for each token, the likeliest by id
    prompt_logprobs: list[float] | None = None  # from the prompt's second token on
    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in the form of a chat message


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

        Except in `stream`, `seed` may be a list with one for each prompt, and `n` asks for that
        many answers to each, which follow one another in the result.
        """
        listed, n = _listed(prompts), sampling.pop("n", None)
        pairs = zip(listed, _samplings(sampling, len(listed)), strict=True)
        return self._complete([self._prompter.job(*pair) for pair in pairs], n)

    def chat(self, messages: Messages | Sequence[Messages], **sampling: Any) -> Any:
        """The assistant's next turn, for messages such as {"role": "user", "content": "Hello"}.

        The result is a `Completion`; for a list of chats, or with `n`, a list of them. Beside the
        options of `generate`, it takes these as the server does: `tools`, `tool_choice` (which may
        also be a tool's name), `parallel_tool_calls`, `chat_template_kwargs`, `reasoning_effort`
        and `continue_final_message`.
        """
        is_batch = isinstance(messages, list | tuple) and any(
            isinstance(first, list | tuple) for first in messages[:1]
        )
        listed: Any = messages if is_batch else [messages]
        options, n = _take_chat_options(sampling), sampling.pop("n", None)
        jobs = [
            Chat(messages=one, **options).job(self._prompter, own)
            for one, own in zip(listed, _samplings(sampling, len(listed)), strict=True)
        ]
        completions = self._complete(jobs, n)
        return completions if is_batch or n is not None else completions[0]

    def stream(self, prompt: Prompt | Messages, **sampling: Any) -> Generator[str, None, None]:
        """The text of `generate` or `chat`, piece by piece. Closing the iterator stops the work."""
        self._prompter.text  # noqa: B018  (It raises if there is no tokenizer.)
        if isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt):
            chat = Chat(messages=prompt, **_take_chat_options(sampling))
            job = chat.job(self._prompter, Sampling.of(sampling))
        else:
            job = self._prompter.job(prompt, Sampling.of(sampling))
        return _pieces(self._run([job]))

    def score(self, prompt_ids: Any, answer_ids: Any) -> Any:
        """The log probability of each token of an answer, with the bits that generating it gave.

        `prompt_logprobs` over both texts is faster, but takes prefill's order of sums. For a list
        of prompts and one of answers, the result has a list for each.
        """
        prompts, is_batch = _listed(prompt_ids), _is_batch(prompt_ids)
        answers = answer_ids.tolist() if isinstance(answer_ids, np.ndarray) else answer_ids
        answers = answers if is_batch else [answers]
        if not isinstance(answers, list | tuple) or len(answers) != len(prompts):
            raise InvalidArgument(
                f"there are {len(prompts)} prompts; give a list of as many answers"
            )
        jobs = list(map(self._prompter.scoring_job, prompts, answers))
        scores = [[each.logprob for each in whole.prompt_scores] for whole in self._gather(jobs)]
        return scores if is_batch else scores[0]

    def embed(self, texts: Prompt | Sequence[Prompt]) -> Array:
        """Float32 [texts, dim], pooled as the checkpoint says. A text may be its token ids.

        A row has the same bits in any batch. A text that is longer than the context is refused.
        """
        jobs = [self._prompter.embedding_job(text) for text in _listed(texts)]
        rows = [whole.embedding for whole in self._gather(jobs)]
        return np.array(rows, np.float32).reshape(len(jobs), self._prompter.config.hidden)

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` gives a text, the model's start token included."""
        return self._prompter.text.encode(text)

    def _complete(self, prompts: Sequence[Job], n: int | None) -> list[Completion]:
        check_range("n", n := 1 if n is None else n, 1, whole=True)
        jobs = [job._replace(choice=choice) for job in prompts for choice in range(n)]
        return list(map(_completion, jobs, self._gather(jobs)))

    def _gather(self, jobs: Sequence[Job]) -> list[Update]:
        parts: list[list[Update]] = [[] for _ in jobs]
        with closing(self._run(jobs)) as updates, Progress(len(jobs)) as progress:
            for index, update in updates:
                parts[index].append(update)
                if update.outcome:
                    parts[index] = [Update.joined(parts[index])]
                progress.advance(len(update.tokens), finished=update.outcome is not None)
        return [whole for (whole,) in parts]


def _is_batch(prompts: Any) -> bool:
    if isinstance(prompts, np.ndarray):
        prompts = prompts.tolist()
    is_list = isinstance(prompts, list | tuple)
    return is_list and not any(isinstance(first, Integral) for first in prompts[:1])


def _listed(prompts: Any) -> Sequence[Any]:
    listed = prompts.tolist() if isinstance(prompts, np.ndarray) else prompts
    return listed if _is_batch(listed) else [listed]


def _samplings(options: Mapping[str, Any], prompts: int) -> list[Sampling]:
    seeds = options.get("seed")
    if not isinstance(seeds, list | tuple | range | np.ndarray) or not np.ndim(seeds):
        return [Sampling.of(options)] * prompts
    if len(seeds) != prompts:
        raise InvalidArgument(f"there are {len(seeds)} seeds for {prompts} prompts; give one each")
    return [Sampling.of({**options, "seed": seed}) for seed in seeds]


def _take_chat_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the chat options from `options`, and return them as fields of `Chat`."""
    given = {field: options.pop(name, None) for name, field in _CHAT_OPTIONS.items()}
    fields = {name: value for name, value in given.items() if value is not None}
    match options.pop("tool_choice", None):
        case None:
            pass
        case str(mode) if mode in get_args(Mode):
            fields["mode"] = mode
        case "any":  # Mistral's word
            fields["mode"] = "required"
        case str(name) | {"function": {"name": str(name)}}:
            fields |= {"mode": "required", "allowed": [name]}
        case other:
            raise InvalidArgument(
                f"tool_choice is {other!r:.80}, but must be none, auto, required or a tool's name"
            )
    # Unless reasoning is asked for, the text of an answer with a schema is JSON alone.
    variables = fields.get("variables")
    asked = "effort" in fields or (
        isinstance(variables, Mapping) and variables.get("enable_thinking")
    )
    return fields | {"reasons_before_json": bool(asked)}


def _pieces(updates: Generator[tuple[int, Update], None, None]) -> Generator[str, None, None]:
    with closing(updates):
        yield from (update.text for _, update in updates if update.text)


def _completion(job: Job, whole: Update) -> Completion:
    sampling, message = job.sampling, Message.of(reader_of(job).push(whole.text, last=True))
    return Completion(
        whole.text,
        list(whole.tokens),
        [score.logprob for score in whole.scores] if sampling.logprobs else None,
        "length" if whole.outcome != "stop" else "tool_calls" if message.calls else "stop",
        [score.alternatives for score in whole.scores] if sampling.top_logprobs else None,
        [score.logprob for score in whole.prompt_scores] if sampling.prompt_logprobs else None,
        message.reasoning,
        message.content,
        [call.as_dict(parsed=True) for call in message.calls],
    )
