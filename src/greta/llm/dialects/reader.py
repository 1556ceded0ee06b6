"""Splitting an answer into reasoning, content and tool calls, as it arrives."""

import hashlib
import io
from collections.abc import Callable, Mapping
from functools import partial

import regex

from greta.llm.dialects.arguments import JsonReader, dumps, loads, read_tags
from greta.llm.dialects.forms import (
    AnswerFormat,
    Call,
    Dialect,
    Function,
    NamedCall,
    ObjectCall,
    Span,
    Tags,
)
from greta.llm.dialects.parts import Kind, Part, joined
from greta.llm.dialects.source import Malformed, Match, Parsing, Pattern, Source, pattern_of

_SPACE = r"\s*"
_OBJECT = r'\s*(?:\[\s*)?(?P<body>\{\s*")'  # Calls may stand in a list.
_ANOTHER_OBJECT = regex.compile(r'\s*[,;]?\s*(?P<body>\{\s*")')
_LIST_END = regex.compile(r"\s*\]")
_PLAIN = AnswerFormat(Dialect(), continues=True)


class Reader:
    """A streaming parser of reasoning and tool calls. Content without marks passes through
    unchanged, and white space around a mark is dropped.

    Reasoning opens only where no content directly precedes it, so an answer can mention `<think>`.
    Calls are not recognised inside reasoning.
    """

    def __init__(self, format: AnswerFormat | None, origin: object = None) -> None:
        """With no format, everything is content. Call ids are derived from `origin`: they enter the
        next turn's prompt, so they must be reproducible."""
        format = format or _PLAIN
        self.reasoning: Span | None = format.opened  # the span that the text is in
        self.calls = 0  # how many calls are complete
        self._format, self._source = format, Source()
        self._origin, self._tried = origin, 0
        self._parts: list[Part] = []
        self._space = ""  # trailing white space, held back in case a mark follows
        self._after_mark = False
        self._parser = self._answer()

    def push(self, piece: str, last: bool = False) -> list[Part]:
        self._source.add(piece)
        self._source.ended = last
        next(self._parser, None)
        parts, self._parts = self._parts, []
        return list(joined(parts))

    def _answer(self) -> Parsing[None]:
        source, forms = self._source, self._forms()
        begun = self._format.continues
        if self.reasoning:
            yield from self._reason(self.reasoning)
        while True:
            while (self._after_mark or not begun) and (yield from self._opening()):
                pass
            begun = True
            found = yield from source.find(list(forms), self._content)
            if not found:
                self._emit("content", self._space)
                return
            if form := forms[found.re]:
                yield from self._calls(form, found)
            else:
                source.take(len(found[0]))
                self._space, self._after_mark = "", True

    def _forms(self) -> dict[Pattern, Call | None]:
        """The patterns to search content for, each with its form of call, or None to drop it."""
        dialect, forms = self._format.dialect, dict[Pattern, Call | None]()
        for form in dialect.calls if self._format.functions else ():
            if isinstance(form, NamedCall):
                forms |= dict.fromkeys(map(pattern_of, form.heads), form)
                forms |= dict.fromkeys(map(pattern_of, filter(None, form.section)))
            elif form.open:
                forms.setdefault(pattern_of(form.open, after=_OBJECT), form)
        return forms | dict.fromkeys(map(pattern_of, dialect.fillers))

    def _opening(self) -> Parsing[bool]:
        """Parse reasoning or a bare JSON call, if one begins here."""
        for span in self._format.dialect.spans:
            if (yield from self._source.match(pattern_of(span.open, _SPACE))):
                yield from self._reason(span)
                return True
        if self._format.functions:
            found = yield from self._source.peek(pattern_of("", after=_OBJECT))
            return bool(found and (yield from self._calls(ObjectCall(), found)))
        return False

    def _reason(self, span: Span) -> Parsing[None]:
        self.reasoning, self._space, self._after_mark = span, "", True
        yield from self._source.until(pattern_of(span.close), partial(self._write, "reasoning"))
        self.reasoning, self._space, self._after_mark = None, "", True

    def _calls(self, form: Call, found: Match) -> Parsing[bool]:
        """Parse the calls at `found`, and return whether they were valid. A bad one becomes
        content."""
        source, head = self._source, found
        while True:
            source.taken = io.StringIO()
            body = head.end() if isinstance(form, NamedCall) else head.start("body")
            source.take(body - head.start())
            call = _Call(self._format.functions, self._announcer())
            try:
                if isinstance(form, NamedCall):
                    yield from call.read_named(source, form, head["name"])
                else:
                    yield from call.read_object(source)
            except Malformed:
                call.end("broken")
                yield from self._broken(form)
                return False
            call.end("complete")
            self.calls += 1
            self._space, self._after_mark = "", True
            another = isinstance(form, ObjectCall) and (yield from source.peek(_ANOTHER_OBJECT))
            if not another:
                break
            head = another
        if isinstance(form, ObjectCall):
            yield from source.match(_LIST_END)
        yield from source.match(pattern_of(_closing(form), _SPACE))
        return True

    def _announcer(self) -> Callable[[Part], None]:
        """The callback that receives the next call's parts, and gives the call its id."""
        wanted = self._format.parallel or not self.calls

        def emit(part: Part) -> None:
            if part.kind == "call":
                self._tried += 1
                digest = hashlib.sha256(repr((self._origin, self._tried)).encode()).hexdigest()
                part = part._replace(id=digest[:9])  # Mistral's templates take no other length.
            if wanted:
                self._parts.append(part)

        return emit

    def _broken(self, form: Call) -> Parsing[None]:
        """Emit a broken call as content, up to its closing mark. The rest of its arguments might
        quote another call, so they are not searched."""
        self._content(self._source.taken.getvalue())
        if isinstance(form, NamedCall) and isinstance(form.arguments, Tags):
            closing = form.tail or form.arguments.end
        else:
            closing = _closing(form)
        found = closing and (yield from self._source.until(pattern_of(closing), self._content))
        if found:
            self._content(found[0])

    def _content(self, text: str) -> None:
        self._write("content", text)

    def _write(self, kind: Kind, text: str) -> None:
        text = text.lstrip() if self._after_mark else self._space + text
        certain = text.rstrip() if kind == "reasoning" or self._format.functions else text
        self._emit(kind, certain)
        self._space, self._after_mark = text[len(certain) :], self._after_mark and not certain

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))


class _Call:
    """One call being parsed. It is announced at its first argument, so an earlier error hides
    it."""

    def __init__(self, functions: Mapping[str, Function], emit: Callable[[Part], None]) -> None:
        self._functions, self._emit = functions, emit
        self._name: str | None = None
        self._announced = False

    def read_named(self, source: Source, form: NamedCall, name: str) -> Parsing[None]:
        parameters = self._functions[self._named(name)].parameters
        if isinstance(form.arguments, Tags):
            yield from read_tags(source, form.arguments, parameters, self._write)
        else:
            yield from JsonReader(source, form.arguments.quote).arguments(self._write)

    def read_object(self, source: Source) -> Parsing[None]:
        """Arguments that come before the name, or as a string of JSON, cannot stream."""
        reader, held = JsonReader(source), None

        def member(key: str) -> Parsing[None]:
            nonlocal held
            if key not in ("name", "arguments", "parameters"):
                yield from reader.whole()
            elif self._announced:
                raise Malformed
            elif key == "name":
                self._named((yield from reader.whole()))
            elif self._name and (yield from reader.is_at("{")):
                yield from reader.arguments(self._write)
            else:
                held = yield from reader.whole()

        yield from reader.members(member)
        if not self._announced:
            arguments = (loads(held) if held and isinstance(held, str) else held) or {}
            if self._name is None or not isinstance(arguments, dict):
                raise Malformed
            self._write(dumps(arguments)[:-1])

    def end(self, how: Kind) -> None:
        if how == "complete":
            self._write("}")
        if self._announced:
            self._emit(Part(how))

    def _named(self, name: object) -> str:
        if not isinstance(name, str) or name not in self._functions:
            raise Malformed
        self._name = name
        return name

    def _write(self, text: str) -> None:
        if text and not self._announced:
            assert self._name
            self._announced = True
            self._emit(Part("call", self._name))
        if text:
            self._emit(Part("arguments", text))


def _closing(form: Call) -> str:
    return form.tail if isinstance(form, NamedCall) else form.close
