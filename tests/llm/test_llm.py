"""`greta.LLM`: generation, chat, and checkpoints as they really arrive."""

import signal
import threading

import numpy as np
import pytest

import greta
from greta.llm.checkpoints.usage import gguf_sampling
from greta.llm.conversation import Conversation
from greta.llm.engine import Sampling
from greta.llm.engine.grammar import Grammars
from greta.llm.settings import Settings
from tests.support.models import EOS, edit_json, edit_weights, random_ids

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def llm(tiny, cpu):
    return greta.LLM(tiny, cpu)


def test_text_ids_streams_and_chats_agree(llm):
    options = dict(max_tokens=30, temperature=1, seed=3, ignore_eos=True)
    by_text, by_ids = llm.generate(["hello", llm.tokenize("hello")], **options)
    assert by_text == by_ids == llm.generate("hello", **options)[0]
    assert (len(by_text.token_ids), by_text.finish_reason, by_text.logprobs) == (30, "length", None)
    assert (
        "".join(llm.stream("hello", **options))
        == by_text.text
        == llm._prompter.text.decode(by_text.token_ids)
    )
    assert "".join(llm.stream(HELLO, **options)) == llm.chat(HELLO, **options).text != by_text.text
    assert llm.generate("hello", **options | {"seed": 4}) != [by_text]


def test_a_batch_of_chats_with_a_seed_each_and_several_answers(llm):
    chats = [HELLO, [{"role": "user", "content": "bye"}]]
    options = dict(max_tokens=8, temperature=1, ignore_eos=True)
    batch = llm.chat(chats, seed=[1, 2], n=3, **options)
    assert len({completion.text for completion in batch}) == 6
    assert batch[::3] == [
        llm.chat(chats[0], seed=1, **options),
        llm.chat(chats[1], seed=2, **options),
    ]
    assert batch[3:] == llm.chat(chats[1], seed=2, n=3, **options)
    texts = llm.generate(["a", "a"], seed=np.array([5, 6]), n=2, **options)
    assert texts[2:] == llm.generate("a", seed=6, n=2, **options) != texts[:2]
    assert all(completion.content == completion.text for completion in texts)


def test_the_checkpoints_sampling_leaves_an_llm_greedy(llm, tiny_copy, cpu):
    edit_json(tiny_copy / "generation_config.json", do_sample=True, temperature=2, top_p="all")
    advised = greta.LLM(tiny_copy, cpu)
    assert advised._prompter.recommended == {"temperature": 2}
    assert advised.chat(HELLO, max_tokens=9) == llm.chat(HELLO, max_tokens=9)


def test_a_gguf_file_recommends_sampling_too():
    stated = {"temp": float(np.float32(0.6)), "top_k": 20, "penalty_repeat": 1.5, "top_p": 7.0}
    metadata = Settings("", {f"general.sampling.{key}": value for key, value in stated.items()})
    assert gguf_sampling(metadata) == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.5}


def test_a_stop_token_or_the_context_ends_an_answer(tiny_copy, cpu):
    (free,) = greta.LLM(tiny_copy, cpu, context=20).generate(
        [[1, 2, 3]], max_tokens=999, ignore_eos=True
    )
    assert (len(free.token_ids), free.finish_reason) == (17, "length")
    stop = free.token_ids[4]
    edit_json(tiny_copy / "generation_config.json", eos_token_id=[EOS, stop])
    (cut,) = greta.LLM(tiny_copy, cpu).generate([[1, 2, 3]])
    assert (cut.token_ids, cut.finish_reason) == (
        free.token_ids[: free.token_ids.index(stop) + 1],
        "stop",
    )


def test_more_prompts_than_the_cache_holds_take_turns(tiny, cpu):
    llm, options = greta.LLM(tiny, cpu, cache_tokens=64), dict(max_tokens=9, ignore_eos=True)
    prompts = [random_ids(16) + random_ids(3 * i + 1, seed=i) for i in range(12)]
    alone = [greta.LLM(tiny, cpu).generate([p], **options)[0] for p in prompts]
    assert llm.generate(prompts, **options) == alone
    assert llm._engine.scheduler.cache_manager.pages.idle == 4


@pytest.mark.parametrize("whole", [int, np.int64])
def test_a_cache_smaller_than_the_context_is_refused(tiny, cpu, whole):
    with pytest.raises(greta.InvalidArgument, match="must hold the context of 256"):
        greta.LLM(tiny, cpu, context=whole(256), cache_tokens=64)


def test_a_stream_that_is_dropped_gives_its_pages_back(llm):
    stream = llm.stream("hello", ignore_eos=True)
    next(stream)
    stream.close()
    before = greta.telemetry.counters()["llm.tokens_generated"]
    assert len(llm.logits(random_ids(512))) == 512
    assert greta.telemetry.counters()["llm.tokens_generated"] == before


def test_ctrl_c_stops_a_generation_and_the_model_works_afterwards(runtime, tiny):
    llm = greta.LLM(tiny, runtime)
    want = llm.generate("hello", max_tokens=5)
    collect, main = llm._engine.runner.collect, threading.main_thread().ident
    taken = []

    def interrupt_at_the_third(*arguments):
        taken.append(collect(*arguments))
        if len(taken) == 3:
            signal.pthread_kill(main, signal.SIGINT)

    llm._engine.runner.collect = interrupt_at_the_third
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["hello", "there"], max_tokens=200, ignore_eos=True)
    assert len(taken) == 3
    assert llm.generate("hello", max_tokens=5) == want


def test_a_full_chat_forgets_its_oldest_turns(tiny, cpu):
    notices = []
    chat = Conversation(
        greta.LLM(tiny, cpu, context=128), "Be brief.", notices.append, Sampling(max_tokens=4)
    )
    for turn in range(6):
        list(chat.reply(f"turn {turn}"))
    assert "forgotten" in notices[0]
    assert chat._turns[-2]["content"] == "turn 5" != chat._turns[0]["content"] != "turn 0"


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("prompt is empty", lambda llm: llm.generate([[]])),
        ("token id 300 is outside", lambda llm: llm.logits([1, 300])),
        ("has 600 tokens, but the context of 512", lambda llm: llm.generate([[1] * 600])),
        ("no option max_new_tokens", lambda llm: llm.generate("a", max_new_tokens=1)),
        ("temperature is -1", lambda llm: llm.stream("a", temperature=-1)),
        ("max_tokens is 1.5", lambda llm: llm.generate("a", max_tokens=1.5)),
        ("messages go to chat", lambda llm: llm.generate(HELLO)),
        ("a message is", lambda llm: llm.chat([{"role": "user"}])),
        ("2 seeds for 1 prompts", lambda llm: llm.generate("a", seed=[1, 2])),
        ("n is 0", lambda llm: llm.chat(HELLO, n=0)),
        ("a tool is", lambda llm: llm.chat(HELLO, tools=[print])),
        ("asks for add", lambda llm: llm.chat(HELLO, tool_choice="add")),
        ("reasoning_effort is 'much'", lambda llm: llm.stream(HELLO, reasoning_effort="much")),
        ("not valid Unicode", lambda llm: llm.generate("a\udcff")),
        ("after it was closed", lambda llm: llm.close() or llm.generate("a")),
    ],
)
def test_bad_requests(llm, cause, call):
    with pytest.raises(greta.Error, match=cause):
        call(llm)


def test_logits_that_are_not_finite_are_an_error_not_a_token(runtime, tiny_copy):
    edit_weights(tiny_copy, lambda tensors: tensors["model.norm.weight"].fill(np.inf))
    llm = greta.LLM(tiny_copy, runtime)
    for call in (llm.generate, llm.logits):
        with pytest.raises(greta.ModelError, match="not finite"):
            call([1, 2])


def test_without_a_tokenizer_ids_still_run(llm, tiny_copy, cpu):
    (tiny_copy / "tokenizer.json").unlink()
    bare = greta.LLM(tiny_copy, cpu)
    assert (
        bare.generate([[1]], max_tokens=3)[0].token_ids
        == llm.generate([[1]], max_tokens=3)[0].token_ids
    )
    with pytest.raises(greta.ModelError, match="only token ids"):
        bare.generate("a")


def test_a_batch_compiles_its_schema_once(tiny, monkeypatch):
    start, jobs = Grammars.start, []
    monkeypatch.setattr(Grammars, "start", lambda self, job: jobs.append(job) or start(self, job))
    llm, options = greta.LLM(tiny, "cpu"), dict(max_tokens=2, json_schema={"type": "object"})
    llm.generate(["a", "b", "c"], **options)
    llm.chat([[{"role": "user", "content": text}] for text in "abc"], **options)
    assert len(jobs) == 2
