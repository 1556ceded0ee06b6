"""A model over two emulated MI300Xs, whose streams run nothing until somebody waits for them."""

import pytest

import greta
from greta.drivers.vendor import VendorDriver, cards
from greta.llm.engine import Sampling
from greta.runtime.stream import Stream
from tests.support import models

OPTIONS = dict(context=64, prefill_chunk=4, max_batch=1)
PROMPT = models.random_ids(12)


@pytest.fixture
def pair(hip):
    first, second = (greta.Device(VendorDriver(card), card.index) for card in cards("rocm"))
    with first, second:
        yield first, second


def sampled(tiny, **options):
    with greta.LLM(tiny, **OPTIONS, **options) as llm:
        return llm.generate([PROMPT], max_tokens=2, temperature=1.3, logprobs=True, ignore_eos=True)


def test_two_cards_give_the_bits_of_one_as_peers_and_through_pinned_memory(
    hip, pair, tiny, monkeypatch
):
    want = sampled(tiny, device=pair[0])
    for linked in (False, True):
        monkeypatch.setattr(hip, "linked", linked)
        assert sampled(tiny, split=pair, layers=[1, 1]) == want
    monkeypatch.setattr(Stream, "_behind", lambda *_: [])  # The control: nothing waits.
    with pytest.raises(greta.ModelError, match="not finite"):
        sampled(tiny, split=pair, layers=[1, 1])


@pytest.mark.parametrize("linked", [False, True])
def test_activations_go_to_the_peers_own_memory_if_they_can(hip, pair, tiny, monkeypatch, linked):
    monkeypatch.setattr(hip, "linked", linked)
    runner = greta.LLM(tiny, split=pair, layers=[1, 1], **OPTIONS)._engine.runner
    _, leg = runner._step(next(runner._shapes.usual()))._pipelines[0].legs
    crossed = hip.live[leg.bridge.entry.address]
    assert (crossed.card.index, crossed.pinned) == (1, not linked)


def test_a_wait_for_another_cards_event_does_not_block_the_host(pair):
    first, second = (dev.stream() for dev in pair)
    greta.add(pair[0].tensor([1]), 1, stream=first)
    second.wait(done := first.record())
    assert not done.query()
    second.synchronize()
    assert done.query()


def test_the_first_card_runs_a_chunk_before_the_second_has_run_the_one_before(pair, tiny):
    engine = (llm := greta.LLM(tiny, split=pair, layers=[1, 1], **OPTIONS))._engine
    engine.submit(engine.requests([llm._prompter.job(PROMPT, Sampling(max_tokens=1))], [id]))
    engine.step()
    flight = engine._flight
    first_chunk = flight.step._pipelines[flight.side].legs[1].graph._last_launch
    engine.step()
    engine.runner.streams[0].synchronize()
    assert not pair[1]._dispatcher.reached(first_chunk)
