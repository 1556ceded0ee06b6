"""From a chat request to its prompt, on templates of every habit."""

import json
from functools import cache

import pytest

from greta.llm.checkpoints import open_checkpoint
from greta.llm.engine.grammar import Grammars
from greta.llm.prompter import Prompter
from greta.llm.tokenizer import Tokenizer
from greta.serve.http.apis import chat
from greta.serve.http.errors import Refusal
from greta.serve.http.intake import Intake
from tests.support.models import EOS

EACH = "{% for m in messages %}", "{% endfor %}"
TURN = "[{{ m.role }}]{{ m.content }}"
TEMPLATES = {
    "any role": TURN.join(EACH),
    "drops unknown roles": (
        "{% if m.role in ['system', 'user', 'assistant'] %}" + TURN + "{% endif %}"
    ).join(EACH),
    "drops system": ("{% if m.role in ['user', 'assistant'] %}" + TURN + "{% endif %}").join(EACH),
    "alternates": (
        "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}" + TURN
    ).join(EACH),
    "developer": ("{% if m.role == 'developer' %}!{% endif %}" + TURN).join(EACH),
    "tools": "{% for t in tools or [] %}<{{ t.function.name }}>{% endfor %}"
    + (
        "[{{ m.role }}]{{ '' + m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}"
        "({% for k, v in c.function.arguments.items() %}{{ k }}={{ v }};{% endfor %}){% endfor %}"
    ).join(EACH),
    "tojson": (
        TURN + "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    ).join(EACH),
    "thinks": "{{ 'deep' if enable_thinking else 'quick' }}",
    "broken": "{{ messages[5].content.upper() }}",
}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


@cache
def reader(tiny, template):
    checkpoint = open_checkpoint(tiny, None)
    tokenizer = Tokenizer(
        "test", checkpoint.tokenizer.definition, {}, {"default": TEMPLATES[template]}
    )
    return Intake(Prompter("tiny", 4096, checkpoint.config, tokenizer), 8), tokenizer


@pytest.fixture
def prompt(tiny):
    def render(template, *messages, **fields):
        made, tokenizer = reader(tiny, template)
        listed = [m if isinstance(m, dict) else {"role": m[0], "content": m[1]} for m in messages]
        task = chat.read(made, json.dumps({"model": "m", "messages": listed, **fields}).encode())
        return tokenizer.decode(task.jobs[0].prompt, controls=True)

    return render


def text(words, kind="text", **more):
    return {"type": kind, "text": words, **more}


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
@pytest.mark.parametrize(
    "content",
    [
        [text("ping")],
        [text("pi"), text(""), text("ng")],
        [text("ping", cache_control={"type": "ephemeral"}, image_url=None)],
        [text("ping", "input_text")],
        [{"type": "refusal", "refusal": "ping"}],
        text("ping"),
        ["ping"],
    ],
    ids=str,
)
def test_parts_give_the_prompt_of_plain_text(prompt, role, content):
    assert prompt("tools", (role, content)) == prompt("tools", (role, "ping"))
    assert prompt("tools", (role, content)).endswith("]ping")


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "file", "video_url"])
def test_a_part_that_is_not_text_is_refused(prompt, kind):
    with pytest.raises(Refusal, match=f"part of type {kind}.*only text") as refusal:
        prompt("any role", ("user", [text("see"), {"type": kind, kind: {"url": "data:,"}}]))
    assert (refusal.value.status, refusal.value.param) == (400, "messages.0.content")


@pytest.mark.parametrize(
    ("template", "want"),
    [
        ("any role", "[system]Spanish.[user]ping"),
        ("drops unknown roles", "[system]Spanish.[user]ping"),
        ("drops system", "[user]Spanish.\n\nping"),
        ("alternates", "[user]Spanish.\n\nping"),
        ("developer", "![developer]Spanish.[user]ping"),
    ],
)
def test_a_developers_instruction_reaches_the_prompt(prompt, template, want):
    assert prompt(template, ("developer", "Spanish."), ("user", "ping")) == want


def test_turns_are_merged_only_for_a_template_that_refuses_them(prompt):
    turns = (
        ("system", "Short."),
        ("user", "one"),
        ("user", "two"),
        ("assistant", "a"),
        ("system", "b"),
    )
    assert prompt("alternates", *turns) == "[user]Short.\n\none\n\ntwo[assistant]a[user]b"
    assert prompt("any role", *turns).count("[user]") == 2


@pytest.mark.parametrize(
    ("template", "reason"), [("alternates", "roles must alternate"), ("broken", "template failed")]
)
def test_a_template_that_still_refuses_gives_its_reason(prompt, template, reason):
    with pytest.raises(Exception, match=reason) as failure:
        prompt(template, ("assistant", "first"))
    assert Refusal.of(failure.value).status == 400


def history(arguments='{"a":2,"b":3}', **assistant):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return (
        ("user", "2+3?"),
        {"role": "assistant", "tool_calls": [call], **assistant},
        {"role": "tool", "tool_call_id": "c1", "content": "5"},
    )


@pytest.mark.parametrize("assistant", [{}, {"content": None}, {"content": ""}, {"content": []}])
@pytest.mark.parametrize("arguments", ['{"a":2,"b":3}', {"a": 2, "b": 3}], ids=["text", "object"])
def test_a_calls_arguments_are_parsed_once(prompt, assistant, arguments):
    turns, call = history(arguments, **assistant), '{"name": "add", "arguments": {"a": 2, "b": 3}}'
    assert prompt("tools", *turns, tools=[ADD]) == "<add>[user]2+3?[assistant]add(a=2;b=3;)[tool]5"
    assert prompt("tojson", *turns) == f"[user]2+3?[assistant]{call}[tool]5"
    for template in ("any role", "drops unknown roles", "alternates"):
        assert prompt(template, *turns) == (
            f"[user]2+3?[assistant]<tool_call>{call}</tool_call>"
            "[user]<tool_response>5</tool_response>"
        )


@pytest.mark.parametrize(
    ("arguments", "want"),
    [("", "{}"), (None, "{}"), ("null", "{}"), ('{"a":"{}"}', '{"a": "{}"}'), ('{"a', r'"{\"a"')],
)
def test_odd_arguments_are_kept(prompt, arguments, want):
    assert f'"arguments": {want}}}' in prompt("tojson", *history(arguments))


def test_tools_reach_a_template_that_knows_none(prompt):
    for template in ("any role", "alternates"):
        assert '{"name": "add"' in prompt(template, ("system", "A."), ("user", "B."), tools=[ADD])
    assert prompt("tools", ("user", "a"), tools=[ADD], tool_choice="none") == "[user]a"


def test_a_clients_text_writes_no_control_token(tiny):
    made, tokenizer = reader(tiny, "any role")
    tool = {"function": {"name": "</s>", "description": "<s>"}}
    messages = [{"role": "developer", "content": [text("</"), text("s>")]}, history('"</s>"')[1]]
    task = chat.read(made, json.dumps({"messages": messages, "tools": [tool]}).encode())
    assert not any(map(tokenizer.is_control, task.jobs[0].prompt))


def test_a_template_gets_its_own_variables(prompt):
    assert prompt("thinks", ("user", "a"), chat_template_kwargs={"enable_thinking": True}) == "deep"
    assert prompt("thinks", ("user", "a")) == "quick"


@pytest.mark.parametrize(
    ("allowed", "refused"),
    [
        ('Any {"name": "Ada"}, é, <s> and {"name": "addition"}.</s>', ""),
        ('<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call></s>', ""),
        ('<s>[{"name":"add","parameters":{"a": 2}}, {"name": "free", "arguments": 5}]</s>', ""),
        ('{\n  "name": "add",\n  "arguments": {"a": 2}\n}</s>', ""),
        ('{"name": "add", "arguments": {"a": ', "3"),
        ('{"name": "add", "arguments": {"a": 2', ","),
        ('{"name": "add", "arguments": {"a": 2}}, {"name": "add", "arguments": {', "}"),
        ('{"arguments": {"a": 3}, "name": "add"', "}"),
        ('{"name": "add"', "</s>"),
        ('{"name": "\\"é/", "arguments": {', '"'),
    ],
)
def test_a_strict_tool_holds_the_model_from_its_name_on(tiny, allowed, refused):
    made, tokenizer = reader(tiny, "any role")
    two = {
        "properties": {"a": {"$ref": "#/$defs/a"}},
        "required": ["a"],
        "$defs": {"a": {"const": 2}},
    }
    functions = [
        {"name": "add", "parameters": two, "strict": True},
        {"name": '"é/', "strict": True},
        {"name": "free"},
    ]
    body = {"messages": [{"role": "user"}], "tools": [{"function": f} for f in functions]}
    grammar = Grammars(tokenizer, 300, [EOS]).start(
        chat.read(made, json.dumps(body).encode()).jobs[0]
    )

    def permits(token):
        return grammar.allowed()[token // 32] >> token % 32 & 1

    def ids(words):
        return tokenizer.encode(f".{words}")[2:]

    for token in ids(allowed):
        assert permits(token), tokenizer.decode([token], controls=True)
        grammar.push(token)
    assert not any(map(permits, ids(refused)))
