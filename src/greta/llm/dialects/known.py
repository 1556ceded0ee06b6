"""The known dialects, and how a checkpoint's dialect is detected."""

import json
from dataclasses import replace
from typing import Any

from greta.llm.dialects.forms import Dialect, Json, NamedCall, ObjectCall, Span, Tags

_QWEN_XML = NamedCall(
    ("<tool_call>\n<function={name}>\n", "<function={name}>\n"),
    Tags("<parameter={name}>\n", "\n</parameter>\n", "</function>"),
    "\n</tool_call>",
)
_GLM = NamedCall(
    ("<tool_call>{name}",),
    Tags("<arg_key>{name}</arg_key><arg_value>", "</arg_value>", "</tool_call>"),
)
_GLM_IN_LINES = NamedCall(
    ("<tool_call>{name}\n",),
    Tags("<arg_key>{name}</arg_key>\n<arg_value>", "</arg_value>\n", "</tool_call>"),
)
_GEMMA = Dialect(
    NamedCall(("<|tool_call>call:{name}",), Json(quote='<|"|>'), "<tool_call|>"),
    Span("<|channel>thought\n", "<channel|>"),
    ends=("<turn|>", "<|tool_response>"),
)
# The recipient stands after the channel or before it, and the type of content may be left out.
_HARMONY_HEADS = tuple(
    f"{address}{kind}<|message|>"
    for channel in ("commentary", "analysis")
    for address in (
        f"<|channel|>{channel} to=functions.{{name}}",
        f" to=functions.{{name}}<|channel|>{channel}",
    )
    for kind in (" <|constrain|>json", " json", "")
)
_HARMONY = Dialect(
    NamedCall(_HARMONY_HEADS),
    Span("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    fillers=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
        "<|end|><|start|>assistant",
        "<|end|>",
    ),
    ends=("<|call|>", "<|return|>"),
)
_MISTRAL = "[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"
_KIMI = NamedCall(
    ("<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",),
    tail="<|tool_call_end|>",
    section=Span("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
)


def _deepseek(mark: str) -> str:
    return f"<\N{FULLWIDTH VERTICAL LINE}{mark.replace(' ', '▁')}\N{FULLWIDTH VERTICAL LINE}>"


_BEGIN, _SEPARATOR, _END = map(_deepseek, ("tool call begin", "tool sep", "tool call end"))
_SECTION = Span(_deepseek("tool calls begin"), _deepseek("tool calls end"))
_DEEPSEEK_V3 = NamedCall(
    (f"{_BEGIN}function{_SEPARATOR}{{name}}\n```json\n",), Json(), f"\n```{_END}", _SECTION
)
_DEEPSEEK_V3_1 = NamedCall((f"{_BEGIN}{{name}}{_SEPARATOR}",), Json(), _END, _SECTION)

# A template has the first dialect whose key strings all occur in it.
_DIALECTS = {
    ("<function=", "<parameter=", "<tool_call>"): Dialect(_QWEN_XML),
    ("</arg_key>\n<arg_value>", "<tool_call>"): Dialect(_GLM_IN_LINES, ends=("<|observation|>",)),
    ("<arg_key>", "<tool_call>"): Dialect(_GLM, ends=("<|observation|>",)),
    ("<|tool_call>",): _GEMMA,
    ("<|channel|>", "<|message|>"): _HARMONY,
    ("[TOOL_CALLS]", "[CALL_ID]"): Dialect(NamedCall(_MISTRAL[::-1])),
    ("[TOOL_CALLS]", "[ARGS]"): Dialect(NamedCall(_MISTRAL)),
    ("[TOOL_CALLS]",): Dialect(ObjectCall("[TOOL_CALLS]", listed=True)),
    (_SEPARATOR, "```json"): Dialect(_DEEPSEEK_V3),
    (_SEPARATOR,): Dialect(_DEEPSEEK_V3_1),
    ("<|tool_call_argument_begin|>",): Dialect(_KIMI),
    ("<tool_call>",): Dialect(ObjectCall("<tool_call>\n", "\n</tool_call>")),
    ("<|tool_call|>",): Dialect(ObjectCall("<|tool_call|>", listed=True)),
    ("<|start_header_id|>", '"parameters": '): Dialect(ObjectCall(key="parameters")),
}


def choose(response_template: Any, chat_template: str) -> Dialect:
    """`response_template` is transformers' description of an answer. What it leaves open, or
    states in a way that greta cannot read, is taken from the chat template."""
    fields = _entry(response_template, "fields")
    calls = _entry(fields, "tool_calls")
    spelt = json.dumps(calls, ensure_ascii=False).replace("\\", "")  # without a pattern's escapes
    dialect = _by_signs(spelt)
    if dialect is None and (marks := _marks(calls)) and _entry(calls, "content") == "json":
        dialect = Dialect(ObjectCall(*marks))
    dialect = dialect or _by_signs(chat_template) or Dialect()

    stated = (_marks(_entry(fields, name)) for name in ("reasoning_content", "thinking"))
    used = (span for span in dialect.spans if span.close in chat_template)
    return replace(dialect, reasoning=next(filter(None, (*stated, dialect.reasoning, *used)), None))


def _by_signs(text: str) -> Dialect | None:
    spoken = (found for signs, found in _DIALECTS.items() if all(sign in text for sign in signs))
    return next(spoken, None)


def _entry(mapping: Any, key: str) -> Any:
    return mapping.get(key) if isinstance(mapping, dict) else None


def _marks(field: Any) -> Span | None:
    """A field's opening and closing marks, if they are plain text. A list gives its first entry."""
    given = (_entry(field, key) for key in ("open", "close"))
    marks = [mark[0] if mark and isinstance(mark, list) else mark for mark in given]
    return Span(*marks) if all(isinstance(mark, str) and mark.strip() for mark in marks) else None
