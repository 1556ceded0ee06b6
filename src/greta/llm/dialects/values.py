"""Grammar rules for arguments that follow a JSON schema, in the syntax of each dialect.

llguidance knows JSON. Where a dialect writes strings unescaped, the schema is taken apart here, and
only the parts that are plain JSON are left to it.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from greta.errors import InvalidArgument
from greta.llm.dialects import schemas
from greta.llm.dialects.forms import Json, Schema, Tags

# With flexible white space, a small model fills its whole answer with it.
LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}  # llguidance skips what it cannot enforce
_TERMINALS = r"""
TEXT: /(?s:.*)/
SPACE: /\s*/
GAP: /[ \n]{1,4}/
ID: /[a-zA-Z0-9]{1,9}/
KEY: /[a-zA-Z_$][a-zA-Z0-9_$.-]{0,63}/
"""
# The keywords that are enforced here, and those that constrain nothing.
_KEYWORDS = {
    *("type", "pattern", "minLength", "maxLength", "items", "minItems", "maxItems", "properties"),
    *("required", "additionalProperties", "$defs", "definitions", "title", "description"),
    *("default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"),
}
_IN_REGEX = {"/": r"\/", "\n": r"\n"}
_MOST_RULES = 20_000


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """Builds a Lark grammar. Identical rules share one name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []

    def text(self, start: str) -> str:
        return f"start: {start}{_TERMINALS}" + "\n".join(self._lines)

    def rule(self, body: str, lazy: bool = False) -> str:
        """A lazy rule ends at its first match."""
        return self._named("lazy" if lazy else "rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", body)

    def json(self, schema: Schema, strict: bool = True) -> str:
        own = schema.get("x-guidance")
        options = LAYOUT | ({} if strict else _LENIENT) | (own if isinstance(own, dict) else {})
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def reserve(self) -> str:
        """A name for a rule that may refer to itself."""
        return self._new("rule", str(len(self._names)))

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}{'[lazy]' * name.startswith('lazy')}: {body}")

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            self.define(self._new(kind, body), body)
        return self._names[kind, body]

    def _new(self, kind: str, key: str) -> str:
        if len(self._names) == _MOST_RULES:
            raise InvalidArgument(f"the JSON schema needs more than {_MOST_RULES:,} grammar rules")
        return self._names.setdefault((kind, key), f"{kind}_{len(self._names)}")


def write_arguments(rules: Rules, syntax: Json | Tags, schema: Schema, strict: bool) -> str:
    """Unless `strict`, keywords that cannot be enforced are ignored."""
    if isinstance(syntax, Tags):
        return _Tagged(rules, schema, strict, syntax).arguments()
    if syntax.quote:
        return _Quoted(rules, schema, strict, syntax.quote).value(schema)
    return rules.json(schema, strict)


class _Unescaped:
    def __init__(self, rules: Rules, root: Schema, strict: bool) -> None:
        self._rules, self._root, self._strict = rules, root, strict

    def _branches(self, schema: Any) -> Iterator[Schema]:
        """The schema's alternatives, each with a type or with a list of its values."""
        for branch in schemas.branches(schema, self._root):
            if "type" in branch or schemas.choices(branch) is not None:
                yield branch
            else:
                yield from ({**branch, "type": kind} for kind in schemas.TYPES.values())

    def _check(self, schema: Schema) -> None:
        if self._strict and (unknown := schema.keys() - _KEYWORDS):
            raise InvalidArgument(
                f"the JSON schema cannot be enforced in this model's form of call: {min(unknown)}"
            )

    def _json(self, schema: Schema) -> str:
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        return self._rules.json({**shared, **schema}, self._strict)

    def _string(self, schema: Schema, close: str) -> str:
        """A terminal for a string and its closing marker, which the string cannot contain."""
        self._check(schema)
        length = _bounds(_count(schema, "minLength") or 0, _count(schema, "maxLength"))
        conditions = [f"/(?s:.{length})/", f"~(TEXT {literal(close.strip())} TEXT)"]
        if isinstance(pattern := schema.get("pattern"), str):
            # A schema's pattern may match anywhere, unless it is anchored.
            anchored = re.fullmatch(r"(?s)(\^)?(.*?)((?<!\\)\$)?", pattern)
            assert anchored
            first, body, last = anchored.groups()
            body = re.sub(r"(?s)\\.|[/\n]", lambda found: _IN_REGEX.get(found[0], found[0]), body)
            conditions.append(f"({'' if first else 'TEXT'} /{body}/ {'' if last else 'TEXT'})")
        return self._rules.terminal(f"({' & '.join(conditions)}) {literal(close)}")

    def _members(self, schema: Schema) -> tuple[dict[str, tuple[Any, bool]], Any]:
        """Each key's schema and whether it is required, and the schema of other keys, or False."""
        self._check(schema)
        listed, others = schemas.properties(schema), schema.get("additionalProperties", True)
        required = given if isinstance(given := schema.get("required"), list) else []
        keys = dict.fromkeys([*listed, *map(str, required)])
        members = {key: (listed.get(key, others), key in required) for key in keys}
        # A free key could be one of those listed, and so escape its schema.
        return members, False if members else others


class _Tagged(_Unescaped):
    def __init__(self, rules: Rules, root: Schema, strict: bool, tags: Tags) -> None:
        super().__init__(rules, root, strict)
        self._tags = tags

    def arguments(self) -> str:
        forms = " | ".join(map(self._object, schemas.branches(self._root, self._root)))
        return f"({forms}) {literal(self._tags.end)}"

    def _object(self, schema: Schema) -> str:
        members, others = self._members(schema)
        before, after = self._tags.open.split("{name}")
        if others is not False:
            key = self._rules.terminal(f"{literal(before)} KEY {literal(after)}")
            free = others in (True, {})  # Any value can be written like a string.
            return f"({key} {self._value({'type': 'string'} if free else others)})*"
        written = (
            f"({literal(before + key + after)} {self._value(value)}){'' if required else '?'}"
            for key, (value, required) in members.items()
        )
        return " ".join(written) or '""'

    def _value(self, schema: Any) -> str:
        close, options = self._tags.close, []
        for branch in self._branches(schema):
            if (values := schemas.choices(branch)) is not None:
                spelt = (x if isinstance(x, str) else json.dumps(x) for x in values)
                options += [literal(text + close) for text in spelt]
            elif branch["type"] == "string":
                options.append(self._string(branch, close))
            else:
                options.append(f"{self._json(branch)} {literal(close)}")
        return self._rules.rule(" | ".join(options))


class _Quoted(_Unescaped):
    def __init__(self, rules: Rules, root: Schema, strict: bool, quote: str) -> None:
        super().__init__(rules, root, strict)
        self._quote = quote
        self._values: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._values:
            name = self._values[key] = self._rules.reserve()
            self._rules.define(name, " | ".join(map(self._branch, self._branches(schema))))
        return self._values[key]

    def _branch(self, schema: Schema) -> str:
        if (values := schemas.choices(schema)) is not None:
            return " | ".join(literal(self._spelt(value)) for value in values)
        match schema["type"]:
            case "string":
                return f"{literal(self._quote)} {self._string(schema, self._quote)}"
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {self._object(schema)} "}}"'
        return self._json(schema)

    def _items(self, schema: Schema) -> str:
        self._check(schema)
        least, most = _count(schema, "minItems") or 0, _count(schema, "maxItems")
        if most == 0:
            return ""
        item = self.value(schema.get("items", True))
        more = f'("," {item}){_bounds(max(least - 1, 0), most and most - 1)}' if most != 1 else ""
        return f"({item} {more}){'' if least else '?'}"

    def _object(self, schema: Schema) -> str:
        members, others = self._members(schema)
        if others is not False:
            member = f'KEY ":" {self.value(others)}'
            return f'({member} ("," {member})*)?'
        # The template lists a tool's keys in sorted order, so the model has learnt to follow it.
        ordered = sorted(members.items(), key=lambda item: item[0].lower())
        return self._separated(
            [(f"{literal(key + ':')} {self.value(x)}", required) for key, (x, required) in ordered]
        )

    def _separated(self, members: Sequence[tuple[str, bool]]) -> str:
        """Built from the last member back: what may stand first, and what may follow a member."""
        first = later = '""'
        for member, required in reversed(members):
            first = self._rules.rule(f"{member} {later}" + ("" if required else f" | {first}"))
            later = self._rules.rule(f'("," {member}){"" if required else "?"} {later}')
        return first

    def _spelt(self, value: Any) -> str:
        match value:
            case str():
                return self._quote + value + self._quote
            case list():
                return f"[{','.join(map(self._spelt, value))}]"
            case dict():
                return f"{{{','.join(f'{k}:{self._spelt(x)}' for k, x in value.items())}}}"
        return json.dumps(value)


def _count(schema: Schema, key: str) -> int | None:
    value = schema.get(key)
    return int(value) if isinstance(value, int | float) and value >= 0 else None


def _bounds(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"
