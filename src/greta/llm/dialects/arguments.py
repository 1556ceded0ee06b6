"""Reading a call's arguments in any dialect, and writing them as JSON while they arrive.

The output is always a prefix of a valid JSON object. The caller writes the closing brace.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import regex

from greta.llm.dialects import schemas
from greta.llm.dialects.forms import Schema, Tags
from greta.llm.dialects.source import Malformed, Parsing, Source, Write, pattern_of

_MAX_DEPTH = 60  # A client sends the call back inside a body, whose nesting is limited too.
_SPACE = r"\s*"
_WORD = regex.compile(r"\s*([-+.\w]+)")
_BARE_KEY = regex.compile(r'\s*([^\s"<>{}\[\],:][^<>{}\[\],:]*)')
_STRING_STOP = regex.compile(r'["\\]')
_ESCAPE = regex.compile(r'["\\/bfnrt]|u[0-9a-fA-F]{4}')
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # Jinja writes these into histories.


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def loads(text: str) -> Any:
    """Parse a value leniently, but refuse infinities and NaN, which JSON cannot hold."""

    def finite(spelling: str) -> float:
        if not math.isfinite(number := float(spelling)):
            raise Malformed
        return number

    if text in _PYTHON_WORDS:
        return _PYTHON_WORDS[text]
    try:
        return json.loads(text, strict=False, parse_float=finite, parse_constant=finite)
    except (ValueError, RecursionError):
        raise Malformed from None


def _escaping(write: Write) -> Write:
    return lambda text: write(dumps(text)[1:-1])


class JsonReader:
    """A streaming JSON parser that allows raw line breaks in strings. See `forms.Json` for
    `quote`."""

    def __init__(self, source: Source, quote: str | None = None) -> None:
        self._source, self._quote = source, quote

    def arguments(self, write: Write, depth: int = 0) -> Parsing[None]:
        opening = ["{"]

        def member(key: str) -> Parsing[None]:
            write(f"{opening.pop() if opening else ', '}{dumps(key)}: ")
            yield from self.value(write, depth + 1)

        yield from self.members(member)
        write("".join(opening))

    def members(self, member: Callable[[str], Parsing[None]]) -> Parsing[None]:
        """An object. `member` gets each key, and reads its value."""
        yield from self._require("{")
        more = not (yield from self._skip("}"))
        while more:
            bare = self._quote and (yield from self._source.match(_BARE_KEY))
            key = bare[1].strip() if bare else (yield from self.whole())
            if not isinstance(key, str):
                raise Malformed
            yield from self._require(":")
            yield from member(key)
            if not (more := (yield from self._skip(","))):
                yield from self._require("}")

    def whole(self) -> Parsing[Any]:
        """Parse a complete value, without streaming it."""
        pieces: list[str] = []
        yield from self.value(pieces.append, _MAX_DEPTH // 2)
        return loads("".join(pieces))

    def value(self, write: Write, depth: int) -> Parsing[None]:
        if depth > _MAX_DEPTH:
            raise Malformed
        if (yield from self.is_at("{")):
            yield from self.arguments(write, depth)
            write("}")
        elif (yield from self._skip("[")):
            yield from self._items(write, depth)
        elif (yield from self._skip('"')):
            yield from self._string(write)
        elif self._quote and (yield from self._skip(self._quote)):
            write('"')
            if not (yield from self._source.until(pattern_of(self._quote), _escaping(write))):
                raise Malformed
            write('"')
        else:
            write(dumps(loads((yield from self._source.expect(_WORD))[1])))

    def is_at(self, mark: str) -> Parsing[bool]:
        return bool((yield from self._source.peek(pattern_of(mark, _SPACE))))

    def _items(self, write: Write, depth: int) -> Parsing[None]:
        write("[")
        more = not (yield from self._skip("]"))
        while more:
            yield from self.value(write, depth + 1)
            if more := (yield from self._skip(",")):
                write(", ")
            else:
                yield from self._require("]")
        write("]")

    def _string(self, write: Write) -> Parsing[None]:
        write('"')
        while stop := (yield from self._source.until(_STRING_STOP, _escaping(write))):
            if stop[0] == '"':
                write('"')
                return
            write("\\" + (yield from self._source.expect(_ESCAPE))[0])
        raise Malformed

    def _skip(self, mark: str) -> Parsing[bool]:
        return bool((yield from self._source.match(pattern_of(mark, _SPACE))))

    def _require(self, mark: str) -> Parsing[None]:
        yield from self._source.expect(pattern_of(mark, _SPACE))


def read_tags(source: Source, tags: Tags, parameters: Schema, write: Write) -> Parsing[None]:
    # One line break on each side of a value is syntax. Any further ones belong to the value.
    opening = pattern_of(tags.open, _SPACE, r"\n?" * tags.open.endswith("\n"), name=r"[^<>\n]+")
    # A value may hold the closing tag, as long as neither an argument nor the end follows it.
    following = "|".join(map(regex.escape, (tags.open.partition("{name}")[0], tags.end)))
    closing = pattern_of(tags.close, r"\n?" * tags.close.startswith("\n"), rf"(\s*(?:{following}))")

    def value(write: Write) -> Parsing[None]:
        if not (found := (yield from source.find([closing], write))):
            raise Malformed
        source.take(found.start(1) - found.start())

    separator = "{"
    while key := (yield from source.match(opening)):
        name = key["name"].strip()
        write(f"{separator}{dumps(name)}: ")
        separator = ", "
        schema = schemas.properties(parameters).get(name, parameters.get("additionalProperties"))
        if (types := schemas.types_of(schema, parameters)) == {"string"}:
            write('"')
            yield from value(_escaping(write))
            write('"')
        else:
            pieces: list[str] = []
            yield from value(pieces.append)
            write(dumps(_typed("".join(pieces), types)))
    yield from source.expect(pattern_of(tags.end, _SPACE))
    write("{" if separator == "{" else "")


def _typed(text: str, types: set[str]) -> Any:
    """Parse `text` as one of `types`. Otherwise it stays a string, for the client to reject."""
    try:
        value = loads(text.strip())
    except Malformed:
        return text
    return value if schemas.TYPES[type(value)] in types - {"string"} else text
