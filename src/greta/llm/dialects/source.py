"""Text that is parsed while it arrives.

A parser is a generator that yields whenever it needs more text. It decides nothing that later text
could change, so the result does not depend on how the text is chunked.
"""

import io
import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeAlias, TypeVar

import regex

T = TypeVar("T")
Parsing: TypeAlias = Generator[None, None, T]
Pattern: TypeAlias = "regex.Pattern[str]"
Match: TypeAlias = "regex.Match[str]"
Write: TypeAlias = Callable[[str], object]

NAME = r'[^\s<>\[\]{}"`]+'  # a function's name in a call's head


class Malformed(Exception):
    """Text that began as a tool call turned out not to be one."""


class Source:
    def __init__(self) -> None:
        self.ended = False
        self.taken = io.StringIO()  # what has been parsed since a parser last replaced this
        self._text = ""

    def add(self, piece: str) -> None:
        self._text += piece

    def take(self, count: int) -> str:
        piece, self._text = self._text[:count], self._text[count:]
        self.taken.write(piece)
        return piece

    def peek(self, pattern: Pattern) -> Parsing["Match | None"]:
        while (found := pattern.match(self._text, partial=not self.ended)) and self._open(found):
            yield
        return found

    def match(self, pattern: Pattern) -> Parsing["Match | None"]:
        if found := (yield from self.peek(pattern)):
            self.take(found.end())
        return found

    def expect(self, pattern: Pattern) -> Parsing[Match]:
        if not (found := (yield from self.match(pattern))):
            raise Malformed
        return found

    def find(self, patterns: Sequence[Pattern], write: Write) -> Parsing["Match | None"]:
        """The next match, which is not yet taken. The text before it goes to `write`.

        If two matches start at the same place, the earlier pattern wins. The result is None at the
        end of the text. No pattern may have a match that more text would lengthen.
        """
        while True:
            found = (pattern.search(self._text, partial=not self.ended) for pattern in patterns)
            first = min(filter(None, found), key=lambda match: match.start(), default=None)
            undecided = first.partial if first else not self.ended
            write(self.take(first.start() if first else len(self._text)))
            if not undecided:
                return first
            yield

    def until(self, pattern: Pattern, write: Write) -> Parsing["Match | None"]:
        if found := (yield from self.find([pattern], write)):
            self.take(len(found[0]))
        return found

    def _open(self, found: Match) -> bool:
        """Whether more text could still change the match."""
        return found.partial or (found.end() == len(self._text) and not self.ended)


def pieces_of(mark: str) -> list[str]:
    """A mark's placeholders and literal texts, with " " wherever white space may stand."""
    spaced = re.sub(r"\s+|(?<=>)(?=<)", " ", mark.strip())
    return list(filter(None, re.split(r"(\{name\}|\{id\}| )", spaced)))


@lru_cache(256)
def pattern_of(mark: str, before: str = "", after: str = "", name: str = NAME) -> Pattern:
    """The regular expression that matches a mark, between `before` and `after`."""
    special = {" ": r"\s*", "{name}": f"(?P<name>{name})", "{id}": r"\w+"}
    middle = "".join(special.get(piece) or regex.escape(piece) for piece in pieces_of(mark))
    delimiter = r"(?=[\s<{])" * mark.strip().endswith("{name}")
    return regex.compile(before + middle + delimiter + after)
