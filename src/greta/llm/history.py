"""From a chat's history to a prompt, through a template that may not foresee all of it.

Templates drop or reject ordinary things: a second call in one turn, a system message after the
first turn, an id of the wrong length. Each such detail has a repair, which changes nothing else.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, reduce
from typing import Any

from greta.errors import InvalidArgument, ModelError
from greta.llm import quirks, repairs
from greta.llm.repairs import Repair, Turn
from greta.llm.template import Exhausted
from greta.llm.tokenizer import ContextExceeded, Messages, Tokenizer, check_messages


def _call(id: str, name: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": {}}}


def _calling(*names: str) -> list[Turn]:
    calls = [_call(f"12345678{i}", name) for i, name in enumerate(names)]
    results = [{"role": "tool", "content": "!", "tool_call_id": call["id"]} for call in calls]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


# Small chats, by which to see whether a template shows a kind of input or silently drops it.
_MARK = "zq7mark"
_USER, _SYSTEM = {"role": "user", "content": "?"}, {"role": "system", "content": _MARK}
_PROBES: dict[str, list[Turn]] = {
    "system": [_SYSTEM, _USER],
    "later system": [_USER, {"role": "assistant", "content": "!"}, _SYSTEM, _USER],
    "tools": [_USER],
    "calls": _calling(_MARK),
    "second call": _calling("f", _MARK),
}


class Template:
    """A model's chat template. Whatever it has no syntax for is passed as text, and not lost."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._source = tokenizer.template_source or ""
        self._has_developer = self.names("developer")
        self._shows = cache(self._probe)

    def names(self, word: str) -> bool:
        """Whether the template's source has that word as a string literal."""
        return bool(re.search(f"""["']{word}["']""", self._source))

    @cached_property
    def ends(self) -> frozenset[int]:
        """The control token that closes the assistant's turn, which configs often leave out."""
        tokenizer, answer = self._tokenizer, {"role": "assistant", "content": _MARK}
        try:
            ids = tokenizer.encode_chat([_USER, answer, _USER])
        except (InvalidArgument, ModelError):
            return frozenset()
        after = tokenizer.decode(ids, controls=True).partition(_MARK)[2].lstrip()
        marks = tokenizer.controls_in(tokenizer.dialect.marks(calling=True))
        closing = (
            id for id in set(ids) - marks if after.startswith(tokenizer.controls.get(id, "\0"))
        )
        return frozenset(closing)

    def encode(
        self, messages: Messages, tools: Sequence[Any], variables: Mapping[str, Any]
    ) -> list[int]:
        check_messages(messages)
        tokenizer = self._tokenizer
        turns, tools = self._without_losses(list(map(_turn, messages)), list(tools))

        def attempt(chosen: Sequence[Repair]) -> list[int]:
            repaired = reduce(lambda turns, repair: repair(turns), chosen, turns)
            ids = tokenizer.encode_chat(repaired, tools, **variables)
            if turns[-1]["role"] == "tool" and variables.get("add_generation_prompt", True):
                return quirks.with_open_turn(ids, tokenizer.token_id, tokenizer.encode_bare)
            return ids

        try:
            return attempt([])
        except (ContextExceeded, Exhausted):
            raise
        except (InvalidArgument, ModelError):
            if (ids := _search(turns, attempt)) is None:
                raise
        return ids

    def _without_losses(self, turns: list[Turn], tools: list[Any]) -> tuple[list[Turn], list[Any]]:
        if not self._has_developer:
            turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]
        turns = [quirks.reasoning_as_field(self._source, turn) for turn in turns]
        if tools and not self._shows("tools", True):
            turns, tools = repairs.with_tools_as_text(turns, tools), []
        if any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            if not self._shows("calls", bool(tools)):
                turns = repairs.calls_as_text(turns)
            elif (single := repairs.one_call_a_turn(turns)) != turns:
                turns = turns if self._shows("second call", bool(tools)) else single
        if any(turn["role"] in repairs.INSTRUCTING for turn in turns):
            if not self._shows("system", False):
                turns = repairs.alternating(repairs.no_instructions(turns))
            elif (early := repairs.instructions_first(turns)) != turns:
                turns = turns if self._shows("later system", False) else early
        return turns, tools

    def _probe(self, kind: str, with_tools: bool) -> bool:
        name = _MARK if kind == "tools" else "f"
        parameters = {"type": "object", "properties": {}}
        function = {"name": name, "description": "", "parameters": parameters}
        tools = [{"type": "function", "function": function}] if with_tools else None
        try:
            ids = self._tokenizer.encode_chat(_PROBES[kind], tools)
            return _MARK in self._tokenizer.decode(ids)
        except (InvalidArgument, ModelError):
            return False


def _search(
    turns: list[Turn], attempt: Callable[[Sequence[Repair]], list[int]]
) -> list[int] | None:
    """Add repairs, the mildest first, until the template accepts the chat. Then drop those that
    it did not need."""

    def tried(chosen: Sequence[Repair]) -> list[int] | None:
        try:
            return attempt(chosen)
        except (ContextExceeded, Exhausted):
            raise
        except (InvalidArgument, ModelError):
            return None

    needed: list[Repair] = []
    for repair in repairs.REPAIRS:
        if (repaired := repair(turns)) == turns:
            continue
        turns, needed = repaired, [*needed, repair]
        if (ids := tried(needed)) is not None:
            for spare in needed[:-1]:
                others = [other for other in needed if other is not spare]
                if (fewer := tried(others)) is not None:
                    ids, needed = fewer, others
            return ids
    return None


def _turn(message: Mapping[str, Any]) -> Turn:
    """The message, with its calls' arguments parsed into the objects that templates expect."""
    turn = {**message, "content": message.get("content") or ""}
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return turn


def _with_parsed_arguments(call: Any) -> dict[str, Any]:
    """Arguments that are not JSON stay text, as they are what the model wrote."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidArgument(
            f'a tool call is {{"function": {{"name": text, "arguments": ...}}}}, not {call!r:.200}'
        )
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments.strip() or "{}")
    function = {"name": function["name"], "arguments": {} if arguments is None else arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}
