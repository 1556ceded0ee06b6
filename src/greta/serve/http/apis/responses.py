"""OpenAI's /v1/responses. The server keeps no state, so a request holds its whole conversation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import count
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
    checked,
    parse,
    refusing,
    text_of,
    unsupported,
)
from greta.serve.http.errors import Refusal
from greta.serve.http.intake import Intake
from greta.serve.http.task import Json, new_id

_STATELESS = "the server stores nothing, so send the whole conversation as input"
_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text"}
_ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}


class Item(Object):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Listed[Any] = []
    summary: list[Any] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    input: str = ""
    output: Listed[Any] = []


class Tool(Object):
    type: str = "function"
    name: str = ""
    namespace: str = ""
    tools: list[Json] = []  # of a namespace


class ToolChoice(Tool):
    type: Literal["function", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"


class Reasoning(Object):
    effort: Effort | None = None


class Text(Object):
    format: ResponseFormat = ResponseFormat()


class Body(Generating):
    unsupported = {
        **Generating.unsupported,
        **refusing(_STATELESS, "previous_response_id", "conversation", "prompt", background=False),
        **refusing("shorten the input", "context_management", truncation="disabled"),
        **refusing("/v1/chat/completions has log probabilities", top_logprobs=0),
    }

    input: Listed[Any]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=-1)
    tools: list[Json] = []
    tool_choice: Mode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: list[str] = []
    metadata: Json = {}
    chat_template_kwargs: Json = {}


def read(intake: Intake, data: bytes) -> "Response":
    body = parse(Body, data)
    if "message.output_text.logprobs" in body.include:
        unsupported("include", "/v1/chat/completions has log probabilities")
    functions = {
        _flat(*address): (address, f) for address, f in _functions(body.tools, "", "tools")
    }
    mode, allowed = _choice(body.tool_choice)
    chat = Chat(
        messages=_turns(body),
        tools=[function.as_tool(name=name) for name, (_, function) in functions.items()],
        mode=mode,
        allowed=allowed,
        parallel=body.parallel_tool_calls,
        variables=body.chat_template_kwargs,
        effort=body.reasoning.effort,
    )
    schema = body.text.format.required("text.format")
    sampling = body.sampling(intake.prompter, body.max_output_tokens, json_schema=schema)
    (job,), today = intake.chat(chat, sampling)
    return Response(body, functions, job, today)


Address = tuple[str, str]  # a function's namespace, which may be empty, and its name


def _flat(namespace: str, name: str) -> str:
    """Templates know no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _functions(
    tools: list[Json], namespace: str, *place: str | int
) -> Iterator[tuple[Address, Function]]:
    """Tools that OpenAI runs itself, and those that take free text, are skipped."""
    for index, given in enumerate(tools):
        tool = checked(Tool, given, *place, index)
        if tool.type == "function":
            yield (namespace, tool.name), checked(Function, given, *place, index)
        elif tool.type == "namespace":
            yield from _functions(tool.tools, tool.name, *place, index, "tools")


def _choice(choice: Mode | ToolChoice) -> tuple[Mode, list[str] | None]:
    if not isinstance(choice, ToolChoice):
        return choice, None
    if choice.type == "function":
        return "required", [_flat(choice.namespace, choice.name)]
    named = (checked(Tool, tool, "tool_choice", "tools") for tool in choice.tools)
    return choice.mode, [_flat(t.namespace, t.name) for t in named if t.type == "function"]


def _turns(body: Body) -> list[Json]:
    """Reasoning, text and calls arrive as separate items, and merge into one assistant turn."""
    turns: list[Json] = [{"role": "system", "content": body.instructions}] * bool(body.instructions)

    def assistant(before_calls: bool = False) -> Json:
        last = turns[-1] if turns else {}
        if last.get("role") != "assistant" or (
            before_calls and (last["content"] or last["tool_calls"])
        ):
            turns.append({"role": "assistant", "content": "", "tool_calls": []})
        return turns[-1]

    for index, given in enumerate(body.input):
        item = checked(
            Item, {"content": given} if isinstance(given, str) else given, "input", index
        )
        place = f"input.{index}"
        match item.type:
            case "message" if item.role == "assistant":
                assistant()["content"] += text_of(item.content, f"{place}.content")
            case "message":
                turns.append(
                    {"role": item.role, "content": text_of(item.content, f"{place}.content")}
                )
            case "reasoning":
                parts = (p.get("text") for p in item.content or item.summary if isinstance(p, dict))
                if text := "".join(part for part in parts if isinstance(part, str)):
                    assistant(before_calls=True)["reasoning_content"] = text
            case "function_call" | "custom_tool_call":
                arguments = (
                    item.arguments if item.type == "function_call" else {"input": item.input}
                )
                function = {"name": _flat(item.namespace, item.name), "arguments": arguments}
                assistant()["tool_calls"].append({"id": item.call_id, "function": function})
            case "function_call_output" | "custom_tool_call_output":
                output = text_of(item.output, f"{place}.output")
                turns.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
            case "item_reference":
                unsupported(f"{place}.id", _STATELESS)
            case other:
                problem = f"{place} is of type {other:.40}, which the model cannot be shown"
                raise Refusal(400, problem, "unsupported_content", place)
    return turns


class Response(Blocks):
    def __init__(
        self,
        body: Body,
        functions: dict[str, tuple[Address, Function]],
        job: Job,
        today: date | None,
    ) -> None:
        super().__init__(job, body.stream, today)
        self._body, self._functions = body, functions
        self._id, self._numbers = new_id("resp_"), count()
        self._item_ids: dict[int, str] = defaultdict(lambda: new_id(""))

    def opening(self) -> Iterator[bytes]:
        for stage in ("created", "in_progress"):
            yield self.sent(
                {"type": f"response.{stage}", "response": self._response("in_progress")}
            )

    def started(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        item |= {} if block.kind == "call" else {"content": []}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=self._part(block))

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        kind = _TEXT_EVENTS.get(block.kind, "function_call_arguments")
        yield self._about(block, f"{kind}.delta", delta=text)

    def stopped(self, block: Block) -> Iterator[Json]:
        if block.kind != "call":
            yield self._about(block, f"{_TEXT_EVENTS[block.kind]}.done", text=block.text)
            yield self._about(block, "content_part.done", part=self._part(block))
        elif not block.broken:
            name = self._functions[block.name][0][1]
            yield self._about(
                block, "function_call_arguments.done", name=name, arguments=block.text
            )
        item = self._item(block)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def closing(self) -> Iterator[bytes]:
        response = self.result([block for block in self.blocks if not block.broken])
        yield self.sent({"type": f"response.{response['status']}", "response": response})

    def failure(self, refusal: Refusal) -> Iterator[bytes]:
        code = "invalid_prompt" if refusal.status == 400 else "server_error"
        response = self._response("failed") | {"error": {"code": code, "message": str(refusal)}}
        yield self.sent({"type": "response.failed", "response": response})

    def sent(self, data: Json) -> bytes:
        return super().sent(data | {"sequence_number": next(self._numbers)})

    def result(self, blocks: Sequence[Block]) -> Json:
        ended = self.last.outcome == "stop"
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.last.reused, "cache_write_tokens": 0},
            "output_tokens": self.generated,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.generated,
        }
        return self._response("completed" if ended else "incomplete") | {
            "output": list(map(self._item, blocks)),
            "incomplete_details": None if ended else {"reason": "max_output_tokens"},
            "usage": usage,
        }

    def _response(self, status: str) -> Json:
        body, sampling = self._body, self.jobs[0].sampling
        choice = body.tool_choice
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            **self.provenance,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": [{"type": "function", **f.model_dump()} for _, f in self._functions.values()],
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_unset=True),
            **body.model_dump(
                include={"instructions", "max_output_tokens", "parallel_tool_calls", "metadata"}
            ),
        }

    def _item(self, block: Block) -> Json:
        cut = block.broken or (block.kind != "call" and self._was_cut(block))
        item = {"id": self._item_id(block), "status": "incomplete" if cut else "completed"}
        if block.kind == "call":
            (namespace, name), _ = self._functions[block.name]
            call = {"call_id": block.id, "name": name, "arguments": block.text}
            return {"type": "function_call", **item, **call} | (
                {"namespace": namespace} if namespace else {}
            )
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [self._part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [self._part(block)]}

    def _was_cut(self, block: Block) -> bool:
        return self.last.outcome == "length" and block is self.blocks[-1]

    def _item_id(self, block: Block) -> str:
        return _ID_PREFIXES[block.kind] + self._item_ids[block.index]

    def _part(self, block: Block) -> Json:
        notes: Json = {"annotations": [], "logprobs": []} if block.kind == "content" else {}
        return {"type": _TEXT_EVENTS[block.kind], "text": block.text, **notes}

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if block.kind == "call" else {"content_index": 0}
        place |= {"logprobs": []} if kind.startswith("output_text") else {}
        return {"type": f"response.{kind}", **place, **fields}
