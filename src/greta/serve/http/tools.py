"""Tool calls: finding them in an answer, and the schema that forces one."""

import json
import re
import secrets
import string
from collections.abc import Collection, Sequence
from typing import Any

from greta.llm.engine.text import unfinished
from greta.serve.http.bodies import Function

# What models write before a call: Qwen and Hermes, Mistral, Llama, Phi and Granite.
_OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<|tool_call|>")
_CLOSERS = ("</tool_call>", "<|/tool_call|>")
_BETWEEN = re.compile(f"(?:[\\s,;]|{'|'.join(map(re.escape, _OPENERS + _CLOSERS))})*")
_BARE = ('{"', '[{"')  # An answer may also be nothing but its calls.
# llguidance then passes over the keywords that it cannot enforce.
_BEST_EFFORT = {"x-guidance": {"lenient": True, "coerce_one_of": True}}


class CallFinder:
    """Splits an answer into text and calls, as it arrives.

    From where a call may begin, all is held to the end. If it is no call after all, it is text.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held = ""
        self._begun = self._calling = False

    def push(self, piece: str) -> str:
        """The text that is certain."""
        self._held += piece
        if self._calling:
            return ""
        if not self._begun:
            start = "".join(self._held.split())
            self._calling = start.startswith(_BARE)
            if self._calling or any(bare.startswith(start) for bare in _BARE):
                return ""
        found = [at for opener in _OPENERS if (at := self._held.find(opener)) >= 0]
        self._calling = bool(found)
        cut = min(found or [unfinished(self._held, opener) for opener in _OPENERS])
        text = self._held[:cut].rstrip()  # The space before a call is no part of the answer.
        self._held, self._begun = self._held[len(text) :], self._begun or bool(text)
        return text

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The rest of the text, and the calls in OpenAI's form."""
        held, calls, end = self._held, [], 0
        while self._calling:
            gap = _BETWEEN.match(held, end)
            assert gap
            try:
                value, after = json.JSONDecoder().raw_decode(held, gap.end())
                calls += [self._call(c) for c in (value if isinstance(value, list) else [value])]
            except (ValueError, RecursionError):
                return held[gap.end() :] if calls else held, calls
            end = after
        return held, calls

    def _call(self, value: object) -> dict[str, Any]:
        if not isinstance(value, dict) or str(value.get("name")) not in self._names:
            raise ValueError("no call")
        given = [value[key] for key in value if key in ("arguments", "parameters")]
        arguments = (given and given[-1]) or {}  # Of two, a grammar holds the last to its schema.
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        function = {
            "name": value["name"],
            "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False),
        }
        # Mistral's template takes back only ids of nine letters and digits.
        id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return {"id": id, "type": "function", "function": function}


def schema_of_arguments(function: Function) -> dict[str, Any]:
    """A function takes no more than it names."""
    schema = {"type": "object"} | function.parameters
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return dict(placed(closed | schema))


def schema_of_calls(functions: Sequence[Function], other: dict[str, Any] | None) -> dict[str, Any]:
    """For an answer that is a call of one of the functions, or else follows the other schema."""
    parts = {f"part{i}": schema_of_arguments(f) for i, f in enumerate(functions)}
    forms: list[dict[str, Any]] = [
        {
            "type": "object",
            "properties": {"name": {"const": f.name}, "arguments": {"$ref": f"#/$defs/{part}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for part, f in zip(parts, functions, strict=True)
    ]
    if other is not None:
        parts["other"] = other
        forms.append({"$ref": "#/$defs/other"})
    whole = {"anyOf": forms, "$defs": {n: placed(s, f"#/$defs/{n}") for n, s in parts.items()}}
    promised = other is not None or any(function.strict for function in functions)
    return whole if promised else whole | _BEST_EFFORT


def placed(schema: Any, root: str = "#") -> Any:
    """A client's schema, in a form that holds at that place in another."""
    if isinstance(schema, list):
        return [placed(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: placed(value, root) for key, value in schema.items()}
    for key in ("$id", "$schema"):
        if isinstance(moved.get(key), str):
            del moved[key]
    if moved.get("properties") == []:  # PHP's and Lua's empty object
        moved["properties"] = {}
    if isinstance(target := moved.get("$ref"), str) and (target == "#" or target[:2] == "#/"):
        moved["$ref"] = root + target[1:]
    return moved
