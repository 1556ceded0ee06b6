"""From a request's body to its jobs. This tokenizes, so it runs off the event loop."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from greta.errors import ModelError
from greta.llm.client import ContextExceeded, Prompter
from greta.serve.http import bodies
from greta.serve.http.bodies import (
    AllowedTools,
    Body,
    ChatBody,
    CompletionBody,
    Function,
    Tool,
    unsupported,
)
from greta.serve.http.choices import ChatChoice, Choice, TextChoice
from greta.serve.http.errors import Refusal
from greta.serve.http.messages import Template, turns_of
from greta.serve.http.tools import placed, schema_of_arguments, schema_of_calls


@dataclass(frozen=True)
class Task:
    body: Body
    choices: Sequence[Choice]
    prompt_tokens: int
    object: str  # OpenAI's name for the answer, or for a chunk of it
    id: str
    created: int = field(default_factory=lambda: int(time.time()))


class Reader:
    """`most` is how many sequences one request may ask for."""

    def __init__(self, prompter: Prompter, most: int) -> None:
        self._prompter, self._most = prompter, most
        tokenizer = prompter.tokenizer
        self._template = Template(tokenizer) if tokenizer and tokenizer.can_chat else None
        sizes = (
            (len(tokenizer.token_bytes(i)) for i in range(prompter.vocabulary)) if tokenizer else ()
        )
        self._longest_token = max(sizes, default=0)

    def completion(self, data: bytes) -> Task:
        body = bodies.parse(CompletionBody, data)
        if body.suffix:
            unsupported("suffix", "put the model's fill-in-the-middle tokens in the prompt")
        prompts, scored = body.prompts(), body.logprobs is not None
        self._check_count(len(prompts) * body.n)
        sampling = body.sampling(
            json_schema=placed(body.response_format.required()),
            logprobs=scored,
            top_logprobs=body.logprobs or 0,
            prompt_logprobs=scored and body.echo,
        )
        choices = []
        for prompt in prompts:
            text = prompt if isinstance(prompt, str) else None
            self._check_length(len(text or ""))
            try:
                job = self._prompter.job(prompt, sampling)
            except ModelError as error:  # It has no tokenizer.
                raise Refusal(400, str(error), param="prompt") from None
            choices += [
                TextChoice(job._replace(choice=i), self._prompter.tokenizer, text, body.echo)
                for i in range(body.n)
            ]
        tokens = sum(len(choice.job.prompt) for choice in choices[:: body.n])
        return Task(body, choices, tokens, "text_completion", f"cmpl-{secrets.token_hex(12)}")

    def chat(self, data: bytes) -> Task:
        body = bodies.parse(ChatBody, data)
        if body.echo:
            unsupported("echo", "/v1/completions has it")
        if body.functions:
            unsupported("functions", "send them as tools")
        self._check_count(body.n)
        callable, forced = _callable(body)
        schema = placed(body.response_format.required())
        if forced or (callable and schema is not None):
            schema = schema_of_calls(callable, None if forced else schema)
        sampling = body.sampling(
            json_schema=schema, logprobs=body.logprobs, top_logprobs=body.top_logprobs
        )
        job = self._prompter.job(self._encode(body), sampling)._replace(
            controls=bool(callable),
            calls={f.name: schema_of_arguments(f) for f in callable if f.strict},
        )
        names, tokenizer = [function.name for function in callable], self._prompter.text
        choices = [
            ChatChoice(job._replace(choice=i), tokenizer, names, body.parallel_tool_calls)
            for i in range(body.n)
        ]
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return Task(body, choices, len(job.prompt), kind, f"chatcmpl-{secrets.token_hex(12)}")

    def _encode(self, body: ChatBody) -> list[int]:
        if self._template is None:
            raise Refusal(400, f"{self._prompter.name} has no chat template; use /v1/completions")
        if taken := body.chat_template_kwargs.keys() & {"self", "messages", "tools"}:
            unsupported(f"chat_template_kwargs.{min(taken)}", "the server sets it")
        turns = turns_of(body.messages)
        self._check_length(sum(len(turn["content"]) for turn in turns))
        tools: list[Any] = (
            [] if body.tool_choice == "none" else [t.model_dump() for t in body.tools]
        )
        try:
            return self._template.encode(turns, tools, body.chat_template_kwargs)
        except ModelError as error:  # Templates fail on messages that they did not foresee.
            raise Refusal(400, str(error), param="messages") from None

    def _check_count(self, sequences: int) -> None:
        if sequences > self._most:
            raise Refusal(
                400,
                f"the request asks for {sequences} answers, but a worker's batch and queue hold "
                f"{self._most}; split it",
                "too_many_sequences",
            )

    def _check_length(self, characters: int) -> None:
        """Text that cannot fit however it is cut is not worth the seconds of tokenizing it."""
        context = self._prompter.context
        if self._longest_token and characters > context * self._longest_token:
            raise ContextExceeded(
                f"the prompt has {characters} characters, which is more than the context of "
                f"{context} tokens can hold; shorten it, or ask for a larger context"
            )


def _callable(body: ChatBody) -> tuple[list[Function], bool]:
    """The functions that the answer may call, and whether it must."""
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if choice == "none":
        return [], False
    if isinstance(choice, AllowedTools):
        named, forced = choice.allowed_tools.tools, choice.allowed_tools.mode == "required"
    elif isinstance(choice, Tool):
        named, forced = [choice], True
    else:
        named, forced = body.tools, choice in ("required", "any")
    names = {tool.function.name for tool in named}
    if (absent := names - {function.name for function in functions}) or (forced and not names):
        wanted = min(absent, default="a call")
        problem = f"tool_choice asks for {wanted:.80}, but tools has no such function"
        raise Refusal(400, problem, param="tool_choice")
    return [function for function in functions if function.name in names], forced
