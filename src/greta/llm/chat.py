"""One request for the assistant's next turn, whichever interface it came through."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, get_args

from greta.errors import InvalidArgument
from greta.llm.dialects import AnswerFormat, Function, Reader
from greta.llm.dialects.forms import Span
from greta.llm.dialects.source import pattern_of
from greta.llm.engine import Job, Sampling
from greta.llm.history import Template
from greta.llm.prompter import Prompter
from greta.llm.tokenizer import Messages, Tokenizer

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Mode: TypeAlias = Literal["none", "auto", "required"]

_NEAREST_EFFORT = {"none": "low", "minimal": "low", "max": "xhigh"}
_TAIL = 64  # how many of a prompt's last tokens are searched for a reasoning mark


class WrongField(InvalidArgument):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(problem)
        self.field = field


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Messages
    tools: Sequence[Mapping[str, Any]] = ()  # in OpenAI's form
    mode: Mode = "auto"  # whether the answer may call a tool, or must
    allowed: Collection[str] | None = None  # the tools that it may call; by default all
    parallel: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the template
    thinking: bool | None = None  # None leaves it to the template.
    effort: Effort | None = None
    reasoning_limit: int | None = None  # in tokens
    continues: bool = False  # The last message is the start of the answer.
    reasons_before_json: bool = True  # Otherwise a schema holds from the first token.

    def __post_init__(self) -> None:
        if self.effort not in (None, *get_args(Effort)):
            known = ", ".join(get_args(Effort))
            problem = f"reasoning_effort is {self.effort!r:.80}, but must be one of {known}"
            raise WrongField("reasoning_effort", problem)
        if not isinstance(self.variables, Mapping):
            raise InvalidArgument(f"chat_template_kwargs is {self.variables!r:.80}, not a mapping")
        if taken := self.variables.keys() & {"self", "messages", "tools"}:
            name = f"chat_template_kwargs.{min(taken)}"
            raise WrongField(name, f"{name} is not supported; greta sets it")

    def prompt(self, prompter: Prompter) -> tuple[list[int], Span | None]:
        """The prompt's tokens, and the reasoning span that they leave open, if any."""
        tokenizer, variables = prompter.text, self._variables(prompter.template)
        tools = [{"type": "function", "function": shown} for shown, _ in self._functions()]
        ids = prompter.template.encode(self.messages, tools * (self.mode != "none"), variables)
        if self.continues:
            return ids, _open_at_end(tokenizer, self.messages[-1]["content"] or "")
        spans = tokenizer.dialect.spans
        opened = next((span for span in spans if _ends_in(tokenizer, ids, span.open)), None)
        has_switch = "enable_thinking" in (tokenizer.template_source or "")
        span = opened or (None if has_switch else tokenizer.dialect.reasoning)
        if self._thinking is False and span and not _is_closed(tokenizer, ids):
            # The template cannot turn thinking off, so append an empty reasoning span.
            return ids + tokenizer.encode_bare(("" if opened else span.open) + span.close), None
        return ids, opened

    def job(self, prompter: Prompter, sampling: Sampling) -> Job:
        prompter.check_generates()
        functions = self._callable()
        ids, opened = self.prompt(prompter)
        dialect, schema = prompter.text.dialect, sampling.json_schema
        closed = self.continues or _is_closed(prompter.text, ids)
        may_reason = bool(opened or (dialect.reasoning and not closed))
        if schema is not None and not functions and not (self.reasons_before_json and may_reason):
            if not dialect.fillers:  # The whole answer is JSON.
                return prompter.job(ids, sampling)
            opened, may_reason = None, False
        job = prompter.job(ids, replace(sampling, json_schema=None))
        limit = self.reasoning_limit
        format = AnswerFormat(
            dialect,
            functions,
            forced=self.mode == "required",
            parallel=self.parallel,
            schema=schema,
            opened=opened,
            may_reason=may_reason,
            reasoning_limit=limit if may_reason and limit and limit < job.limit else None,
            continues=self.continues,
        )
        return job._replace(format=format, ends=prompter.template.ends)

    @property
    def _thinking(self) -> bool | None:
        if self.effort == "none" or self.reasoning_limit == 0:
            return False
        return True if self.effort and self.thinking is None else self.thinking

    def _variables(self, template: Template) -> dict[str, Any]:
        """The template's variables. Those that the caller passed take precedence."""
        own: dict[str, Any] = {"continue_final_message": True} if self.continues else {}
        if (thinking := self._thinking) is not None:
            own |= {"enable_thinking": thinking, "thinking": thinking}
        if self.effort:
            own["reasoning_effort"] = _nearest_effort(self.effort, template)
        return own | dict(self.variables)

    def _functions(self) -> list[tuple[dict[str, Any], bool]]:
        """Each tool's function as the template gets it, and whether it is strict."""
        if not isinstance(self.tools, list | tuple):
            raise WrongField("tools", f"tools is {self.tools!r:.80}, but must be a list")
        found = []
        for tool in self.tools:
            given = tool.get("function", tool) if isinstance(tool, Mapping) else None
            given = given if isinstance(given, Mapping) else {}
            parameters = given.get("parameters", {"type": "object", "properties": {}})
            if not (given.get("name") and isinstance(parameters, dict)):
                form = '{"type": "function", "function": {"name": text, "parameters": schema}}'
                raise WrongField("tools", f"a tool is {form}, not {tool!r:.200}")
            shown = {"name": str(given["name"]), "description": given.get("description") or ""}
            found.append((shown | {"parameters": parameters}, bool(given.get("strict"))))
        return found

    def _callable(self) -> dict[str, Function]:
        offered = {f["name"]: Function(f["parameters"], strict) for f, strict in self._functions()}
        names = set(offered if self.allowed is None else self.allowed)
        if (absent := names - offered.keys()) or (self.mode == "required" and not names):
            wanted = min(absent, default="a call")
            problem = f"tool_choice asks for {wanted:.80}, but tools has no such function"
            raise WrongField("tool_choice", problem)
        return {name: f for name, f in offered.items() if name in names and self.mode != "none"}


def reader_of(job: Job) -> Reader:
    return Reader(job.format, origin=(job.prompt, job.choice))


def _ends_in(tokenizer: Tokenizer, ids: list[int], mark: str) -> bool:
    tail = tokenizer.decode(ids[-_TAIL:], controls=True)
    return bool(pattern_of(mark, after=r"\s*\Z").search(tail))


def _nearest_effort(effort: str, template: Template) -> str:
    """Most templates end at "high". Qwen3.8's has "xhigh" in its place."""
    effort = _NEAREST_EFFORT.get(effort, effort)
    if effort in ("high", "xhigh") and not template.names(effort):
        return "xhigh" if template.names("xhigh") else "high"
    return effort


def _is_closed(tokenizer: Tokenizer, ids: list[int]) -> bool:
    """Whether the prompt ends by closing the reasoning. In Harmony, the closing marker also ends a
    user's turn, so the opening marker must precede it."""
    dialect = tokenizer.dialect
    marks = (span.open * (span.close in dialect.fillers) + span.close for span in dialect.spans)
    return any(_ends_in(tokenizer, ids, mark) for mark in marks)


def _open_at_end(tokenizer: Tokenizer, begun: str) -> Span | None:
    reader = Reader(AnswerFormat(tokenizer.dialect))
    reader.push(begun + " ")
    return reader.reasoning
