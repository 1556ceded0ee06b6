"""Reasoning and tool calls in every dialect, through the engine, with the real templates."""

import json
import random
import re
from typing import NamedTuple

import jsonschema
import numpy as np
import pytest

import greta
from greta.llm.chat import Chat
from greta.llm.dialects import AnswerFormat, Function, Message, Reader, choose
from greta.llm.engine import Job, Sampling
from greta.llm.engine.grammar import Grammars
from greta.llm.engine.reasoning import ReasoningLimit
from greta.llm.prompter import Prompter
from tests.support import llama_source, scripted

WHY, SAID = "They want the weather.", "Let me look."
ARGUMENTS = {"city": 'São "P"\n7', "days": 2, "units": {"of": ["a", 1.5, True, None]}, "zip": "123"}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
UNITS = json.dumps(ARGUMENTS["units"])
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer"},
        "units": {"type": "object"},
        "zip": {"type": "string"},
    },
    "required": ["city"],
}
VALUES = {"city": ARGUMENTS["city"], "days": "2", "units": UNITS, "zip": "123"}
ASK = [{"role": "user", "content": "Weather?"}]


def tools(strict=False, schema=SCHEMA):
    function = {"name": "get", "description": "Looks.", "parameters": schema, "strict": strict}
    return [{"type": "function", "function": function}, {"function": {"name": "get_all"}}]


def each(form):
    return "".join(form.format(key, value) for key, value in VALUES.items())


def deepseek(text):
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return re.sub(r"<([a-z ]+)>", lambda m: f"<{bar}{m[1].replace(' ', '▁')}{bar}>", text)


class Speech(NamedTuple):
    """How a family writes a call, and what it writes before content: with {} for its reasoning."""

    call: str
    reasoning: str = ""
    content: str = "{}"


OBJECT = f'{{"name": "get", "arguments": {JSON}}}'
HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
XML = "<tool_call>\n<function=get>\n%s</function>\n</tool_call>" % each(  # noqa: UP031
    "<parameter={}>\n{}\n</parameter>\n"
)
GEMMA = '{city:"São \'P\'\n7",days:2,units:{of:["a",1.5,true,null]},zip:"123"}'
GEMMA = GEMMA.replace('"', '<|"|>').replace("'", '"')
FAMILIES = {
    "Qwen-Qwen3-0.6B": Speech(HERMES, "<think>\n{}\n</think>\n\n"),
    "Qwen-Qwen2.5-7B-Instruct": Speech(HERMES),
    "Qwen3-Coder": Speech(XML),
    "Qwen3.5-4B": Speech(XML, "{}\n</think>\n\n"),
    "GLM-4.6": Speech(
        "<tool_call>get\n"
        + each("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call>",
        "<think>{}</think>\n",
    ),
    "GLM-4.7-Flash": Speech(
        "<tool_call>get" + each("<arg_key>{}</arg_key><arg_value>{}</arg_value>") + "</tool_call>",
        "{}</think>",
    ),
    "google-gemma-4-31B-it": Speech(
        f"<|tool_call>call:get{GEMMA}<tool_call|>", "<|channel>thought\n{}\n<channel|>"
    ),
    "openai-gpt-oss-120b": Speech(
        f"<|channel|>commentary to=functions.get <|constrain|>json<|message|>{JSON}",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
    ),
    "mistralai-Ministral-3-14B-Reasoning-2512": Speech(
        f"[TOOL_CALLS]get[ARGS]{JSON}", "[THINK]{}[/THINK]"
    ),
    "unsloth-mistral-Devstral-Small-2507": Speech(f"[TOOL_CALLS]get[ARGS]{JSON}"),
    "Mistral-Small-3.2-24B-Instruct-2506": Speech(f"[TOOL_CALLS]get[CALL_ID]abcd12345[ARGS]{JSON}"),
    "mistralai-Mistral-Nemo-Instruct-2407": Speech(f"[TOOL_CALLS][{OBJECT}]"),
    "meta-llama-Llama-3.2-3B-Instruct": Speech(
        OBJECT.replace("arguments", "parameters"), content="{}<|python_tag|>"
    ),
    "ibm-granite-granite-3.3-2B-Instruct": Speech(f"<|tool_call|>[{OBJECT}]"),
    "deepseek-ai-DeepSeek-V3.1": Speech(
        deepseek(
            f"<tool calls begin><tool call begin>get<tool sep>{JSON}<tool call end><tool calls end>"
        ),
        "{}</think>",
    ),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": Speech(
        deepseek(
            f"<tool calls begin><tool call begin>function<tool sep>get\n```json\n{JSON}\n```"
            "<tool call end><tool calls end>"
        ),
        "{}\n</think>",
    ),
    "moonshotai-Kimi-K2": Speech(
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.get:0<|tool_call_argument_begin|>"
        f"{JSON}<|tool_call_end|><|tool_calls_section_end|>"
    ),
}
CONTROL = re.compile(
    r'<\|?[a-z_"]+\|>|<\|[a-z_]+>|</?(?:think|tool_call|arg_\w+)>|\[/?[A-Z_]+\]|<\uff5c.+?\uff5c>'
)
every_family = pytest.mark.parametrize("family", FAMILIES)
THINKING = dict(chat_template_kwargs={"enable_thinking": True})


def tokenizer_of(folder, family):
    source = llama_source.template(family)
    controls = sorted({*CONTROL.findall(source + "".join(FAMILIES[family]))} - {"<s>", "</s>"})
    return scripted.save_tokenizer(folder, source, controls)


@pytest.fixture
def answering(tmp_path, cpu):
    """Runs a chat on a model of the family that writes the given text."""

    def run(family, text, as_text=False, messages=ASK, **options):
        tokenizer = tokenizer_of(tmp_path, family)
        fields = dict(tools=options.get("tools", ()), effort=options.get("reasoning_effort"))
        chat = Chat(messages=messages, variables=options.get("chat_template_kwargs", {}), **fields)
        prompt, _ = chat.prompt(Prompter("", 0, None, tokenizer))
        ids = scripted.letter_by_letter(tokenizer, text) if as_text else tokenizer.encode_bare(text)
        model = scripted.by_position(tmp_path, len(prompt), ids)
        return greta.LLM(model, cpu, context=len(prompt) + len(ids) + 64).chat(messages, **options)

    return run


def whole_answer(family, why=WHY):
    speech = FAMILIES[family]
    return speech.reasoning.format(why) + speech.content.format(SAID) + speech.call


def called(completion):
    return [(c["function"]["name"], c["function"]["arguments"]) for c in completion.tool_calls]


@every_family
@pytest.mark.parametrize(
    ("as_text", "strict"),
    [(False, False), (True, False), (False, True)],
    ids=["controls", "letters", "strict"],
)
def test_an_answer_is_split(answering, family, as_text, strict):
    """srv-qwen3-coder-xml-calls, srv-mistral-args-calls, srv-reasoning-control-tokens

    The reasoning drafts a call, which is none (srv-call-inside-reasoning), and which a strict tool
    leaves as the model wrote it.
    """
    speech = FAMILIES[family]
    draft = "" if "<|message|>" in speech.call else speech.call.replace("days", "years")
    why = f"Maybe {draft}, or {OBJECT}? No."
    got = answering(family, whole_answer(family, why), as_text, tools=tools(strict), **THINKING)
    assert (got.reasoning, got.content) == (why if speech.reasoning else "", SAID)
    assert (called(got), got.finish_reason) == ([("get", ARGUMENTS)], "tool_calls")


@every_family
@pytest.mark.parametrize("choice", ["required", "any", "get"])
def test_a_forced_call_is_in_the_models_own_form_after_its_reasoning(answering, family, choice):
    speech = FAMILIES[family]
    text = speech.reasoning.format(WHY) + speech.call
    got = answering(family, text, tools=tools(strict=True), tool_choice=choice, **THINKING)
    assert (got.text, called(got)) == (text, [("get", ARGUMENTS)])
    assert got.reasoning == (WHY if speech.reasoning else "")


@pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name].reasoning])
def test_a_spent_budget_also_closes_reasoning_that_opens_again(tmp_path, family):
    tokenizer = tokenizer_of(tmp_path, family)
    span = tokenizer.dialect.reasoning
    format = AnswerFormat(tokenizer.dialect, may_reason=True, reasoning_limit=40)
    limit, said = ReasoningLimit(format, tokenizer, tokenizer.size), []

    def say(token):
        said.append(token)
        limit.push(tokenizer.token_bytes(token).decode(errors="replace"), False)

    for _ in range(2):
        for token in tokenizer.encode_bare(span.open + "~" * 100):
            if limit.allowed() is not None:
                break
            say(token)
        while (mask := limit.allowed()) is not None:
            say(int(np.unpackbits(mask.view(np.uint8), bitorder="little").argmax()))
        for token in tokenizer.encode_bare(" \n\n"):  # The parser may still be looking ahead.
            say(token)
            assert limit.allowed() is None
    first, second, rest = tokenizer.decode(said, controls=True).split(span.close)
    assert first.count("~") in (39, 40)  # The mark that opens it may count.
    assert second.strip() in (span.open.strip(), span.open + "~")
    assert rest == " \n\n"


@pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name].reasoning])
def test_a_schema_holds_after_the_reasoning(answering, family):
    speech = FAMILIES[family]
    lead = "<|channel|>final<|message|>" if "<|message|>" in speech.call else ""
    schema = {"type": "array", "items": {"const": 4}, "minItems": 1, "maxItems": 1}
    text = speech.reasoning.format(WHY) + lead + "It is four."
    got = answering(family, text, json_schema=schema, **THINKING)
    assert (got.reasoning, got.content) == (WHY, "[4]")
    # As released, an LLM that was not asked to reason gives a text that is JSON.
    plain = answering(family, text, json_schema=schema)
    assert (plain.text, plain.content) == (lead + "[4]", "[4]")


@pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name].reasoning])
def test_no_effort_closes_the_reasoning_in_the_prompt(tmp_path, family):
    tokenizer = tokenizer_of(tmp_path, family)
    ids, opened = Chat(messages=ASK, effort="none").prompt(Prompter("", 0, None, tokenizer))
    closing, text = tokenizer.dialect.reasoning.close, tokenizer.decode(ids, controls=True)
    assert (opened, text.rstrip().endswith(closing)) == (None, True)
    assert text.rpartition("Weather?")[2].count(closing) == 1 + ("<|end|>" in closing)


@pytest.mark.parametrize(
    ("known", "given"),
    [
        ((), ["low", "medium", "high", "high", "high"]),  # as gpt-oss
        (("low", "medium", "xhigh"), ["low", "medium", "xhigh", "xhigh", "xhigh"]),  # as Qwen3.8
        (("low", "medium", "high", "xhigh"), ["low", "medium", "high", "xhigh", "xhigh"]),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(tmp_path, known, given):
    source = f"{{% set known = {known} %}}{{{{ reasoning_effort }}}}"
    prompter = Prompter("", 0, None, scripted.save_tokenizer(tmp_path, source))
    chats = (Chat(messages=ASK, effort=x) for x in ("minimal", "medium", "high", "xhigh", "max"))
    assert [prompter.text.decode(chat.prompt(prompter)[0]) for chat in chats] == given


def test_a_template_with_its_own_switch_gets_no_empty_reasoning(tmp_path):
    """The small Gemma 4 models have none in theirs, and after one they reason in the content."""
    source = llama_source.template("google-gemma-4-31B-it")
    small = source.replace(r"<|channel>thought\n<channel|>", "")
    assert small != source
    tokenizer = scripted.save_tokenizer(tmp_path, small)
    ids, _ = Chat(messages=ASK, effort="none").prompt(Prompter("", 0, None, tokenizer))
    assert tokenizer.decode(ids).endswith("<|turn>model\n")


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("stop", ["<|im_start|>", "e.<|im_start|>u"])
def test_a_stop_string_sees_control_tokens(answering, stop, as_text):
    family, text = "Qwen-Qwen2.5-7B-Instruct", "Done.<|im_start|>user"
    assert answering(family, text, as_text, stop=stop).text == text.partition(stop)[0]
    assert answering(family, text, stop=stop + "?").text == "Done.user"


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("family", "end"),
    [
        ("openai-gpt-oss-120b", "<|call|>"),
        ("google-gemma-4-31B-it", "<|tool_response>"),
        ("GLM-4.7-Flash", "<|observation|>"),
    ],
)
def test_a_model_cannot_invent_the_result_of_its_call(answering, family, end, as_text):
    got = answering(
        family, f"{whole_answer(family)}{end}Sunny.", as_text, tools=tools(), **THINKING
    )
    assert (got.content, len(got.tool_calls)) == (SAID, 1)


def format_of(family, schema=SCHEMA, **fields):
    dialect, speech = choose(None, llama_source.template(family)), FAMILIES[family]
    functions = {"get": Function(schema, strict=True), "get_all": Function({"properties": {}})}
    opened = dialect.reasoning if speech.reasoning.startswith("{}") else None
    return AnswerFormat(dialect, functions, **{"opened": opened, **fields})


def read(format, pieces):
    reader = Reader(format)
    parts = [part for piece in pieces for part in reader.push(piece)]
    return parts + reader.push("", last=True)


def cut(text, rng):
    cuts = sorted(rng.sample(range(len(text) + 1), rng.randint(0, len(text) // 2)))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def damaged(text, rng):
    a, b = sorted(rng.choices(range(len(text) + 1), k=2))
    b = min(b, a + rng.choice([1, 5, 60]))
    junk = rng.choice([" ", "\n\n", '"', "}", "<", "\\", "1.", "<think>", HERMES, text[a:b] * 2])
    return rng.choice([text[:a], text[:a] + text[b:], text[:a] + junk + text[a:]])


@every_family
def test_the_result_is_the_same_however_the_text_is_cut(family):
    format, rng = format_of(family), random.Random(family)
    broken = 0
    for _ in range(120):
        text = whole_answer(family) + rng.choice(["", "\n" + FAMILIES[family].call, " Done. "])
        for _ in range(rng.randrange(3)):
            text = damaged(text, rng) or " "
        want = read(format, [text])
        for pieces in (text, cut(text, rng)):
            parts = read(format, pieces)
            assert Message.of(parts) == Message.of(want), text
        kinds = [part.kind for part in parts]
        assert kinds.count("call") == kinds.count("complete") + kinds.count("broken")
        assert all(isinstance(json.loads(c.arguments), dict) for c in Message.of(want).calls)
        # A client of a stream has the arguments of a broken call, and cannot parse them.
        for at in (at for at, kind in enumerate(kinds) if kind == "broken"):
            start = at - kinds[at::-1].index("call")
            with pytest.raises(json.JSONDecodeError):
                json.loads("".join(part.text for part in parts[start + 1 : at]))
            broken += 1
    assert broken


@every_family
def test_arguments_stream_as_they_are_written(family):
    text, reader = whole_answer(family), Reader(format_of(family))
    parts = reader.push(text[: text.index("São") + 3])
    assert [(p.kind, p.text) for p in parts[-2:]] == [
        ("call", "get"),
        ("arguments", '{"city": "São'),
    ]


@every_family
@pytest.mark.parametrize("damage", ["unknown tool", "cut short"])
def test_a_call_in_broken_form_stays_text(family, damage):
    call = FAMILIES[family].call
    text = call.replace("get", "put") if damage == "unknown tool" else call[: call.index("São")]
    format = format_of(family, opened=None)
    message = Message.of(read(format, text))
    for mark in getattr(format.dialect.call, "section", ()):
        text = text.replace(mark, "")
    assert (message.content, message.calls) == (text, [])


ADD = '{"name": "add", "arguments": {"a": "</tool_call>"}}'


@pytest.mark.parametrize(
    ("answer", "reasoning", "content", "count"),
    [
        (f"<tool_call>\n{ADD}\n</tool_call>", "", "", 1),
        (f"Let me see.\n<tool_call>{ADD}</tool_call>\n<tool_call>{ADD}", "", "Let me see.", 2),
        (f"<tool_call>[{ADD}, {ADD}]</tool_call> Done.", "", "Done.", 2),
        (f"[TOOL_CALLS] [{ADD}]", "", "", 1),
        (f"<|python_tag|>{ADD}; {ADD}".replace("arguments", "parameters"), "", "", 2),
        (f" {ADD}", "", "", 1),
        ('{"id": 7, "arguments": {"a": "</tool_call>"}, "name": "add"}', "", "", 1),
        (r'{"name": "add", "arguments": "{\"a\": \"</tool_call>\"}"}', "", "", 1),
        (f"<think>A <tool_call> tag.</think>{ADD}", "A <tool_call> tag.", "", 1),
        (f"Write <tool_call> thus: <tool_call>{ADD}", "", "Write <tool_call> thus:", 1),
        (f"\n<think>\n<tool_call>{ADD}", f"<tool_call>{ADD}", "", 0),
        ("[THINK]Five? No.[/THINK]It is 4.\n", "Five? No.", "It is 4.\n", 0),
        ("The <think> tag ends in </think>.", "", None, 0),
        (f"Write {ADD} for that. ", "", None, 0),
        ('{"name": "Ada", "arguments": {}}', "", None, 0),
        ('{"name": "add", "arguments": {"a": NaN}}', "", None, 0),
        ('{"name": "add", "arguments": {"a": 1e999}}', "", None, 0),
        ('{"name": "add", "arguments": [1]}', "", None, 0),
        ('{"name": "add", "arguments": {"a": ' + "[" * 2000, "", None, 0),
        (f'<tool_call>{{"name": "add", "arguments": {{"a": "\\x <tool_call>{ADD}', "", None, 0),
        ('a <tool_call>{"name": "add", "argu', "", None, 0),
        ("[1] a < b <tool", "", None, 0),
        (" \n", "", None, 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_forms_that_every_dialect_has(answer, reasoning, content, count):
    format = AnswerFormat(choose(None, ""), {"add": Function({})})
    for pieces in ([answer], answer):
        message = Message.of(read(format, pieces))
        assert message.reasoning == reasoning
        assert message.content == (answer if content is None else content)
        assert [call.arguments for call in message.calls] == ['{"a": "</tool_call>"}'] * count
        assert len({call.id for call in message.calls}) == count


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "\n  7 </parameter> x\n", "\n  7 </parameter> x\n"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]}, "7.5", 7.5),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        (None, "7", 7),
    ],
    ids=str,
)
def test_the_schema_types_a_value_between_tags(schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"n": {"type": "number"}}}
    answer = f"<function=get>\n<parameter=x>\n{text}\n</parameter>\n</function>"
    (call,) = Message.of(read(format_of("Qwen3-Coder", parameters), answer)).calls
    assert json.loads(call.arguments) == {"x": value}


def test_a_response_template_wins_over_the_chat_template(tmp_path):
    fields = {
        "thinking": {"open": ["<why>"], "close": "</why>"},
        "tool_calls": {"open": "<do>", "close": "</do>", "content": "json", "repeats": True},
    }
    source = "<function= <parameter= <tool_call> </think>"
    tokenizer = scripted.save_tokenizer(tmp_path, source, response_template={"fields": fields})
    format = AnswerFormat(tokenizer.dialect, {"add": Function({})})
    message = Message.of(read(format, f"<why>So.</why>Here.<do>{ADD}</do>"))
    assert (message.reasoning, message.content, len(message.calls)) == ("So.", "Here.", 1)
    pattern = {"open_pattern": r"<\|tool_call>call:(?P<name>\w+)", "close": "<tool_call|>"}
    assert choose({"fields": {"tool_calls": pattern}}, source) == choose(None, "<|tool_call>")
    for odd in ("text", {"fields": []}, {"fields": {"thinking": {"open": 1, "close": []}}}):
        assert choose(odd, source) == choose(None, source)


TIGHT = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 5},
        "code": {"type": "string", "pattern": "^[a-c/]{2}-[0-9]$"},
        "unit": {"enum": ["c", "f", 3]},
        "count": {"type": "integer", "minimum": 1, "maximum": 30},
        "maybe": {"type": ["boolean", "null"]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        "pair": {"type": "array", "items": {"const": "x"}, "minItems": 2, "maxItems": 2},
    },
    "required": ["code", "count", "pair"],
    "additionalProperties": False,
    "$defs": {
        "point": {
            "type": "object",
            "properties": {"x": {"enum": [0, 1]}, "next": {"$ref": "#/$defs/point"}},
            "required": ["x"],
            "additionalProperties": False,
        }
    },
}


def walk(tokenizer, format, rng, start=""):
    """The text of a model that draws at random among the tokens that the grammar allows."""
    size = tokenizer._core.get_vocab_size()
    job = Job([], Sampling(), 0, format=format)
    grammar = Grammars(tokenizer, size, [tokenizer.end_token]).start(job)
    reader, ids = Reader(format), []
    given = tokenizer.encode_bare(start)
    while len(ids) < 3000:
        bits = np.unpackbits(grammar.allowed().view(np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits).tolist()
        ids.append(given.pop(0) if given else rng.choice(allowed))
        assert ids[-1] in allowed
        reader.push(tokenizer.token_bytes(ids[-1]).decode(errors="replace"))
        if grammar.push(ids[-1]) or reader.calls:
            return tokenizer.decode(ids, controls=True)
    raise AssertionError("the answer does not end")


@every_family
@pytest.mark.parametrize("forced", [False, True], ids=["auto", "required"])
def test_whatever_a_model_draws_a_strict_call_follows_its_schema(tmp_path, family, forced):
    tokenizer, rng = tokenizer_of(tmp_path, family), random.Random(family)
    format = format_of(family, TIGHT, forced=forced, opened=None, may_reason=False)
    call = FAMILIES[family].call
    start = "" if forced else call[: call.index("get") + 3 + ('"get"' in call)]
    del format.functions["get_all"]
    for _ in range(10):
        (call,) = Message.of(read(format, [walk(tokenizer, format, rng, start)])).calls
        jsonschema.validate(json.loads(call.arguments), TIGHT)


@pytest.mark.parametrize("family", ["Qwen-Qwen3-0.6B", "Qwen3-Coder", "google-gemma-4-31B-it"])
@pytest.mark.parametrize(
    ("odd", "named"),
    [
        ({"type": "string", "maxLength": 3, "pattern": r"^(?!\.)[a-z.]+$"}, r"\(\?!"),
        ({"type": "array", "uniqueItems": True, "maxItems": 0}, "uniqueItems"),
    ],
    ids=["lookahead", "keyword"],
)
def test_what_cannot_be_enforced_stops_only_a_strict_tool(tmp_path, family, odd, named):
    """srv-lookahead-in-tool-schema"""
    tokenizer, rng = tokenizer_of(tmp_path, family), random.Random(0)
    schema = {"properties": {"a": odd, "b": {"const": 5}}, "required": ["a", "b"]}

    def arguments(strict):
        functions = {"mail": Function(schema, strict)}
        format = AnswerFormat(tokenizer.dialect, functions, forced=True, may_reason=False)
        return json.loads(
            Message.of(read(format, [walk(tokenizer, format, rng)])).calls[0].arguments
        )

    assert arguments(strict=False)["b"] == 5
    with pytest.raises(greta.InvalidArgument, match=f"strict tool mail.*{named}"):
        arguments(strict=True)
