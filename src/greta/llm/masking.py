"""Keeping the spelling of a control token in a user's text from becoming that token.

Each spelling is swapped for a placeholder before the chat template runs. Any control token in the
rendered prompt is then the template's own.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from itertools import count, groupby
from typing import Any


class Mask:
    """The placeholders of one rendering. They hold a random nonce, so no text can forge one."""

    def __init__(self, spellings: re.Pattern[str], check_count: Callable[[int], None]) -> None:
        """`check_count` is given the running number of placeholders, and raises at too many."""
        self._nonce, self._spellings = secrets.token_hex(8), spellings
        self._check_count, self._hidden = check_count, count(1)

    def hide(self, value: Any) -> Any:
        """A copy of JSON data, with placeholders in all its strings and keys."""
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return self._spellings.sub(self._placeholder, value) if isinstance(value, str) else value

    def reveal(self, text: str) -> str:
        return self._replaced(text, lambda spelling: spelling)

    def blanked(self, text: str) -> str:
        """Like `reveal`, but each spelling becomes as many plain letters, so offsets agree."""
        return self._replaced(text, lambda spelling: "x" * len(spelling))

    def _placeholder(self, found: re.Match[str]) -> str:
        self._check_count(next(self._hidden))
        return f"{self._nonce}{found[0].encode().hex()}x"

    def _replaced(self, text: str, change: Callable[[str], str]) -> str:
        placeholder = f"{self._nonce}([0-9a-f]+)x"
        return re.sub(placeholder, lambda found: change(bytes.fromhex(found[1]).decode()), text)


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the words that fits, and nothing if there are none."""
    return re.compile(_trie(words) or "(?!)")


def _trie(words: Iterable[str], depth: int = 24) -> str:
    """Plain alternation is slow where thousands of reserved tokens share a prefix."""
    ordered = sorted(set(words), reverse=True)  # A word comes before its own prefixes.
    if len(ordered) < 2 or not depth:
        return "|".join(map(re.escape, ordered))
    branches = (
        f"{re.escape(first)}(?:{_trie((word[1:] for word in group), depth - 1)})"
        for first, group in groupby(ordered, lambda word: word[:1])
    )
    return "|".join(branches)
