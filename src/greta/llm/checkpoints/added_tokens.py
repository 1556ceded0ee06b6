"""The tokens that the files beside tokenizer.json add to it, as transformers applies them."""

from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import AddedToken

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def listed(settings: Mapping[str, Any], older: Mapping[str, Any]) -> list[AddedToken]:
    """The added tokens, in order of id. `settings` is tokenizer_config.json merged over
    special_tokens_map.json. `older` is added_tokens.json, which is used only if `settings` has no
    `added_tokens_decoder`."""
    table = settings.get("added_tokens_decoder")
    if isinstance(table, dict):
        numbered = [(int(id), token) for id, token in table.items() if id.isdecimal()]
    else:
        numbered = [(id, token) for token, id in older.items() if isinstance(id, int)]
    specials = {_content(token): token for token in _specials(settings)}
    tokens = {_content(token): token for _, token in sorted(numbered, key=lambda pair: pair[0])}
    return [
        _made(content, token, content in specials)
        for content, token in (tokens | specials | tokens).items()
        if content
    ]


def _specials(settings: Mapping[str, Any]) -> Iterator[Any]:
    yield from (token for role, token in settings.items() if role.endswith("_token"))
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key)
        yield from (
            more.values() if isinstance(more, dict) else more if isinstance(more, list) else ()
        )


def _content(token: Any) -> str:
    content = token.get("content") if isinstance(token, dict) else token
    return content.encode(errors="ignore").decode() if isinstance(content, str) else ""


def _made(content: str, token: Any, special: bool) -> AddedToken:
    given = token if isinstance(token, dict) else {}
    flags = {flag: bool(given[flag]) for flag in _FLAGS if flag in given}
    special = special or flags.get("special", False)
    return AddedToken(content, **{"normalized": not special, **flags, "special": special})
