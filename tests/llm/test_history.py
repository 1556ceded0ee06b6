"""An agent's history through the real templates, which reject or drop some of its details."""

import pytest

from greta.llm.history import Template
from tests.support import llama_source, scripted

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it.",
            "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
        },
    }
    for name in ("read_file", "list_folder")
]


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


HISTORY = [
    {"role": "system", "content": "fact-a"},
    {"role": "developer", "content": "fact-b"},
    {"role": "user", "content": "fact-c"},
    {"role": "user", "content": "fact-d"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            call("toolu_01A09q90qw90lq917835lq9", "read_file", '{"path": "fact-e"}'),
            call("call_2", "list_folder", {"path": "fact-f"}),
        ],
    },
    {"role": "tool", "tool_call_id": "toolu_01A09q90qw90lq917835lq9", "content": "fact-g"},
    {"role": "tool", "tool_call_id": "call_2", "content": "fact-h"},
    {"role": "user", "content": "fact-i"},
    {"role": "system", "content": "fact-j"},
    {"role": "assistant", "content": "fact-k"},
    {"role": "user", "content": "fact-l"},
]
# What each family writes in a call to read_file, and in no other place.
OWN_FORMS = {
    "Qwen-Qwen3-0.6B": '<tool_call>\n{"name": "read_file"',
    "Qwen3-Coder": "<function=read_file>",
    "Qwen3.5-4B": "<function=read_file>",
    "GLM-4.7-Flash": "<tool_call>read_file<arg_key>",
    "google-gemma-4-31B-it": "<|tool_call>call:read_file{",
    "openai-gpt-oss-120b": "to=functions.read_file",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[TOOL_CALLS]read_file[ARGS]",
    "unsloth-mistral-Devstral-Small-2507": "[TOOL_CALLS]read_file[ARGS]",
    "Mistral-Small-3.2-24B-Instruct-2506": "[TOOL_CALLS]read_file[CALL_ID]",
    "mistralai-Mistral-Nemo-Instruct-2407": '[TOOL_CALLS][{"name": "read_file"',
    "meta-llama-Llama-3.2-3B-Instruct": '{"name": "read_file", "parameters"',
    "deepseek-ai-DeepSeek-V3.1": "read_file<\N{FULLWIDTH VERTICAL LINE}tool▁sep",
    "moonshotai-Kimi-K2": "functions.read_file:",
    "google-gemma-2-2b-it": '<tool_call>{"name": "read_file"',  # It has no form of its own.
}


def rendered(folder, family, history, **variables):
    tokenizer = scripted.save_tokenizer(folder, llama_source.template(family))
    return tokenizer.decode(Template(tokenizer).encode(history, TOOLS, variables), controls=True)


@pytest.mark.parametrize("family", OWN_FORMS)
def test_nothing_is_lost_and_calls_stay_in_the_models_own_form(tmp_path, family):
    prompt = rendered(tmp_path, family, HISTORY)
    assert [letter for letter in "abcdefghijkl" if prompt.count(f"fact-{letter}") != 1] == []
    assert OWN_FORMS[family] in prompt


@pytest.mark.parametrize("family", OWN_FORMS)
def test_arguments_that_are_not_json_are_kept(tmp_path, family):
    broken = {"role": "assistant", "tool_calls": [call("abcdefghi", "read_file", '{"fact-a')]}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "Invalid."}
    prompt = rendered(tmp_path, family, [HISTORY[2], broken, result])
    assert "fact-a" in prompt


@pytest.mark.parametrize(
    "family",
    [
        *("Qwen3.5-4B", "GLM-4.7-Flash", "google-gemma-4-31B-it", "openai-gpt-oss-120b"),
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
)
def test_the_reasoning_before_a_call_goes_back_to_the_model(tmp_path, family):
    calling = HISTORY[4] | {"content": "fact-y", "reasoning_content": "fact-z"}
    prompt = rendered(tmp_path, family, [HISTORY[2], calling, *HISTORY[5:7]])
    assert (prompt.count("fact-y"), prompt.count("fact-z")) == (1, 1)


@pytest.mark.parametrize("tail", ["", "<|channel>thought"])  # Later releases open the reasoning.
@pytest.mark.parametrize(
    ("words", "ending"), [("", "<tool_response|>"), ("fact-y", "fact-y<turn|>\n<|turn>model\n")]
)
def test_gemma_4_answers_a_result_within_a_turn_of_its_own(tmp_path, words, ending, tail):
    source = llama_source.template("google-gemma-4-31B-it") + tail
    tokenizer = scripted.save_tokenizer(tmp_path, source, ["<|turn>", "<turn|>"])
    history = [HISTORY[2], HISTORY[4] | {"content": words}, *HISTORY[5:7]]
    ids = Template(tokenizer).encode(history, TOOLS, {})
    assert tokenizer.decode(ids, controls=True).endswith(ending + tail)


def test_only_the_detail_that_is_rejected_changes(tmp_path):
    source = (
        "{% for m in messages %}[{{ m.role }}{{ m.name }}]{{ m.content }}{{ tools | tojson }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.name }}#{{ c.id }}{% endfor %}"
        "{% if loop.previtem and (loop.previtem.role, m.role) == ('tool', 'user') %}"
        "{{ raise_exception('no') }}{% endif %}{% endfor %}"
    )
    tokenizer = scripted.save_tokenizer(tmp_path, source)
    prompt = tokenizer.decode(Template(tokenizer).encode(HISTORY[2:8], [], {}))
    assert prompt.replace("null", "") == (
        "[user]fact-c[user]fact-d[assistant]read_file#toolu_01A09q90qw90lq917835lq9"
        "list_folder#call_2[tool]fact-g[tool]fact-h\n\nfact-i"
    )


@pytest.mark.parametrize("family", ["meta-llama-Llama-3.2-3B-Instruct", "openai-gpt-oss-120b"])
def test_the_date_can_be_set(tmp_path, family):
    assert "1999" in rendered(tmp_path, family, HISTORY, today="1999-12-31")
