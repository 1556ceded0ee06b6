"""The official clients and the requests of coding agents, against a scripted reasoning model.

The model has Qwen3.5's template. It asks for the weather, then for the time, then answers: each
step only once the prompt holds the result of the step before.
"""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

from tests.support import llama_source, scripted
from tests.support.servers import CHAT, serving

ANSWERS = {
    "": [
        *("Not <tool_call>\n<function=get_time>\n</function>\n</tool_call>", " yet.\n</thi"),
        *(
            "nk>\n\nI will ",
            "look.\n\n<tool",
            "_call>\n<function=get_weather>\n<parameter=city>\nO",
        ),
        *("slo\n</parameter>\n<parameter=days>\n2", "\n</parameter>\n</function>\n</tool_call>"),
    ],
    "-17 degrees": ["Now the time.\n</think>\n\n", "<tool_call>\n<function=get_time>\n</function>"],
    "noon": ["Enough.\n</think>", "\n\nIt is cold", " in Oslo."],
    "Ramble": [*(f" {n}," for n in range(10, 40)), "</think>Done."],
    "Fumble": ["</think><tool_call>\n<function=get_weather>\n<parameter=city>\nOs", "lo"],
    "Hurry": ["At ", "once."],
}
FIRST_THOUGHT = "Not <tool_call>\n<function=get_time>\n</function>\n</tool_call> yet."
RESULTS = {"get_weather": "-17 degrees", "get_time": "noon"}
CALLS = [("get_weather", {"city": "Oslo", "days": 2}), ("get_time", {})]
FINAL = "It is cold in Oslo."
SCHEMAS = {
    "get_weather": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
    "get_time": {"type": "object", "properties": {}},
}
FUNCTIONS = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", "strict": False, **function} for function in FUNCTIONS]
MESSAGES_TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
THINKING = {"type": "enabled", "budget_tokens": 1024}
KEY = {"x-api-key": "k"}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    scripted.by_cue(folder, llama_source.template("Qwen3.5-4B"), ANSWERS)
    with serving(folder, "--max-batch", "2", "--prefill-chunk", "128", "--api-key", "k") as running:
        yield running


def connected(library, kind, url):
    """Past any proxy of the environment. Strictly, it checks answers against its own types."""
    direct = library.DefaultHttpxClient(trust_env=False)
    return kind(base_url=url, api_key="k", http_client=direct, _strict_response_validation=True)


@pytest.fixture
def gpt(server):
    with connected(openai, openai.OpenAI, f"http://127.0.0.1:{server.port}/v1") as client:
        yield client


@pytest.fixture
def claude(server):
    with connected(anthropic, anthropic.Anthropic, f"http://127.0.0.1:{server.port}") as client:
        yield client


def user(text):
    return [{"role": "user", "content": text}]


def events(server, path, body, kind):
    """Of a stream, each checked against the official type."""
    reply = server.ask(path, body | {"stream": True}, KEY)
    assert reply.status == 200, reply.data
    found = []
    for text in reply.data.decode().removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
        pydantic.TypeAdapter(kind).validate_python(found[-1])
    return found


@streamed_or_not
def test_a_tool_loop_in_chat_completions(gpt, stream):
    messages, calls, thoughts = user("How is Oslo?"), [], []
    while len(messages) < 9:
        options = dict(model="m", messages=messages, tools=CHAT_TOOLS)
        if stream:
            with gpt.chat.completions.stream(**options) as chunks:
                (choice,) = chunks.get_final_completion().choices
        else:
            (choice,) = gpt.chat.completions.create(**options).choices
        messages.append(choice.message.model_dump())
        thoughts.append(choice.message.reasoning_content)
        if choice.finish_reason != "tool_calls":
            break
        for call in choice.message.tool_calls:
            calls.append((call.function.name, json.loads(call.function.arguments)))
            result = RESULTS[call.function.name]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert (calls, messages[1]["content"], messages[-1]["content"]) == (
        CALLS,
        "I will look.",
        FINAL,
    )
    assert thoughts == [FIRST_THOUGHT, "Now the time.", "Enough."]


@streamed_or_not
def test_a_tool_loop_in_responses(gpt, stream):
    items, calls = user("How is Oslo?"), []
    for _ in range(3):
        options = dict(model="m", input=items, tools=RESPONSES_TOOLS, instructions="Be brief.")
        if stream:
            with gpt.responses.stream(**options) as told:
                response = told.get_final_response()
        else:
            response = gpt.responses.create(**options)
        items += [item.model_dump() for item in response.output]
        for call in (item for item in response.output if item.type == "function_call"):
            calls.append((call.name, json.loads(call.arguments)))
            result = {"call_id": call.call_id, "output": RESULTS[call.name]}
            items.append({"type": "function_call_output", **result})
    assert (calls, response.output_text, response.status) == (CALLS, FINAL, "completed")
    assert items[1]["content"] == [{"type": "reasoning_text", "text": FIRST_THOUGHT}]
    assert response.usage.output_tokens_details.reasoning_tokens == 1
    assert 0 < response.usage.input_tokens_details.cached_tokens < response.usage.input_tokens


@streamed_or_not
def test_a_tool_loop_in_messages(claude, stream):
    messages, calls = user("How is Oslo?"), []
    while len(messages) < 9:
        options = dict(model="m", messages=messages, tools=MESSAGES_TOOLS, thinking=THINKING)
        counted = claude.messages.count_tokens(**options).input_tokens
        if stream:
            with claude.messages.stream(**options, max_tokens=2000) as told:
                reply = told.get_final_message()
        else:
            reply = claude.messages.create(**options, max_tokens=2000)
        assert reply.usage.input_tokens == counted
        messages.append({"role": "assistant", "content": reply.content})
        if reply.stop_reason != "tool_use":
            break
        used = [block for block in reply.content if block.type == "tool_use"]
        calls += [(block.name, block.input) for block in used]
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": RESULTS[block.name]}
            for block in used
        ]
        messages += user(results)
    assert (calls, reply.content[-1].text, reply.stop_reason) == (CALLS, FINAL, "end_turn")
    assert [block.type for block in messages[1]["content"]] == ["thinking", "text", "tool_use"]
    assert (messages[1]["content"][0].thinking, reply.usage.output_tokens) == (FIRST_THOUGHT, 4)


def test_a_loop_of_requests_shaped_like_codexs(server):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    body = {
        "model": "gpt-5-codex",
        "instructions": "You are a coding agent.",
        "input": [
            message("developer", "<permissions/>"),
            message("user", "<environment_context/>"),
            message("user", "How is Oslo?"),
        ],
        "tools": [
            *RESPONSES_TOOLS,
            {"type": "custom", "name": "apply_patch", "format": {"type": "grammar"}},
            {"type": "web_search", "external_web_access": False},
            {"type": "local_shell"},
            {"type": "namespace", "name": "mcp__docs__", "tools": RESPONSES_TOOLS[1:]},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "0199",
        "text": {"verbosity": "low"},
    }
    calls = []
    for _ in range(3):
        told = events(server, "/v1/responses", body, ResponseStreamEvent)
        assert [event["sequence_number"] for event in told] == [*range(len(told))]
        done = [event["item"] for event in told if event["type"] == "response.output_item.done"]
        assert (told[-1]["type"], told[-1]["response"]["output"]) == ("response.completed", done)
        body["input"] += done
        for call in (item for item in done if item["type"] == "function_call"):
            calls.append((call["name"], json.loads(call["arguments"])))
            output = [{"type": "input_text", "text": RESULTS[call["name"]]}]
            result = {"type": "function_call_output", "call_id": call["call_id"], "output": output}
            body["input"] += [result, message("developer", "<reminder/>")]
    assert (calls, done[-1]["content"][0]["text"]) == (CALLS, FINAL)

    choice = {"type": "function", "name": "get_time", "namespace": "mcp__docs__"}
    forced = body | {"tool_choice": choice, "reasoning": {"effort": "none"}}
    (call,) = server.ask("/v1/responses", forced, KEY).json["output"]
    assert (call["namespace"], call["name"], call["arguments"]) == ("mcp__docs__", "get_time", "{}")


def test_a_loop_of_requests_shaped_like_claude_codes(server):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    path = "/v1/messages?beta=true"
    body = {
        "model": "claude-sonnet",
        "max_tokens": 32000,
        "system": [text("x-anthropic-billing-header: cch=00000;"), text("You are an agent.")],
        "messages": user([text("<system-reminder/>"), text("How is Oslo?")]),
        "tools": [*MESSAGES_TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
        "metadata": {"user_id": "u"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    for name, arguments in CALLS:
        told = events(server, path, body, RawMessageStreamEvent)
        assert [told[0]["type"], told[-1]["type"]] == ["message_start", "message_stop"]
        *_, use = (event["content_block"] for event in told if "content_block" in event)
        written = "".join(event.get("delta", {}).get("partial_json", "") for event in told)
        assert (use["name"], json.loads(written)) == (name, arguments)
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": [text(RESULTS[name])]}
        body["messages"] += [
            {"role": "assistant", "content": [use | {"input": arguments}]},
            *user([result, text("<system-reminder/>")]),
            {"role": "system", "content": "The folder has changed."},
        ]
    reply = server.ask(path, body, KEY).json
    assert reply["content"][-1] == {"type": "text", "text": FINAL}
    plain = server.ask("/v1/messages/count_tokens", body | {"system": "You are an agent."}, KEY)
    assert plain.json == {"input_tokens": reply["usage"]["input_tokens"]}


def test_a_broken_call_is_text_in_every_api(server, gpt, claude):
    text = "".join(ANSWERS["Fumble"]).removeprefix("</think>")
    (choice,) = gpt.chat.completions.create(
        model="m", messages=user("Fumble"), tools=CHAT_TOOLS
    ).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
        text,
        None,
        "stop",
    )
    asked = dict(model="m", input="Fumble", tools=RESPONSES_TOOLS)
    assert [item.type for item in gpt.responses.create(**asked).output] == ["message"]
    told = events(server, "/v1/responses", asked, ResponseStreamEvent)
    done = [event["item"] for event in told if event["type"] == "response.output_item.done"]
    assert [(item["type"], item["status"]) for item in done] == [
        ("function_call", "incomplete"),
        ("message", "completed"),
    ]
    asked = dict(model="m", messages=user("Fumble"), tools=MESSAGES_TOOLS, thinking=THINKING)
    reply = claude.messages.create(**asked, max_tokens=99)
    assert ([block.text for block in reply.content], reply.stop_reason) == ([text], "end_turn")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"think": False},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
        {"thinking_token_budget": 0},
    ],
    ids=str,
)
def test_reasoning_can_be_turned_off(server, fields):
    def message(**own):
        return server.ask(CHAT, {"messages": user("Hurry"), **own}, KEY).json["choices"][0][
            "message"
        ]

    assert (message()["reasoning_content"], message()["content"]) == ("At once.", "")
    assert (message(**fields).get("reasoning_content"), message(**fields)["content"]) == (
        None,
        "At once.",
    )


def test_between_tools_is_the_newer_way_to_turn_reasoning_off(claude):
    asked = dict(model="m", messages=user("Hurry"), max_tokens=9)
    reply = claude.messages.create(**asked, thinking={"type": "between_tools"})
    assert [block.text for block in reply.content] == ["At once."]


def test_a_budget_ends_the_reasoning(claude):
    def thought(budget):
        thinking = {"type": "enabled", "budget_tokens": budget}
        reply = claude.messages.create(
            model="m", messages=user("Ramble"), thinking=thinking, max_tokens=60
        )
        return reply.content[0].thinking, reply.content[1].text

    assert thought(3)[0] == "10, 11, 12,"
    thinking, text = thought(31)  # Its own last token closes the reasoning, so no mark is forced.
    assert (thinking[-4:], text) == (" 39,", "Done.")


def test_how_a_message_stops(claude):
    def ending(**options):
        reply = claude.messages.create(
            model="m", messages=user("Hurry"), **{"max_tokens": 9, **options}
        )
        return reply.content[0].text, reply.stop_reason, reply.stop_sequence

    assert ending() == ("At once.", "end_turn", None)
    assert ending(max_tokens=1) == ("At ", "max_tokens", None)
    assert ending(stop_sequences=["x", "nc"]) == ("At o", "stop_sequence", "nc")


def test_a_message_says_whether_the_context_or_max_tokens_ended_it(server, claude):
    (card,) = server.ask("/v1/models", None, KEY).json["data"]
    used = claude.messages.count_tokens(model="m", messages=user("Ramble")).input_tokens
    messages = user("x" * (card["max_model_len"] - used - 2) + "Ramble")
    replies = (claude.messages.create(model="m", messages=messages, max_tokens=n) for n in (2, 3))
    assert [x.stop_reason for x in replies] == ["max_tokens", "model_context_window_exceeded"]


def test_a_response_that_runs_out_of_tokens_is_incomplete(server):
    told = events(
        server, "/v1/responses", {"input": "Ramble", "max_output_tokens": 2}, ResponseStreamEvent
    )
    assert told[-1]["type"] == "response.incomplete"
    assert told[-1]["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_thread_cannot_be_continued_nor_a_history_compacted(claude):
    asked = dict(model="m", messages=user("Hurry"), max_tokens=0)
    assert claude.beta.messages.create(**asked, thread={"type": "create"}).content == []
    thread = {"type": "continue", "previous_message_id": "msg_1"}
    for name, value in {"thread": thread, "compaction": {"type": "summarize"}}.items():
        with pytest.raises(anthropic.BadRequestError, match=f"{name} is not supported"):
            claude.beta.messages.create(**asked, **{name: value})


def test_a_system_message_may_last_only_until_the_users_next(claude):
    def count(*messages):
        return claude.beta.messages.count_tokens(model="m", messages=messages).input_tokens

    (question,), answer = user("Hurry"), {"role": "assistant", "content": "Yes."}
    note = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    assert count(question, note) > count(question)
    assert count(question, note, answer, question) == count(question, answer, question)


def test_errors_become_anthropics_exceptions(claude):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(model="m", messages=user("x" * 9000), max_tokens=1)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="other").messages.count_tokens(model="m", messages=user("x"))
