"""`greta serve --receipt` and `WorkerPool(receipt=...)`."""

import os
import signal

import pytest

import greta
from greta import identity
from greta.llm.receipts import file
from greta.serve import WorkerPool, link, ray_app
from tests.support.receipts import IDENTICAL, check
from tests.support.servers import CHAT, TEXT, serving

SMALL = dict(context=256, max_batch=2, prefill_chunk=16)
DRAWN = dict(max_tokens=5, temperature=1, ignore_eos=True)


@pytest.mark.parametrize(
    ("stop", "status"),
    [(signal.SIGTERM, 0), pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow)],
)
def test_a_server_that_is_stopped_has_recorded_every_answer(tiny, tmp_path, stop, status):
    path = tmp_path / "receipt.json"
    options = ["--context", "64", "--max-batch", "2", "--prefill-chunk", "16"]
    with serving(tiny, *options, "--receipt", str(path)) as server:
        schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": [1, 2]}}}
        server.ok(CHAT, {"messages": [{"role": "user", "content": "a"}], "response_format": schema})
        server.ok(TEXT, {"prompt": "b", "n": 2, **DRAWN})  # The server chooses its seed.
        scored = server.ok(TEXT, {"prompt": "cde", "echo": True, "logprobs": 1, "max_tokens": 0})
        server.process.send_signal(stop)
        assert server.process.wait(100) == status
        assert f"The receipt is in {path}" in server.log()
    *_, last = answers = file.read(path).answers
    assert [len(answer.steps) for answer in answers[1:]] == [5, 5, 0]
    wanted = scored["choices"][0]["logprobs"]["token_logprobs"][1:]
    assert [score.logprob for score in last.scores] == wanted
    assert check("--receipt", path) == IDENTICAL


def test_replicas_share_a_receipt_that_outlasts_a_worker(tiny, tmp_path):
    path = tmp_path / "receipt.json"
    with WorkerPool(tiny, "cpu,cpu", receipt=path, **SMALL) as pool:
        made = [w.generate("a", seed=i, **DRAWN)[0].token_ids for i, w in enumerate(pool.workers)]
        dropped, doomed = (w.stream("b", temperature=1, ignore_eos=True) for w in pool.workers)
        next(dropped)
        dropped.close()
        next(doomed)
        os.kill(pool.workers[1].pid, signal.SIGKILL)
    answers = file.read(path).answers
    assert len(answers) == 4
    assert [[step.token for step in answer.steps] for answer in answers[:2]] == made
    assert check("--receipt", path) == IDENTICAL


@pytest.mark.slow
def test_replicas_with_other_bits_are_refused(tiny, tmp_path, monkeypatch):
    fingerprints, names, handshake = iter("ab"), iter(["one", "another"]), link.Link.handshake
    monkeypatch.setattr(
        link.Link,
        "handshake",
        lambda self: handshake(self)._replace(fingerprint=next(fingerprints)),
    )
    monkeypatch.setattr(identity, "of_layout", lambda *_: {"gpu_name": next(names)})
    with pytest.raises(greta.InvalidArgument, match=r"(?s)cannot join the receipt.*gpu_name: "):
        WorkerPool(tiny, "cpu,cpu", receipt=tmp_path / "receipt.json", **SMALL)


def test_what_cannot_be_recorded_is_refused_before_a_worker_starts(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(WorkerPool, "_start", None)
    for model, path, cause in [
        (tiny, tmp_path, "cannot write the receipt"),
        (tiny, tiny / "config.json", "is part of a model"),
        ("random:1b", tmp_path / "receipt.json", "has no files"),
    ]:
        with pytest.raises(greta.InvalidArgument, match=cause):
            WorkerPool(model, "cpu", receipt=path)
    with pytest.raises(greta.InvalidArgument, match="cannot share a receipt"):
        ray_app({"receipt": "receipt.json"})
