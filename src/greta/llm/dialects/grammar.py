"""An answer's format as a grammar for llguidance, in its variant of Lark.

A control token that is a mark matches as its text. Other control tokens may occur only in free
text.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import regex

from greta.errors import InvalidArgument
from greta.llm.dialects import schemas
from greta.llm.dialects.arguments import dumps
from greta.llm.dialects.forms import AnswerFormat, Call, Json, NamedCall, ObjectCall, Span
from greta.llm.dialects.source import NAME, pieces_of
from greta.llm.dialects.values import Rules, literal, write_arguments

_ANY_ARGUMENTS = {"type": "object"}


def lark(format: AnswerFormat, controls: str | None, check: Callable[[str], None]) -> str:
    """`controls` is an expression for the control tokens that free text may hold. `check` raises
    InvalidArgument for a grammar that does not compile."""
    return _Grammar(format, controls, check).text()


class _Grammar:
    def __init__(
        self, format: AnswerFormat, controls: str | None, check: Callable[[str], None]
    ) -> None:
        self._format, self._dialect, self._check = format, format.dialect, check
        self._controls = controls
        self._rules = Rules()
        self._is_held = format.forced or format.schema is not None

    def text(self) -> str:
        return self._rules.text(self._held() if self._is_held else self._free())

    def _held(self) -> str:
        """One call, or content that follows the schema. Reasoning may come first."""
        format, rules = self._format, self._rules
        answers = [self._whole_call(name) for name in format.functions]
        if format.schema is not None and not format.forced:
            opening = literal(self._dialect.fillers[0]) if self._dialect.fillers else ""
            answers.append(f"{opening} {rules.json(schemas.tidied(format.schema))}")
        answer = rules.rule(" | ".join(answers))
        if format.opened:
            return f"{self._reasoning(format.opened)} GAP? {answer}"
        if (span := self._dialect.reasoning) and format.may_reason:
            opening = literal(span.open.strip())
            return f"({opening} {self._reasoning(span)} GAP?)? {answer}"
        return answer

    def _free(self) -> str:
        """Free text, in which a call to a strict function is constrained once it has begun."""
        rules = self._rules
        calls = " | ".join(f"{self._after_text(start)} ({rest})" for start, rest in self._starts())
        answer = rules.rule(f"({self._lead} ({calls}))* {self._lead} TEXT")

        def reasoned(span: Span) -> str:
            return f"({self._reasoning(span)} {answer} | {self._lead} TEXT)"

        if self._format.opened:
            return reasoned(self._format.opened)
        openings = (
            f"{rules.rule(f'SPACE {_loosely(span.open)}', lazy=True)} {reasoned(span)}"
            for span in self._dialect.spans
        )
        return " | ".join([*openings, answer])

    def _starts(self) -> Iterator[tuple[str, str]]:
        """Pairs of the text that begins a call, and the rule that must follow it."""
        for name, function in self._format.functions.items():
            if function.strict:
                named = f'"\\"name\\"" SPACE ":" SPACE {literal(dumps(name))}'
                key = r'/,\s{0,20}"(arguments|parameters)": ?/'
                yield named, rf"{key} {self._arguments(name, ObjectCall())} /\s{{0,20}}\}}/"
        if isinstance(form := self._dialect.call, NamedCall):
            rests = defaultdict[str, list[str]](list)
            for head in form.heads:
                start, _, rest = head.partition("{name}")
                rests[start] += [self._named(name, rest, form) for name in self._format.functions]
            yield from ((_loosely(start), " | ".join(rest)) for start, rest in rests.items())

    def _whole_call(self, name: str) -> str:
        if isinstance(form := self._dialect.call, NamedCall):
            start, _, rest = form.heads[0].partition("{name}")
            before, after = form.section.open + start, form.tail + form.section.close
            return f"{literal(before)} {self._named(name, rest, form)} {literal(after)}"
        before = f'{form.open}{"[" * form.listed}{{"name": {dumps(name)}, "{form.key}": '
        after = f"}}{']' * form.listed}{form.close}"
        return f"{literal(before)} {self._arguments(name, form)} {literal(after)}"

    def _named(self, name: str, rest_of_head: str, form: NamedCall) -> str:
        if not regex.fullmatch(NAME, name):
            raise InvalidArgument(
                f"the model cannot write the tool name {name!r:.80} in a call; use letters, "
                "digits, _ and -"
            )
        first, *others = rest_of_head.split("{id}")
        head = " ID ".join(map(literal, [name + first, *others]))
        return f"{self._rules.terminal(head)} {self._arguments(name, form)}"

    def _arguments(self, name: str, form: Call) -> str:
        """A function that is not strict is constrained by as much of its schema as is
        enforceable."""
        function = self._format.functions[name]
        syntax = form.arguments if isinstance(form, NamedCall) else Json()

        def written(change: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> str:
            schema = schemas.mapped(schemas.of_arguments(function.parameters), change)
            trial = Rules()
            self._check(trial.text(write_arguments(trial, syntax, schema, function.strict)))
            return self._rules.rule(write_arguments(self._rules, syntax, schema, function.strict))

        if function.strict:
            try:
                return written()
            except InvalidArgument as error:
                raise InvalidArgument(f"for the strict tool {name:.80}, {error}") from None
        for change in (dict, self._without_bad_pattern) if self._is_held else ():
            with suppress(InvalidArgument):
                return written(change)
        return self._rules.rule(write_arguments(self._rules, syntax, _ANY_ARGUMENTS, strict=False))

    def _without_bad_pattern(self, schema: dict[str, Any]) -> dict[str, Any]:
        if "pattern" in schema:
            try:
                trial, alone = Rules(), {"type": "string", "pattern": schema["pattern"]}
                self._check(trial.text(trial.json(alone)))
            except InvalidArgument:
                del schema["pattern"]
        return schema

    def _reasoning(self, span: Span) -> str:
        return f"{self._lead} {self._after_text(_loosely(span.close))}"

    def _after_text(self, mark: str) -> str:
        """Free text, up to the first place where it ends in the mark."""
        return self._rules.rule(f"TEXT {mark}", lazy=True)

    @cached_property
    def _lead(self) -> str:
        """Free text, up to the last control token in it."""
        return f"(TEXT {self._controls})*" if self._controls else ""


def _loosely(mark: str) -> str:
    """A rule for a mark, with the flexible white space that the parser accepts."""
    return " ".join("SPACE" if piece == " " else literal(piece) for piece in pieces_of(mark))
