"""Changes to a chat's history, each for one detail that some templates drop or reject."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from typing import Any, TypeAlias

from greta.llm.dialects.arguments import dumps

Turn: TypeAlias = dict[str, Any]
Repair: TypeAlias = Callable[[list[Turn]], list[Turn]]

INSTRUCTING = ("system", "developer")
_TOOLS = """You can call these functions:
{}

To call one, answer in this form:
<tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>"""


def with_tools_as_text(turns: list[Turn], tools: list[Any]) -> list[Turn]:
    text = _TOOLS.format("\n".join(dumps(tool["function"]) for tool in tools))
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": joined(turns[0]["content"], text)}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _each_call(turns: list[Turn], change: Callable[[Turn], Turn]) -> list[Turn]:
    return [
        turn | {"tool_calls": list(map(change, turn["tool_calls"]))}
        if "tool_calls" in turn
        else turn
        for turn in turns
    ]


def _short_ids(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates take nine letters and digits."""

    def short(id: object) -> str:
        if isinstance(id, str) and re.fullmatch("[a-zA-Z0-9]{9}", id):
            return id
        return hashlib.sha256(ascii(id or "").encode()).hexdigest()[:9]

    return [
        turn | {"tool_call_id": short(turn.get("tool_call_id"))} if turn["role"] == "tool" else turn
        for turn in _each_call(turns, lambda call: call | {"id": short(call["id"])})
    ]


def _named_results(turns: list[Turn]) -> list[Turn]:
    names = {c["id"]: c["function"]["name"] for t in turns for c in t.get("tool_calls", ())}
    return [
        {"name": names.get(str(t.get("tool_call_id")), "tool")} | t if t["role"] == "tool" else t
        for t in turns
    ]


def _arguments_as_objects(turns: list[Turn]) -> list[Turn]:
    def wrapped(call: Turn) -> Turn:
        if isinstance(arguments := call["function"]["arguments"], Mapping):
            return call
        return call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}

    return _each_call(turns, wrapped)


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Parallel calls become a turn each, followed by that call's result."""

    def split(turn: Turn, results: list[Turn]) -> Iterator[Turn]:
        for index, call in enumerate(turn["tool_calls"]):
            yield ({"role": turn["role"], "content": ""} if index else turn) | {
                "tool_calls": [call]
            }
            ids = [result.get("tool_call_id") for result in results]
            if results:
                yield results.pop(ids.index(call["id"]) if call["id"] in ids else 0)
        yield from results

    made: list[Turn] = []
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        if len(turn.get("tool_calls", ())) < 2:
            made.append(turn)
            continue
        results = list(takewhile(lambda later: later["role"] == "tool", turns[at:]))
        at += len(results)
        made += split(turn, results)
    return made


def instructions_first(turns: list[Turn]) -> list[Turn]:
    """Leading system messages become one. Later ones stay in place, as user messages."""
    leading = list(takewhile(lambda turn: turn["role"] in INSTRUCTING, turns))
    first = [turn | {"content": joined(*(t["content"] for t in leading))} for turn in leading[:1]]
    return first + no_instructions(turns[len(leading) :])


def no_instructions(turns: list[Turn]) -> list[Turn]:
    return [turn | {"role": "user"} if turn["role"] in INSTRUCTING else turn for turn in turns]


def _merging(turns: list[Turn], belongs: Callable[[Turn, Turn], bool]) -> list[Turn]:
    merged: list[Turn] = []
    for turn in turns:
        if merged and belongs(last := merged[-1], turn):
            content = joined(last["content"], turn["content"])
            merged[-1] = turn | last | {"content": content}
        else:
            merged.append(turn)
    return merged


def alternating(turns: list[Turn]) -> list[Turn]:
    return _merging(turns, lambda a, b: a["role"] == b["role"] != "tool" and "tool_calls" not in a)


def _no_user_after_a_result(turns: list[Turn]) -> list[Turn]:
    return _merging(turns, lambda a, b: (a["role"], b["role"]) == ("tool", "user"))


def _no_empty_answers(turns: list[Turn]) -> list[Turn]:
    def is_empty(turn: Turn) -> bool:
        return turn["role"] == "assistant" and not turn["content"] and "tool_calls" not in turn

    return alternating([turn for turn in turns if not is_empty(turn)] or turns)


def calls_as_text(turns: list[Turn]) -> list[Turn]:
    def plain(turn: Turn) -> Turn:
        if turn["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}
        if "tool_calls" not in turn:
            return turn
        calls = [f"<tool_call>{dumps(c['function'])}</tool_call>" for c in turn["tool_calls"]]
        return {"role": turn["role"], "content": "\n".join(filter(None, [turn["content"], *calls]))}

    return list(map(plain, turns))


# What is tried when a template rejects a history, the mildest first.
REPAIRS: tuple[Repair, ...] = (
    _short_ids,
    _named_results,
    _arguments_as_objects,
    alternating,
    _no_empty_answers,
    _no_user_after_a_result,
    lambda turns: alternating(no_instructions(turns)),
    lambda turns: alternating(calls_as_text(turns)),
)
