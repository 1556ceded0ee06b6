"""From OpenAI's messages to what a model's chat template can take."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

from greta.errors import InvalidArgument, ModelError
from greta.llm.tokenizer import Tokenizer
from greta.serve.http.bodies import CalledFunction, Message, ToolCall, check_depth
from greta.serve.http.errors import Refusal

Turn: TypeAlias = dict[str, Any]

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_TOOLS = """You can call these functions:
{}

To call one, answer in this form:
<tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>"""

# Small chats, by which to see whether a template shows a kind of input or drops it.
_MARK = "zq7mark"
_USER = {"role": "user", "content": "?"}
_CALL = {"id": "123456789", "type": "function", "function": {"name": _MARK, "arguments": {}}}
_PROBES: dict[str, list[Turn]] = {
    "system": [{"role": "system", "content": _MARK}, _USER],
    "tools": [_USER],
    "calls": [
        _USER,
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "!", "tool_call_id": "123456789"},
    ],
}


class Template:
    """Whatever the model's template does not know is given to it as text, so nothing is lost."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._has_developer = bool(
            re.search("""["']developer["']""", tokenizer.template_source or "")
        )
        self._shows = cache(self._probe)

    def encode(
        self, turns: list[Turn], tools: list[Any], variables: Mapping[str, Any]
    ) -> list[int]:
        if not self._has_developer:
            turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]
        if tools and not self._shows("tools", True):
            turns, tools = _with_tools_as_text(turns, tools), []
        if any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            turns = turns if self._shows("calls", bool(tools)) else _with_calls_as_text(turns)
        if any(turn["role"] == "system" for turn in turns) and not self._shows("system", False):
            turns = _alternating(turns)
        try:
            return self._tokenizer.encode_chat(turns, tools, **variables)
        except InvalidArgument:
            plainest = _alternating(_with_calls_as_text(turns))
            if plainest == turns:
                raise
        return self._tokenizer.encode_chat(plainest, tools, **variables)

    def _probe(self, kind: str, with_tools: bool) -> bool:
        name = _MARK if kind == "tools" else "f"
        function = {
            "name": name,
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        }
        tools = [{"type": "function", "function": function}] if with_tools else None
        try:
            return _MARK in self._tokenizer.decode(
                self._tokenizer.encode_chat(_PROBES[kind], tools)
            )
        except (InvalidArgument, ModelError):
            return False


def turns_of(messages: Sequence[Message]) -> list[Turn]:
    """With text for content, and with a call's arguments as the object that templates expect."""
    turns = []
    for index, message in enumerate(messages):
        parts = (_text_of(part, f"messages.{index}.content") for part in message.content)
        turn: Turn = {
            "role": "tool" if message.role == "function" else message.role,
            "content": "".join(parts) or message.refusal,
            **message.model_dump(
                include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True
            ),
        }
        older = [ToolCall(function=message.function_call)] if message.function_call else []
        if calls := message.tool_calls or older:
            turn["tool_calls"] = [
                {"id": call.id, "type": "function", "function": _parsed(call.function)}
                for call in calls
            ]
        turns.append(turn)
    return turns


def _text_of(part: object, param: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise Refusal(
            400, f"{param} must be a text or a list of parts, not {part!r:.80}", param=param
        )
    kind = str(part.get("type") or "text")
    if kind not in _TEXT_PARTS:
        problem = f"{param} has a part of type {kind:.40}, but the model takes only text"
        raise Refusal(400, problem, "unsupported_content", param)
    if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
        raise Refusal(400, f"{param} has a part of type {kind} without its text", param=param)
    return text


def _parsed(function: CalledFunction) -> dict[str, Any]:
    """Arguments that are not JSON stay as they are: a model once wrote them so."""
    arguments = function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments.strip() or "{}")
        check_depth(arguments)
    return {"name": function.name, "arguments": {} if arguments is None else arguments}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_tools_as_text(turns: list[Turn], tools: list[Any]) -> list[Turn]:
    text = _TOOLS.format("\n".join(_json(tool["function"]) for tool in tools))
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _with_calls_as_text(turns: list[Turn]) -> list[Turn]:
    def plain(turn: Turn) -> Turn:
        if turn["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}
        if "tool_calls" not in turn:
            return turn
        calls = [f"<tool_call>{_json(c['function'])}</tool_call>" for c in turn["tool_calls"]]
        return {"role": turn["role"], "content": "\n".join(filter(None, [turn["content"], *calls]))}

    return list(map(plain, turns))


def _alternating(turns: list[Turn]) -> list[Turn]:
    """Instructions become the user's words, and turns of one role in a row become one."""
    merged: list[Turn] = []
    for turn in turns:
        role = "user" if turn["role"] in ("system", "developer") else turn["role"]
        last = merged[-1] if merged else {}
        if role == last.get("role") != "tool" and "tool_calls" not in last | turn:
            last["content"] += f"\n\n{turn['content']}"
        else:
            merged.append(turn | {"role": role})
    return merged
