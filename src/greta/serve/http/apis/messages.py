"""Anthropic's /v1/messages, and /v1/messages/count_tokens."""

import json
from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any, Literal

from pydantic import Field

from greta.llm.chat import Chat, Effort, Mode
from greta.llm.engine import Job
from greta.serve.http.apis.blocks import Block, Blocks
from greta.serve.http.apis.choices import ResponseFormat
from greta.serve.http.bodies import (
    Function,
    Generating,
    Listed,
    Object,
    Stops,
    checked,
    parse,
    refusing,
    text_of,
)
from greta.serve.http.errors import Refusal
from greta.serve.http.intake import Intake
from greta.serve.http.task import Json, new_id

# Claude Code begins its system prompt with a line for Anthropic's billing. It differs in every
# request, so the prefix cache would never be of use.
_BILLING = "x-anthropic-billing-header:"
_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Message(Object):
    role: Literal["user", "assistant", "system"]
    content: Listed[Any] = []
    clear_at: Literal["never", "next_user_message"] = "never"


class ContentBlock(Object):
    type: str = "text"
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = {}
    tool_use_id: str = ""
    content: Listed[Any] = []
    is_error: bool = False


class ToolChoice(Object):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Object):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputConfig(Object):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class Body(Generating):
    unsupported = {
        **Generating.unsupported,
        **refusing("the server runs no tool itself", "mcp_servers", "container"),
        **refusing("the server stores nothing, so send every message", thread={"type": "create"}),
        **refusing("ask for a summary in a message", "compaction"),
    }

    messages: list[Message]
    system: Listed[Any] = []
    max_tokens: int | None = Field(None, ge=-1)
    stop_sequences: Stops = []
    tools: list[Json] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat = ResponseFormat()
    chat_template_kwargs: Json = {}

    def as_chat(self) -> Chat:
        texts = (text_of([block], "system") for block in self.system)
        system = "\n\n".join(text for text in texts if not text.startswith(_BILLING))
        turns = [{"role": "system", "content": system}] if system else []
        asked = max((i for i, m in enumerate(self.messages) if m.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            if message.clear_at == "never" or index >= asked:
                turns += _turns(message, index)
        last, choice = turns[-1], self.tool_choice
        thinks = self.thinking.type in ("enabled", "adaptive")
        return Chat(
            messages=turns,
            tools=[  # The other types are tools that Anthropic defines, or runs itself.
                checked(Function, tool, "tools", index).as_tool()
                for index, tool in enumerate(self.tools)
                if (tool.get("type") or "custom") == "custom"
            ],
            mode=_MODES[choice.type],
            allowed=[choice.name] if choice.type == "tool" else None,
            parallel=not choice.disable_parallel_tool_use,
            variables=self.chat_template_kwargs,
            thinking=thinks,
            effort=self.output_config.effort if thinks else None,
            reasoning_limit=self.thinking.budget_tokens,
            continues=last["role"] == "assistant" and not last.get("tool_calls"),
        )


def read(intake: Intake, data: bytes) -> "Reply":
    body = parse(Body, data)
    schema = (body.output_config.format or body.output_format).required("output_config.format")
    sampling = body.sampling(
        intake.prompter, body.max_tokens, body.stop_sequences, json_schema=schema
    )
    (job,), today = intake.chat(body.as_chat(), sampling)
    fills = len(job.prompt) + job.limit == intake.prompter.context
    by_context = fills and job.limit != body.max_tokens
    at_limit = "model_context_window_exceeded" if by_context else "max_tokens"
    return Reply(job, body.stream, today, at_limit)


def count_tokens(intake: Intake, data: bytes) -> Json:
    ids, _ = intake.templated(parse(Body, data).as_chat()).prompt(intake.counter)
    return {"input_tokens": len(ids)}


def _turns(message: Message, index: int) -> list[Json]:
    """The results of tools come in a user's message, and become turns before it."""
    place, results, calls, thoughts, texts = f"messages.{index}.content", [], [], [], []
    for given in message.content:
        block = checked(ContentBlock, given if isinstance(given, dict) else {}, place)
        match block.type:
            case "tool_result":
                text = text_of(block.content, place, "\n\n")
                text = f"Error: {text}" if block.is_error else text
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": text})
            case "tool_use":
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "function": function})
            case "thinking" | "redacted_thinking":
                thoughts.append(block.thinking)
            case _:
                texts.append(given)
    turn: Json = {
        "role": message.role,
        "content": text_of(texts, place, "\n\n"),
        "tool_calls": calls,
    }
    turn |= {"reasoning_content": "".join(thoughts)} if any(thoughts) else {}
    return results if results and not (turn["content"] or calls) else [*results, turn]


class Reply(Blocks):
    def __init__(self, job: Job, stream: bool, today: date | None, at_limit: str) -> None:
        """`at_limit` is the stop reason of an answer that runs out of tokens."""
        super().__init__(job, stream, today)
        self._id, self._at_limit = new_id("msg_"), at_limit

    def opening(self) -> Iterator[bytes]:
        yield self.sent({"type": "message_start", "message": self.result([])})

    def started(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def stopped(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> Iterator[bytes]:
        yield self.sent({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        yield self.sent({"type": "message_stop"})

    def failure(self, refusal: Refusal) -> Iterator[bytes]:
        yield self.sent(refusal.anthropic_body())

    def result(self, blocks: Sequence[Block]) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            **self.provenance,
            "content": list(map(_block, blocks)),
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        reason, stop = None, None
        if self.last.outcome == "length":
            reason = self._at_limit
        elif self.reader.calls:
            reason = "tool_use"
        elif self.last.stop in self.jobs[0].sampling.stop:
            reason, stop = "stop_sequence", self.last.stop
        elif self.last.outcome:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        generated = self.generated if self.last.outcome else 0
        return {"input_tokens": self.prompt_tokens, "output_tokens": generated}


def _block(block: Block) -> Json:
    if block.kind == "call":
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":  # Nothing checks a signature when it comes back.
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
