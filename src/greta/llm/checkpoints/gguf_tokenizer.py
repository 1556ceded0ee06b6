"""A GGUF file's vocabulary, rewritten as the tokenizer.json that it was made from."""

import json
import re
from typing import Any, NamedTuple, TypeAlias

from greta.llm.settings import Settings
from greta.llm.tokenizer import Tokenizer

Json: TypeAlias = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5  # the types of token
_NONE = dict.fromkeys(("none", "no_vocab"))
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# Many files name only one of the tokens that end a turn.
_ENDINGS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "<turn|>", "<|return|>", "<|call|>"),
)
# Converters call some of these user-defined, which would let a message write them.
_LOOKS_LIKE_CONTROL = re.compile(r'<\|(\w+\|?|"\|)>|<\w+\|>|<(start|end)_of_turn>')


class _Rule(NamedTuple):
    """How a byte-level BPE splits text before it merges."""

    pattern: str | None = None  # None: GPT-2's
    apart: tuple[str, ...] = ()  # What matches these is split off first.
    lone_digits: bool = False
    composed: bool = False  # The text is first brought to NFC.
    whole_words: bool = False  # A word that is a token is not merged from its letters.
    start_token: bool = False  # unless the file says otherwise


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACE = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACE}"


def _by_case(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACE}"


_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_BY_SIGN = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACE
)
_RULES = {
    name: rule
    for names, rule in {
        "gpt-2 phi-2": _Rule(),
        "smollm starcoder refact": _Rule(lone_digits=True),
        "llama-bpe llama3 llama-v3": _Rule(
            _by_word(_THREE_DIGITS), whole_words=True, start_token=True
        ),
        "dbrx smaug-bpe": _Rule(_by_word(_THREE_DIGITS)),
        "qwen2 deepseek-r1-qwen": _Rule(_by_word(_DIGIT), composed=True),
        "qwen35": _Rule(_by_word(_DIGIT, r"\p{L}\p{M}"), composed=True),
        "glm4": _Rule(_by_word(_THREE_DIGITS), whole_words=True),
        "deepseek-v3": _Rule(_BY_SIGN, apart=(_THREE_DIGITS, _HAN_AND_KANA)),
        "tekken": _Rule(_by_case("", _DIGIT), whole_words=True, start_token=True),
        "gpt-4o": _Rule(_by_case(f"{_SUFFIX}?", _THREE_DIGITS)),
    }.items()
    for name in names.split()
}


def read(metadata: Settings) -> Tokenizer | None:
    kinds = {
        "gpt2": _byte_level,
        "llama": _sentencepiece,
        "gemma4": _listed_pieces,
        "bert": _wordpiece,
    }
    if (build := metadata.choice("tokenizer.ggml.model", kinds | _NONE, "none")) is None:
        return None
    tokens = _listed(metadata, "tokens", str)
    types = _listed(metadata, "token_type", int, [_NORMAL] * len(tokens))
    special = {}
    for key, role in _ROLES.items():
        if (token := _token_id(metadata, key)) is not None and token < len(tokens):
            special[role] = tokens[token]
    vocabulary, added = {}, []
    for i, (spelling, kind) in enumerate(zip(tokens, types, strict=True)):
        if kind == _UNUSED or not spelling or (kind != _NORMAL and spelling == f"[PAD{i}]"):
            continue
        vocabulary[spelling] = i
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or spelling in _ENDINGS:
            control = kind != _USER_DEFINED or bool(_LOOKS_LIKE_CONTROL.fullmatch(spelling))
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            added.append({"id": i, "content": spelling, "special": control, **flags})

    definition, start_token = build(metadata, vocabulary, added)
    templates = {
        name: source
        for name, suffix in (("default", ""), ("tool_use", ".tool_use"))
        if isinstance(source := metadata.get(f"tokenizer.chat_template{suffix}"), str) and source
    }
    return Tokenizer(
        metadata.where,
        json.dumps({"version": "1.0", "added_tokens": added, **definition}, ensure_ascii=False),
        special,
        templates,
        # Gemma 4 needs its start token, though its first files say that it does not.
        build is _listed_pieces or metadata.flag("tokenizer.ggml.add_bos_token", start_token),
        build is not _wordpiece and metadata.get("tokenizer.ggml.add_eos_token") is True,
        starts_chats=True,  # as llama.cpp has it
    )


def stop_tokens(metadata: Settings, tokenizer: Tokenizer | None) -> frozenset[int]:
    named = [_token_id(metadata, key) for key in ("eos", "eot", "eom")]
    # Harmony uses <|end|> inside an answer, so a dialect's marks are not stop tokens.
    marks = tokenizer.dialect.marks(calling=True) if tokenizer else ""
    spelt = [tokenizer.token_id(end) for end in _ENDINGS if tokenizer and end not in marks]
    return frozenset(token for token in (*named, *spelt) if token is not None)


def _byte_level(
    metadata: Settings, vocabulary: dict[str, int], added: list[Json]
) -> tuple[Json, bool]:
    rule = metadata.choice("tokenizer.ggml.pre", _RULES)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps: list[Json] = [{**level, "use_regex": rule.pattern is None}]
    if rule.lone_digits:
        steps.insert(0, {"type": "Digits", "individual_digits": True})
    if rule.pattern:
        split = {"type": "Split", "behavior": "Isolated", "invert": False}
        steps[:0] = [{**split, "pattern": {"Regex": x}} for x in (*rule.apart, rule.pattern)]
    definition = {
        "normalizer": {"type": "NFC"} if rule.composed else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": level,
        "model": {
            "type": "BPE",
            "ignore_merges": rule.whole_words,
            "vocab": vocabulary,
            "merges": _listed(metadata, "merges", str),
        },
    }
    return definition, rule.start_token


def _sentencepiece(
    metadata: Settings, vocabulary: dict[str, int], added: list[Json]
) -> tuple[Json, bool]:
    """SentencePiece merges the adjacent pair that forms the highest-scoring piece. That equals a
    BPE whose merges are all the ways to cut each piece in two."""
    scores = _listed(metadata, "scores", float, [0.0] * len(_listed(metadata, "tokens", str)))
    whole = {token["content"] for token in added}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
        if piece not in whole and len(piece) <= 256
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    for token in added:
        # Phi-3 was trained without the line break that its template puts after a role.
        is_role = token["content"].startswith("<|") and token["content"] != "<|endoftext|>"
        token["rstrip"] = is_role and metadata.get("general.architecture") == "phi3"
        token["normalized"] = not token["special"] and "▁" in token["content"]
    return _pieces(metadata, vocabulary, merges)


def _listed_pieces(
    metadata: Settings, vocabulary: dict[str, int], added: list[Json]
) -> tuple[Json, bool]:
    """Gemma 4's tokenizer is SentencePiece, with its merges listed in the file."""
    return _pieces(metadata, vocabulary, _listed(metadata, "merges", str))


def _pieces(metadata: Settings, vocabulary: dict[str, int], merges: list[Any]) -> tuple[Json, bool]:
    encoding: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoding: list[Json] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoding += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if metadata.flag("tokenizer.ggml.add_space_prefix", True):
        encoding.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoding.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    definition = {
        "normalizer": {"type": "Sequence", "normalizers": encoding},
        "decoder": {"type": "Sequence", "decoders": decoding},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "fuse_unk": True,
            "unk_token": "<unk>" if "<unk>" in vocabulary else None,
            "vocab": vocabulary,
            "merges": merges,
        },
    }
    return definition, True


def _wordpiece(
    metadata: Settings, vocabulary: dict[str, int], added: list[Json]
) -> tuple[Json, bool]:
    """The file marks the pieces that begin a word, where BERT marks the others."""
    whole, spelling = {token["content"] for token in added}, {i: s for s, i in vocabulary.items()}

    def special(*roles: str) -> list[Any]:
        ids = (_token_id(metadata, role) for role in roles)
        if (token := next((id for id in ids if id in spelling), None)) is None:
            raise metadata.wrong(f"tokenizer.ggml.{roles[0]}_token_id", "a token's id")
        return [spelling[token], token]

    def own(piece: str) -> str:
        return piece if piece in whole else piece[1:] if piece.startswith("▁") else f"##{piece}"

    lowercase = metadata.flag("tokenizer.ggml.normalizer.lowercase", True)
    definition = {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": lowercase,
            "strip_accents": metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowercase),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": special("bos", "cls"),
            "sep": special("seperator", "eos"),  # as llama.cpp spells it
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": special("unknown")[0],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {own(piece): i for piece, i in vocabulary.items()},
        },
    }
    return definition, True


def _listed(
    metadata: Settings, name: str, kind: type, default: list[Any] | None = None
) -> list[Any]:
    """A GGUF array has one item type, so one item is checked. Its length must match `default`."""
    key = f"tokenizer.ggml.{name}"
    items = metadata.get(key, default)
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items[:1]):
        raise metadata.wrong(key, f"a list of {kind.__name__}")
    if default is not None and len(items) != len(default):
        raise metadata.wrong(key, f"as long as the {len(default):,} tokens")
    return items


def _token_id(metadata: Settings, role: str) -> int | None:
    """Converters write -1, signed or unsigned, for an absent token."""
    token = metadata.get(f"tokenizer.ggml.{role}_token_id")
    return token if type(token) is int and 0 <= token < 2**31 else None
