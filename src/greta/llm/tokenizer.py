"""Text to token ids and back."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import tokenizers

from greta.errors import InvalidArgument, ModelError
from greta.llm.files import read_json, read_text

if TYPE_CHECKING:
    from greta.llm.template import ChatTemplate

Messages: TypeAlias = Sequence[Mapping[str, Any]]


class Tokenizer:
    def __init__(self, definition: str, special: Mapping[str, str], template: str | None) -> None:
        self._definition, self._special, self._template_source = definition, special, template
        self._core = _build(definition)
        self._controls = {
            i: token.content
            for i, token in self._core.get_added_tokens_decoder().items()
            if token.special
        }
        self.end_token = self._core.token_to_id(special.get("eos_token", ""))

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer | None":
        definition = read_text(folder / "tokenizer.json")
        if definition is None:
            return None
        settings = read_json(folder / "special_tokens_map.json") | read_json(
            folder / "tokenizer_config.json"
        )
        tokens = {
            k: v.get("content") if isinstance(v, dict) else v
            for k, v in settings.items()
            if k.endswith("_token")
        }
        template = read_text(folder / "chat_template.jinja") or settings.get("chat_template")
        if isinstance(template, list):  # several, by name
            template = next(
                (
                    t.get("template")
                    for t in template
                    if isinstance(t, dict) and t.get("name") == "default"
                ),
                None,
            )
        special = {name: token for name, token in tokens.items() if isinstance(token, str)}
        return cls(definition, special, template if isinstance(template, str) else None)

    def encode(self, text: str) -> list[int]:
        """A raw prompt: control tokens in it count, and the model's start token is added."""
        return list(self._core.encode(_valid(text)).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._core.decode(list(ids), skip_special_tokens=True))

    def encode_chat(self, messages: Messages) -> list[int]:
        """Only the template writes control tokens. Their spelling in a message stays text."""
        _check(messages)
        mask = _Mask(list(self._controls.values()))
        text = _valid(self._template.render(_map_strings(messages, mask.hide)))
        encoding = self._core.encode(text, add_special_tokens=False)

        # Between two control tokens, a stretch that holds a mask is encoded again as plain text.
        ids: list[int] = []
        stretch: list[int] = []
        start = 0
        for token, (begin, end) in [
            *zip(encoding.ids, encoding.offsets, strict=True),
            (None, (len(text), 0)),
        ]:
            if token is not None and token not in self._controls:
                stretch.append(token)
                continue
            if (plain := mask.reveal(text[start:begin])) != text[start:begin]:
                stretch = self._literal.encode(plain, add_special_tokens=False).ids
            ids += stretch if token is None else [*stretch, token]
            stretch, start = [], end
        return ids

    @property
    def can_chat(self) -> bool:
        return self._template_source is not None

    @cached_property
    def _template(self) -> "ChatTemplate":
        from greta.llm.template import ChatTemplate  # Jinja is slow to import.

        if self._template_source is None:
            raise ModelError("the model has no chat template; give it a plain prompt instead")
        return ChatTemplate(self._template_source, self._special)

    @cached_property
    def _literal(self) -> Any:
        tokenizer = _build(self._definition)
        tokenizer.encode_special_tokens = True
        return tokenizer


class Detokenizer:
    """Text as tokens arrive. A character that spans tokens is held back until it is whole."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        # A token's text can depend on the one before, such as for a leading space.
        self._ids = list(context[-4:])
        if self._decode(self._ids).endswith("\ufffd"):
            self._ids = []
        self._sent = len(self._ids)

    def push(self, token: int) -> str:
        self._ids.append(token)
        return "" if self._decode(self._ids).endswith("\ufffd") else self.flush()

    def flush(self) -> str:
        text = self._decode(self._ids)[len(self._decode(self._ids[: self._sent])) :]
        if text:
            self._ids = self._ids[self._sent :]
            self._sent = len(self._ids)
        return text


class _Mask:
    """Hides spellings behind stand-ins that no text can contain by chance or by design."""

    def __init__(self, spellings: list[str]) -> None:
        self._nonce = secrets.token_hex(16)
        self._pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def hide(self, text: str) -> str:
        return self._pattern.sub(lambda found: f"{self._nonce}{found[0].encode().hex()}x", text)

    def reveal(self, text: str) -> str:
        return re.sub(
            f"{self._nonce}([0-9a-f]+)x", lambda found: bytes.fromhex(found[1]).decode(), text
        )


def _build(definition: str) -> Any:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library has no error class.
        raise ModelError(
            f"the model's tokenizer.json is damaged ({error}); download it again"
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _valid(text: str) -> str:
    if not isinstance(text, str):
        raise InvalidArgument(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"the text is not valid Unicode at character {error.start}") from None
    return text


def _check(messages: Messages) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidArgument(
            f"messages must be a list with at least one message, not {messages!r}"
        )
    for message in messages:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise InvalidArgument(
                f'a message is {{"role": text, "content": text}}, but got {message!r}'
            )


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
