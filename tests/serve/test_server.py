"""A live server with a tiny model, spoken to as clients in any language would."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest

import greta
from greta import lock
from tests.support.models import BOS, EOS, edit_json, log_softmax
from tests.support.servers import CHAT, TEXT, Reply, frozen, has_ended, serving, until

PING = {"model": "m", "messages": [{"role": "user", "content": "ping"}]}
SHORT = PING | {"max_tokens": 6, "temperature": 0}
ENDLESS = {"ignore_eos": True, "max_tokens": 4000}
SMALL = "--max-batch", "4", "--prefill-chunk", "64"
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "parameters": {
            "type": "object",
            "properties": {"a": {"$ref": "#/$defs/digit"}, "b": {"$ref": "#/$defs/digit"}},
            "required": ["a", "b"],
            "$defs": {"digit": {"enum": [2, 3]}},
        },
    },
}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, *SMALL, "--max-queue", "4", "--max-body", "100000") as running:
        yield running


@pytest.fixture(scope="module")
def llm(tiny):
    return greta.LLM(tiny, "cpu")


def content(answer):
    return answer["choices"][0]["message"]["content"]


def test_the_server_has_the_bits_of_an_llm(server, llm):
    options = dict(max_tokens=20, temperature=1.2, seed=5, top_p=0.9, frequency_penalty=0.3)
    want = llm.chat(PING["messages"], top_logprobs=2, **options)
    answer = server.ok(CHAT, PING | options | {"top_logprobs": 2, "return_token_ids": True})
    (choice,) = answer["choices"]
    entries = choice["logprobs"]["content"]
    assert (content(answer), choice["token_ids"]) == (want.text, want.token_ids)
    assert [entry["logprob"] for entry in entries] == want.logprobs
    assert [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries] == [
        list(top.values()) for top in want.top_logprobs
    ]
    assert answer["usage"] == {"prompt_tokens": 23, "completion_tokens": 20, "total_tokens": 43}
    assert answer["system_fingerprint"] == server.workers()[0]["system_fingerprint"]


def test_seeds_and_several_answers(server):
    def texts(**fields):
        answer = server.ok(TEXT, {"prompt": ["a", [1, 2]], "max_tokens": 8, **fields})
        assert [choice["index"] for choice in answer["choices"]] == [*range(len(answer["choices"]))]
        assert answer["usage"]["prompt_tokens"] == 4
        return [choice["text"] for choice in answer["choices"]]

    three = texts(seed=2**64 - 1, n=3)
    assert len(set(three)) == 6
    assert three[::3] == texts(seed=2**64 - 1) != texts(seed=1)
    assert texts(seed=2**64 - 2) == texts(seed=-2)


@pytest.mark.parametrize("unset", [None, -1, 2**32 - 1])
def test_an_answer_reports_the_seed_that_was_drawn_for_it(server, unset):
    """smp-seed-minus-one"""
    body = PING | {"temperature": 1.5, "max_tokens": 12, "ignore_eos": True}
    one, other = (server.ok(CHAT, body | {"seed": unset}) for _ in range(2))
    assert content(one) != content(other)
    assert one["seed"] < 2**53
    assert content(server.ok(CHAT, body | {"seed": one["seed"]})) == content(one)


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"max_completion_tokens": 3}, 3),
        ({"max_completion_tokens": 3, "max_tokens": 9}, 3),
        ({"max_completion_tokens": None, "max_tokens": 3.0}, 3),
        ({"max_tokens": 100000}, 112),
        ({"max_tokens": 2**64}, 112),
        ({"max_tokens": -1}, 112),
        ({"max_tokens": None}, 112),
        ({}, 112),
    ],
    ids=str,
)
def test_token_limits(server, fields, tokens):
    chat = {"messages": [{"role": "user", "content": "x" * 381}]}
    for path, body in [(CHAT, chat), (TEXT, {"prompt": [7] * 400})]:
        answer = server.ok(path, body | fields | {"ignore_eos": True})
        assert answer["usage"]["completion_tokens"] == tokens
        assert answer["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "x" * 500}]}),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 90000}]}),
        (TEXT, {"prompt": [7] * 512}),
        (TEXT, {"prompt": ["fits", "x" * 600]}),
    ],
    ids=["chat", "huge", "ids", "second"],
)
def test_a_prompt_that_does_not_fit(server, path, body, stream):
    error = server.ask(path, body | {"stream": stream}).error(400)
    assert (error["code"], "512" in error["message"]) == ("context_length_exceeded", True)


@pytest.mark.parametrize(
    "options", [None, {}, [], {"include_usage": False}, {"include_usage": True}]
)
@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_a_stream_adds_up_to_the_answer_and_has_usage_only_if_asked(server, path, options):
    body = PING | {"prompt": "a", "max_tokens": 30, "n": 2, "seed": 1, "stream_options": options}
    whole, chunks = server.ok(path, body), server.ask(path, body | {"stream": True}).chunks
    if options and options["include_usage"]:
        last = chunks.pop()
        assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert all(len(chunk["choices"]) == 1 and not chunk.get("usage") for chunk in chunks)
    assert len({chunk["id"] for chunk in chunks}) == 1
    for want in whole["choices"]:
        pieces = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == want["index"]]
        reasons = [piece["finish_reason"] for piece in pieces]
        assert reasons == [*[None] * (len(pieces) - 1), want["finish_reason"]]
        if path == CHAT:
            assert pieces[0]["delta"]["role"] == "assistant"
            assert (
                "".join(p["delta"].get("content", "") for p in pieces) == want["message"]["content"]
            )
        else:
            assert "".join(piece["text"] for piece in pieces) == want["text"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("generated", [0, 1])
@pytest.mark.parametrize("ids", [[5], [5, 6, 7], [*range(200)]], ids=len)
def test_echo_scores_every_token_of_the_prompt(server, llm, ids, generated, stream):
    body = {"prompt": [ids], "echo": True, "logprobs": 1, "max_tokens": generated, "temperature": 0}
    reply = server.ask(TEXT, body | {"stream": stream})
    ((choice,),) = [answer["choices"] for answer in (reply.chunks if stream else [reply.json])]
    logprobs, rows = choice["logprobs"], log_softmax(llm.logits(ids))
    assert {len(column) for column in logprobs.values()} == {len(ids) + generated}
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    want = [*rows[np.arange(len(ids) - 1), ids[1:]], *[rows[-1].max()] * generated]
    np.testing.assert_allclose(logprobs["token_logprobs"][1:], want, atol=1e-5)
    best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
    np.testing.assert_allclose(best, rows.max(axis=1)[: len(best)], atol=1e-5)


def test_echo_of_a_text_has_its_offsets(server):
    body = {"prompt": "aé", "echo": True, "max_tokens": 1, "logit_bias": {"0": 100}}
    (choice,) = server.ok(TEXT, body | {"logprobs": 0})["choices"]
    assert choice["text"] == server.ok(TEXT, body)["choices"][0]["text"] == "aé!"
    assert choice["logprobs"]["tokens"] == ["<s>", "a", r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 1, 2]
    full = server.ok(TEXT, {"prompt": [7] * 512, "echo": True, "logprobs": 0, "max_tokens": 0})
    assert len(full["choices"][0]["logprobs"]["tokens"]) == 512


NAMED = {"type": "function", "function": {"name": "add"}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}


@pytest.mark.parametrize("choice", ["required", NAMED, ALLOWED])
def test_a_forced_tool_call_and_the_turn_after_it(server, choice):
    body = PING | {"tools": [ADD], "tool_choice": choice, "seed": 1, "logit_bias": {EOS: 100}}
    (answer,) = server.ok(CHAT, body)["choices"]
    (call,) = answer["message"]["tool_calls"]
    assert (answer["finish_reason"], answer["message"]["content"]) == ("tool_calls", None)
    assert json.loads(call["function"]["arguments"]).keys() == {"a", "b"}

    _, *calling, last = (c["choices"][0] for c in server.ask(CHAT, body | {"stream": True}).chunks)
    first, *later = (piece["delta"]["tool_calls"][0] for piece in calling)
    assert (first["index"], first["id"], first["function"]["name"]) == (0, call["id"], "add")
    assert (
        "".join(piece["function"]["arguments"] for piece in later) == call["function"]["arguments"]
    )
    assert last["finish_reason"] == "tool_calls"
    result = {"role": "tool", "tool_call_id": call["id"], "content": "5"}
    server.ok(CHAT, SHORT | {"messages": [*PING["messages"], answer["message"], result]})


@pytest.mark.parametrize("parameters", [None, [], {"type": "object", "properties": []}])
def test_a_tool_without_parameters(server, parameters):
    tools = [{"type": "function", "function": {"name": "now", "parameters": parameters}}]
    (answer,) = server.ok(CHAT, PING | {"tools": tools, "tool_choice": "required"})["choices"]
    assert answer["message"]["tool_calls"][0]["function"] == {"name": "now", "arguments": "{}"}


def test_a_keyword_that_cannot_be_enforced_stops_only_a_strict_tool(server):
    odd = {"type": "array", "uniqueItems": True, "maxItems": 0}
    function = {"name": "f", "parameters": {"properties": {"a": odd}, "required": ["a"]}}
    (answer,) = server.ok(
        CHAT, PING | {"tools": [{"function": function}], "tool_choice": "required"}
    )["choices"]
    assert answer["message"]["tool_calls"][0]["function"]["arguments"] == '{"a": []}'
    for choice in ("auto", "required"):
        body = PING | {"tools": [{"function": function | {"strict": True}}], "tool_choice": choice}
        assert "uniqueItems" in server.ask(CHAT, body).error(400)["message"]


def test_a_strict_tool_changes_no_answer_that_does_not_call_it(server):
    strict = ADD | {"function": ADD["function"] | {"strict": True}}
    body = SHORT | {"logit_bias": {BOS: 50, 65: 50}, "frequency_penalty": 2, "logprobs": True}
    free, held = (server.ok(CHAT, body | {"tools": [tool]}) for tool in (ADD, strict))
    assert free["choices"] == held["choices"]
    assert "<s>" in [entry["token"] for entry in held["choices"][0]["logprobs"]["content"]]


def test_json_output(server):
    empty = {"type": "object", "properties": [], "additionalProperties": False}  # as PHP writes it
    form = {"type": "json_schema", "json_schema": {"schema": empty}}
    assert content(server.ok(CHAT, PING | {"response_format": form})) == "{}"
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    form = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": schema}}
    value = json.loads(content(server.ok(CHAT, PING | {"response_format": form})))
    assert [type(item) for item in value] == [bool, bool]
    assert content(server.ok(CHAT, SHORT | {"response_format": {"type": "json_object"}}))[0] == "{"


NULLS = """frequency_penalty function_call functions logit_bias logprobs max_completion_tokens
modalities n parallel_tool_calls presence_penalty response_format seed stop stream stream_options
tool_choice tools top_logprobs top_p user"""


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(NULLS.split()),
        {"messages": [PING["messages"][0] | dict.fromkeys(["name", "tool_calls", "refusal"])]},
        {"tools": [], "tool_choice": "auto", "stop": [], "logit_bias": [], "functions": []},
        {"stop": "", "top_k": -1, "top_logprobs": 0, "logprobs": False, "tool_choice": "none"},
        {"stop": [None, "never"], "n": 1.0, "top_p": 1, "seed": "7", "max_tokens": 6.0},
        {"response_format": {"type": "text"}, "store": False, "reasoning_effort": "low", "x": {}},
        {
            "grammar": "",
            "typical_p": 1,
            "mirostat": 0,
            "min_tokens": 0,
            "skip_special_tokens": True,
        },
        {"model": None, "stream_options": {"include_usage": True}},
    ],
    ids=["nulls", "message", "empty", "zeros", "numbers", "unknown", "idle", "model"],
)
def test_what_other_languages_send_for_nothing(server, fields):
    assert content(server.ok(CHAT, SHORT | fields)) == content(server.ok(CHAT, SHORT))


def test_how_other_languages_send_it(server):
    data, want = json.dumps(SHORT).encode(), content(server.ok(CHAT, SHORT))
    h2c = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEA"}
    for path, body, headers in [
        (CHAT, b"\xef\xbb\xbf" + data, {"Content-Type": "application/json; charset=utf-8"}),
        (CHAT, data, {"Content-Type": "application/x-www-form-urlencoded"}),
        (CHAT, iter([data[:9], data[9:]]), {}),
        (CHAT, data, {"Expect": "100-continue"}),
        (CHAT, data, h2c),
        ("/v1//chat/completions/?api-version=1", data, {}),
    ]:
        assert content(server.ask(path, body, headers).json) == want


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, b"", "not valid JSON"),
        (CHAT, b'{"messages": [', "not valid JSON"),
        (CHAT, b'{"a": "\xff"}', "not valid JSON"),
        (CHAT, b"[" * 50000, "not valid JSON"),
        (CHAT, b'{"a":' * 100 + b"1" + b"}" * 100, "nested"),
        (CHAT, b"[]", "must be a JSON object"),
        (TEXT, b'{"prompt": "a", "temperature": NaN}', "NaN is no number"),
        (TEXT, b'{"prompt": "a", "temperature": 1e999}', "temperature is inf"),
        (CHAT, {"messages": []}, "messages is missing"),
        (CHAT, {"messages": "hi"}, "messages is wrong"),
        (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "must be a text"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud83d"}]}, "not valid Unicode"),
        (CHAT, PING | {"n": 0}, "n is wrong"),
        (CHAT, PING | {"n": 9}, "hold 8"),
        (CHAT, PING | {"top_p": 2}, "top_p is 2"),
        (CHAT, PING | {"top_logprobs": 21}, "top_logprobs"),
        (CHAT, PING | {"logit_bias": {"cat": 1}}, "logit_bias"),
        (CHAT, PING | {"logit_bias": {"300": 1}}, "outside the vocabulary"),
        (CHAT, PING | {"echo": True}, "echo is not supported"),
        (CHAT, PING | {"functions": [ADD["function"]]}, "send them as tools"),
        (CHAT, PING | {"modalities": ["audio"]}, "modalities"),
        (CHAT, PING | {"tool_choice": "required"}, "no such function"),
        (CHAT, PING | {"response_format": {"type": "json_schema"}}, "lacks its json_schema"),
        (
            CHAT,
            PING
            | {"stream": True, "response_format": {"type": "json_object", "schema": {"not": {}}}},
            "schema cannot be enforced",
        ),
        # srv-constraint-ignored
        (CHAT, PING | {"grammar": 'root ::= "yes"'}, "grammar is not supported"),
        (CHAT, PING | {"structured_outputs": {"choice": ["yes"]}}, "structured_outputs is not"),
        (TEXT, {"prompt": "a", "guided_choice": ["yes"]}, "guided_choice is not supported"),
        (TEXT, {"prompt": "a", "min_tokens": 3}, "min_tokens is not supported"),
        (TEXT, {"prompt": "a", "typical_p": 0.5}, "typical_p is not supported"),
        (TEXT, {"prompt": "a", "skip_special_tokens": False}, "skip_special_tokens is not"),
        (CHAT, PING | {"chat_template": "x"}, "chat_template is not supported"),
        (CHAT, PING | {"moderation": {"model": "m"}}, "moderation is not supported"),
        ("/v1/responses", {"input": "a", "moderation": {"model": "m"}}, "moderation is not"),
        (CHAT, PING | {"reasoning_effort": "much"}, "reasoning_effort is wrong"),
        (CHAT, PING | {"chat_template_kwargs": {"today": "soon"}}, "such as 2026-01-31"),
        (CHAT, PING | {"continue_final_message": True, "add_generation_prompt": True}, "both"),
        ("/v1/embeddings", {"input": "a"}, "names no pooling"),
        ("/v1/responses", {"input": "a", "previous_response_id": "r"}, "previous_response_id is"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, "stores nothing"),
        ("/v1/responses", {"input": [{"content": [{"type": "input_image"}]}]}, "only text"),
        ("/v1/responses", {"input": [7]}, "input.0 is wrong"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "function"}]}, "tools.0.name"),
        ("/tokenize", {}, "prompt is missing"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
        (TEXT, {}, "prompt is missing"),
        (TEXT, {"prompt": [1, "a"]}, "prompt must be"),
        (TEXT, {"prompt": [True]}, "prompt must be"),
        (TEXT, {"prompt": [[]]}, "prompt is empty"),
        (TEXT, {"prompt": [-1]}, "outside the vocabulary"),
        (TEXT, {"prompt": "a", "suffix": "b"}, "suffix is not supported"),
        (TEXT, {"prompt": "a", "best_of": 2}, "best_of is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(server, path, body, cause):
    assert cause in server.ask(path, body).error(400)["message"]


def test_other_paths(server, tiny):
    (card,) = server.ok("/v1/models")["data"]
    assert (card["id"], card["max_model_len"]) == (str(tiny), 512)
    assert server.ok(f"/v1/models/{tiny}") == card
    assert server.ask("/v1/models/other").error(404)["code"] == "model_not_found"
    server.ask("/v1/images/generations", {}).error(404)
    server.ask(CHAT).error(405)
    server.ask(CHAT, b"x", {"Content-Encoding": "gzip"}).error(415)


def test_a_large_body_is_refused_before_it_is_read(server):
    announced = server.ask(CHAT, b"", {"Content-Length": str(10**12)})
    assert announced.error(413)["code"] == "request_too_large"
    server.ask(CHAT, iter([b" " * 60000] * 3)).error(413)
    server.ask(CHAT, b" " * 5_000_000).error(413)


def test_a_full_queue_is_refused_at_once(server):
    with frozen(server.workers()[0]["pid"]):
        queued = [server.send(CHAT, SHORT | {"n": n}) for n in (4, 3)]
        until(lambda: server.workers()[0]["load"] == 7)
        refused = server.ask(CHAT, SHORT | {"n": 2})
        assert (refused.error(429)["code"], refused.headers["Retry-After"]) == ("queue_full", "1")
    assert [Reply.read(connection).status for connection in queued] == [200, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_gives_up_its_place(server, stream):
    """Before its first token, when nothing has been written to it."""
    generated, left = server.metric("tokens_generated_total"), server.metric("disconnects_total")
    with frozen(server.workers()[0]["pid"]):
        with closing(server.send(CHAT, PING | ENDLESS | {"n": 8, "stream": stream})):
            until(lambda: server.workers()[0]["load"] == 8)
        until(lambda: server.workers()[0]["load"] == 0)
    server.ok(CHAT, SHORT)
    until(lambda: server.metric("cache_pages_used") == 0)
    assert server.metric("tokens_generated_total") - generated < 489  # one of the eight answers
    assert server.metric("disconnects_total") == left + 1


def test_a_client_that_leaves_in_the_middle_of_its_body(server):
    server.send(CHAT, b"{", {"Content-Length": "99"}).close()
    server.ok(CHAT, SHORT)


def test_the_server_listens_on_loopback_alone(server):
    listening = [c for c in psutil.Process(server.process.pid).net_connections() if not c.raddr]
    assert [tuple(c.laddr) for c in listening] == [("127.0.0.1", server.port)]


def test_the_death_of_the_only_worker(tiny_copy):
    with serving(tiny_copy, *SMALL) as server:
        want, pid = server.ok(CHAT, SHORT), server.workers()[0]["pid"]
        config = (tiny_copy / "config.json").rename(tiny_copy / "aside")
        begun = server.send(CHAT, PING | ENDLESS | {"stream": True, "n": 100}).getresponse()
        os.kill(pid, signal.SIGSTOP)
        queued = server.send(CHAT, SHORT | {"stream": True})
        os.kill(pid, signal.SIGKILL)

        assert Reply.read(queued).error(503)["code"] == "worker_unavailable"
        assert "signal 9" in Reply(200, begun.headers, begun.read()).chunks[-1]["error"]["message"]
        until(lambda: server.workers()[0]["state"] == "down")
        health = server.ask("/health")
        assert (health.status, health.json["status"], server.metric("worker_up")) == (
            (503, "unavailable", 0)
        )
        assert "config.json" in server.ask(CHAT, SHORT).error(503)["message"]

        config.rename(tiny_copy / "config.json")
        until(lambda: server.ask("/health").status == 200)
        again = server.ok(CHAT, SHORT)
        assert (again["choices"], again["system_fingerprint"]) == (
            (want["choices"], want["system_fingerprint"])
        )


def test_a_key_guards_all_but_the_health_check_and_no_worker_outlives_a_kill(tiny):
    with serving(tiny, *SMALL, "--api-key", "s3cret") as server:
        for given in ["", "s3cret", "Bearer", "Bearer s3cre", "Bearer s3cret2", "Bearer é"]:
            for path, body in [(CHAT, SHORT), ("/v1/models", None), ("//metrics", None)]:
                reply = server.ask(path, body, {"Authorization": given})
                assert reply.error(401)["code"] == "invalid_api_key"
        assert server.ask(CHAT, SHORT, {"Authorization": "bearer s3cret"}).status == 200
        assert server.ok("/health") == {"status": "ok"}
        trusted = server.ask("/health", headers={"Authorization": "Bearer s3cret"})
        worker = psutil.Process(trusted.json["workers"][0]["pid"])
    until(lambda: has_ended(worker))


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port))


def test_sigterm_lets_answers_finish(tiny):
    with serving(tiny, *SMALL) as server:
        worker = psutil.Process(server.workers()[0]["pid"])
        with frozen(worker.pid):
            body = PING | ENDLESS | {"max_tokens": 50}
            plain, streamed = (server.send(CHAT, body | {"stream": s}) for s in (False, True))
            until(lambda: server.workers()[0]["load"] == 2)
            server.process.terminate()
            until(lambda: refuses_connections(server.port))
        worker.terminate()  # as a service manager would
        assert Reply.read(plain).json["usage"]["completion_tokens"] == 50
        assert Reply.read(streamed).chunks[-1]["choices"][0]["finish_reason"] == "length"
        assert (server.process.wait(), worker.is_running()) == (0, False)


@pytest.mark.slow
def test_an_answer_that_outlasts_the_drain_gets_an_error(tiny):
    with serving(tiny, *SMALL, "--drain-seconds", "1") as server:
        os.kill(server.workers()[0]["pid"], signal.SIGSTOP)
        connection = server.send(CHAT, SHORT)
        until(lambda: server.workers()[0]["load"])
        server.process.terminate()
        assert Reply.read(connection).error(503)["code"] == "shutting_down"
        assert server.process.wait() == 0


def test_sigterm_does_not_wait_for_a_client_that_has_stopped_reading(tiny):
    """load-sigterm-unread-stream"""
    with serving(tiny, "--drain-seconds", "1") as server, socket.socket() as client:
        worker = psutil.Process(server.workers()[0]["pid"])
        body = json.dumps(PING | ENDLESS | {"stream": True, "n": 12, "top_logprobs": 20})
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", server.port))
        head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        until(lambda: server.metric("tokens_generated_total") == 12 * 489)
        server.process.terminate()
        assert server.process.wait(30) == 0
        until(lambda: has_ended(worker))


def test_silent_connections_make_room_when_descriptors_run_short(tiny):
    """load-no-descriptors"""

    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with serving(tiny, *SMALL, preexec_fn=few_descriptors) as server, ExitStack() as silent:
        first, *_ = (
            silent.enter_context(socket.create_connection(("127.0.0.1", server.port), 30))
            for _ in range(300)
        )
        server.ok(CHAT, SHORT)
        assert first.recv(1) == b""
        assert len(server.log().splitlines()) < 9


@pytest.mark.slow
def test_a_client_that_falls_silent_is_dropped(server):
    with ExitStack() as stack:
        address = "127.0.0.1", server.port
        mute, in_headers = (
            stack.enter_context(socket.create_connection(address, 99)) for _ in "ab"
        )
        in_headers.sendall(b"GET /health HT")
        server.ask(CHAT, b"{", {"Content-Length": "99"}).error(408)
        assert mute.recv(1) == in_headers.recv(1) == b""


@pytest.mark.slow
def test_what_keeps_a_server_from_starting_is_one_line(server, tiny):
    for options, environment, cause in [
        (["--port", str(server.port)], {}, "choose another --host or --port"),
        (["--port", "0"], {"GRETA_API_KEY": ""}, "not empty"),
        (["--port", "0", "--context", "513"], {}, "only 512 positions"),
        (["--port", "0", "--numerics", "fast"], {}, "numerics is 'fast'"),
        (["--port", "0", "--locked"], {}, "`greta lock` writes it"),
    ]:
        command = [sys.executable, "-m", "greta.cli", "serve", "--device", "cpu", "--model", tiny]
        done = subprocess.run(
            command + options, env=os.environ | environment, capture_output=True, text=True
        )
        assert (done.returncode, cause in done.stderr.splitlines()[-1]) == (1, True), done.stderr
        assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_locked_server_starts_only_as_it_was_locked(tiny_copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lock.write(lock.PATH, lock.Run("cpu", str(tiny_copy)))
    with serving(tiny_copy, *SMALL, "--locked", "--replicas", "cpu") as server:
        server.ok(CHAT, SHORT)
    edit_json(tiny_copy / "config.json", rms_norm_eps=1e-3)
    with (
        pytest.raises(pytest.fail.Exception, match=r"(?s)model\.quantize: .*config\.json: locked"),
        serving(tiny_copy, "--locked", "--quantize", "q8_0"),
    ):
        pass
