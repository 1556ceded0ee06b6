"""The terms in which a dialect is described.

A mark is a delimiter that structures an answer, such as `</think>`. It counts whether the model
writes it as one control token or as ordinary text. Marks are given as the chat template writes
them, but match with any amount of white space in place of their own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

Schema: TypeAlias = Mapping[str, Any]


class Span(NamedTuple):
    open: str
    close: str


@dataclass(frozen=True)
class Json:
    """Arguments as a JSON object. With `quote`, keys are bare, and strings are unescaped between
    two such quotes."""

    quote: str | None = None


@dataclass(frozen=True)
class Tags:
    """Each argument as text between tags. Only the tool's schema tells 7 from "7"."""

    open: str  # with {name} for the key
    close: str
    end: str  # what follows the last argument


@dataclass(frozen=True)
class NamedCall:
    """A call whose function is named in a head, before its arguments."""

    heads: tuple[str, ...]  # with {name}, and maybe {id}. A forced call has the first.
    arguments: Json | Tags = Json()
    tail: str = ""
    section: Span = Span("", "")  # around all the calls of a turn  # noqa: RUF009


@dataclass(frozen=True)
class ObjectCall:
    """A call as one JSON object, with a name and arguments. With no `open`, it begins an answer."""

    open: str = ""
    close: str = ""
    key: str = "arguments"
    listed: bool = False  # The calls of a turn stand in a JSON list.


Call: TypeAlias = NamedCall | ObjectCall

# These are read in every dialect, as models often fall back on them.
_COMMON_REASONING = (Span("<think>", "</think>"), Span("[THINK]", "[/THINK]"))
_COMMON_CALLS = (
    ObjectCall("<tool_call>", "</tool_call>"),
    ObjectCall("[TOOL_CALLS]"),
    ObjectCall("<|python_tag|>"),
    ObjectCall("<|tool_call|>", "<|/tool_call|>"),
    ObjectCall(),
)


@dataclass(frozen=True)
class Dialect:
    call: Call = ObjectCall()
    reasoning: Span | None = None
    fillers: tuple[str, ...] = ()  # marks that are dropped. Content begins with the first.
    ends: tuple[str, ...] = ()  # marks that end a turn, beside the model's stop tokens

    @property
    def spans(self) -> tuple[Span, ...]:
        """The reasoning spans that the parser accepts, the dialect's own first."""
        return tuple(dict.fromkeys(filter(None, (self.reasoning, *_COMMON_REASONING))))

    @property
    def calls(self) -> tuple[Call, ...]:
        """The forms that are read, the dialect's own first."""
        return tuple(dict.fromkeys((self.call, *_COMMON_CALLS)))

    def marks(self, calling: bool) -> str:
        """All marks, joined. A control token that occurs in them is part of an answer's
        structure."""
        marks = [*(mark for span in self.spans for mark in span), *self.fillers]
        return "\n".join([*marks, *self._call_marks()] if calling else marks)

    def _call_marks(self) -> Iterator[str]:
        for call in self.calls:
            if isinstance(call, ObjectCall):
                yield from (call.open, call.close)
            else:
                yield from (*call.heads, call.tail, *call.section)
                yield from filter(None, vars(call.arguments).values())


class Function(NamedTuple):
    parameters: Schema
    strict: bool = False


@dataclass(frozen=True)
class AnswerFormat:
    """How to parse and constrain one answer. It can be pickled."""

    dialect: Dialect
    functions: Mapping[str, Function] = field(default_factory=dict)  # those that it may call
    forced: bool = False  # The answer must be a call.
    parallel: bool = True  # Otherwise calls after the first are dropped.
    schema: Schema | None = None  # of its content
    opened: Span | None = None  # the reasoning that the prompt has begun
    may_reason: bool = True  # before a forced call, or before content with a schema
    reasoning_limit: int | None = None  # in tokens
    continues: bool = False  # The prompt ends in the middle of its content.

    @property
    def marks(self) -> str:
        return self.dialect.marks(calling=bool(self.functions))

    @property
    def has_grammar(self) -> bool:
        strict = any(function.strict for function in self.functions.values())
        return strict or self.forced or self.schema is not None
