"""Text to token ids and back."""

import codecs
import copy
import re
import secrets
from collections.abc import Container, Mapping, Sequence
from datetime import date
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, TypeAlias

import tokenizers

from greta.errors import InvalidArgument, ModelError
from greta.llm import dialects, masking, quirks, template

Messages: TypeAlias = Sequence[Mapping[str, Any]]

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_PIECE = 1 << 15  # characters. A longer text is measured piece by piece before it is encoded.
_PER_CUT = 64  # an upper bound on the tokens that one cut between pieces adds


class ContextExceeded(InvalidArgument):
    """A prompt does not fit."""


class Tokenizer:
    """`definition` is the text of a tokenizer.json, from the file that `where` names.

    `special` has spellings by role, such as "bos_token". `templates` has a "default" chat template
    and maybe one for "tool_use". `add_start` overrules the definition on the start token,
    and with `add_end` a text to embed gets the end token. `response_template` is transformers'
    description of an answer. `added` are tokens from other files. With `starts_chats`, a chat gets
    the start token that `add_start` asks for even if the template does not write it.
    """

    def __init__(
        self,
        where: str,
        definition: str,
        special: Mapping[str, str],
        templates: Mapping[str, str],
        add_start: bool | None = None,
        add_end: bool = False,
        response_template: Any = None,
        added: Sequence[tokenizers.AddedToken] = (),
        starts_chats: bool = False,
    ) -> None:
        self.definition, self._where = definition, where
        self.special, self._templates = special, templates
        self._add_start, self._add_end = add_start, add_end
        self._starts_chats = starts_chats and add_start
        self._core = self._build()
        self._add(added)
        self._most: int | None = None  # tokens of one text
        self._literal = cache(self._build_literal)
        self.controls_in = lru_cache(64)(self._controls_in)
        self._added = self._core.get_added_tokens_decoder()
        self.controls = {i: token.content for i, token in self._added.items() if token.special}
        self._spellings = cache(lambda: masking.any_of(self.controls.values()))
        self._decoder = repr(self._core.decoder)
        self._start_token = self.token_id(special.get("bos_token", ""))
        self.end_token = self.token_id(special.get("eos_token", ""))
        self.template_source = templates.get("default")
        sources = "".join(templates.values())
        self.dialect = dialects.choose(response_template, sources)
        self.tells_the_date = "strftime_now" in sources

    @property
    def can_chat(self) -> bool:
        return self.template_source is not None

    @property
    def size(self) -> int:
        """One more than the highest token id."""
        return int(max(self._core.get_vocab_size(), max(self._added, default=-1) + 1))

    def within(self, tokens: int) -> "Tokenizer":
        """A copy that refuses a text far longer than `tokens`, without encoding all of it."""
        bounded = copy.copy(self)
        bounded._most = tokens
        return bounded

    def token_id(self, spelling: str) -> int | None:
        try:
            return int(self._core.token_to_id(spelling))
        except (TypeError, UnicodeError):
            return None

    def spelling(self, token: int) -> str:
        return str(self._core.id_to_token(token) or "")

    def is_added(self, token: int) -> bool:
        return token in self._added

    def is_control(self, token: int) -> bool:
        return token in self.controls

    def _controls_in(self, *texts: str) -> frozenset[int]:
        """The control tokens that any of the texts spells."""
        return frozenset(i for i, own in self.controls.items() if any(own in t for t in texts))

    def token_bytes(self, token: int) -> bytes:
        """The bytes of a token in the middle of a text. An id outside the vocabulary has none."""
        piece = self.spelling(token)
        if "ByteLevel" in self._decoder:
            if token in self._added or not all(symbol in _BYTE_OF for symbol in piece):
                return piece.encode()
            return bytes(_BYTE_OF[symbol] for symbol in piece)
        if "ByteFallback" in self._decoder and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        # Decoders drop the space that a text begins with, so take the second of two.
        once, twice = (self.decode([token] * count, controls=True) for count in (1, 2))
        return twice[len(once) :].encode()

    def decode(self, ids: Sequence[int], controls: bool = False) -> str:
        return str(self._core.decode(list(ids), skip_special_tokens=not controls))

    def encode(self, text: str) -> list[int]:
        """A raw prompt. Control tokens are parsed, and a model that takes BOS gets exactly one."""
        encoding = self._encode(self._core, _valid(text), decorate=True)
        ids: list[int] = encoding.ids
        start = self._start_token
        decorated = ids[:1] == [start] and encoding.sequence_ids[0] is None
        if decorated and (self._add_start is False or ids[1:2] == [start]):
            return ids[1:]
        if self._add_start and start is not None and ids[:1] != [start]:
            return [start, *ids]
        return ids

    def encode_bare(self, text: str) -> list[int]:
        """Without BOS or EOS."""
        return list(self._encode(self._core, _valid(text)).ids)

    def encode_whole(self, text: str) -> list[int]:
        """A complete text, such as one to embed, with EOS if the model takes it."""
        ids, end = self.encode(text), self.end_token
        return [*ids, end] if self._add_end and end is not None and ids[-1:] != [end] else ids

    def encode_chat(
        self, messages: Messages, tools: Sequence[Any] | None = None, **variables: Any
    ) -> list[int]:
        """Only the template writes control tokens. Their spelling in a message stays text.

        With the variable `continue_final_message`, the prompt ends where the last message does.
        `today` is the date that the template sees, such as "2026-01-31".
        """
        check_messages(messages)
        source = self._templates.get("tool_use" if tools else "default", self.template_source)
        if source is None:
            raise ModelError("the model has no chat template; give it a plain prompt instead")
        mask = masking.Mask(self._spellings(), self._check_size)
        try:
            given = mask.hide({**variables, "messages": messages, "tools": tools or None})
        except RecursionError:
            raise InvalidArgument("the messages or tools are nested too deeply") from None
        # Templates join a message's content to text, even where tool calls stand in its place.
        given["messages"] = [{**m, "content": m.get("content") or ""} for m in given["messages"]]
        cut = secrets.token_hex(16) if variables.get("continue_final_message") else None
        given["messages"][-1]["content"] += cut or ""
        given["messages"] = [quirks.reasoning_as_block(source, m) for m in given["messages"]]
        usual = {"add_generation_prompt": not cut, "documents": None}
        today = {"today": _day(variables.get("today"))}
        text = _valid(template.render(source, {**usual, **given, **today, **self.special}))
        if cut and cut not in text:
            raise InvalidArgument("the chat template drops the message that is to be continued")
        text = text.partition(cut)[0] if cut else text
        ids = self._encode_masked(text, mask)
        first = self._start_token if self._starts_chats else None
        return ids if first is None or ids[:1] == [first] else [first, *ids]

    def _encode_masked(self, text: str, mask: masking.Mask) -> list[int]:
        """Between two control tokens, text that holds a placeholder is encoded again, literally."""
        masked, text = mask.blanked(text), _valid(mask.reveal(text))
        encoding = self._encode(self._core, masked)
        ids: list[int] = []
        stretch: list[int] = []
        start = 0
        for token, (begin, end) in [
            *zip(encoding.ids, encoding.offsets, strict=True),
            (None, (len(text), 0)),
        ]:
            if token is not None and token not in self.controls:
                stretch.append(token)
                continue
            if text[start:begin] != masked[start:begin]:
                stretch = self._encode(self._literal(), text[start:begin]).ids
            ids += stretch if token is None else [*stretch, token]
            stretch, start = [], end
            self._check_size(len(ids))
        return ids

    def _add(self, tokens: Sequence[tokenizers.AddedToken]) -> None:
        known = {token.content: token for token in self._core.get_added_tokens_decoder().values()}
        new = [t for t in tokens if t.content not in known or t.special > known[t.content].special]
        if new:
            self._core.add_tokens(new)
            self.definition = self._core.to_str()

    def _check_size(self, tokens: int) -> None:
        if self._most is not None and tokens > self._most + _PIECE:
            raise ContextExceeded(
                f"the text has far more tokens than the limit of {self._most}; shorten it, or ask "
                "for a larger context"
            )

    def _build_literal(self) -> Any:
        tokenizer = self._build()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _build(self) -> Any:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        except BaseException as error:
            raise self._damaged(error) from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _encode(self, tokenizer: Any, text: str, decorate: bool = False) -> Any:
        if self._most is not None and len(text) > max(self._most, _PIECE):
            pieces = (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
            for tokens in accumulate(len(self._encode(tokenizer, p)) - _PER_CUT for p in pieces):
                self._check_size(tokens)
        try:  # Unlike `encode`, this lets other threads run.
            return tokenizer.encode_batch([text], add_special_tokens=decorate)[0]
        except BaseException as error:
            raise self._damaged(error) from None

    def _damaged(self, error: BaseException) -> BaseException:
        """The library has no error class, and its panics are not even an Exception."""
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return error
        return ModelError(
            f"the tokenizer in {self._where} is damaged ({error!s:.200}); download it again"
        )


class Detokenizer:
    """Text as tokens arrive. A character that spans tokens is held back until it is whole."""

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int], controls: Container[int] = ()
    ) -> None:
        """`context` is the prompt. Control tokens add no text, except those in `controls`."""
        self._tokenizer, self._controls = tokenizer, controls
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._begins_text = not context or tokenizer.is_control(context[-1])

    def push(self, token: int) -> str:
        if self._tokenizer.is_control(token) and token not in self._controls:
            return ""
        data = self._tokenizer.token_bytes(token)
        if data and self._begins_text:
            self._begins_text = False
            # SentencePiece puts a space before a text, which is no part of it.
            if data == b" " + self._tokenizer.decode([token], controls=True).encode():
                data = data[1:]
        return self._characters.decode(data)

    @property
    def within_character(self) -> bool:
        return bool(self._characters.getstate()[0])

    def flush(self) -> str:
        return self._characters.decode(b"", final=True)


def _valid(text: str) -> str:
    if not isinstance(text, str):
        raise InvalidArgument(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(
            f"the text is not valid Unicode at the end of {text[: error.end][-24:]!a}; "
            "give it in UTF-8"
        ) from None
    return text


def _day(given: object) -> str:
    try:
        return (date.today() if given is None else date.fromisoformat(str(given))).isoformat()
    except ValueError:
        raise InvalidArgument(f"today is {given!r:.80}, but must be such as 2026-01-31") from None


def check_messages(messages: Messages) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidArgument(
            f"messages must be a list with at least one message, not {messages!r:.200}"
        )
    for message in messages:
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (
                isinstance(message.get("content"), str)
                or (message.get("content") is None and message.get("tool_calls"))
            )
        ):
            raise InvalidArgument(
                f'a message is {{"role": text, "content": text}}, but got {message!r:.200}'
            )
