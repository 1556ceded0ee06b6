"""Steering, sampling and scoring."""

from typing import Any

import numpy as np

from greta.diagnostics.cases.table import Case, Draw, case, ints
from greta.intents import Sample, Score, Steer

_INF, _NAN = np.inf, np.nan
_SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": dict(temperature=0),
    "plain": {},
    "cold": dict(temperature=0.3, seed=-5, choice=3),
    "top-k": dict(top_k=7, temperature=5),
    "top-p": dict(top_p=0.6),
    "top-p-zero": dict(top_p=0),
    "min-p": dict(min_p=0.2),
    "all": dict(temperature=1.5, top_k=50, top_p=0.8, min_p=0.05, seed=2**40 + 1),
    "by-row": dict(
        temperature=np.array([0, 1, 2] * 2, "f4"), top_k=ints([0, 3] * 3), seed=np.arange(6)
    ),
}


def _sample(r: Draw, rows: int, vocabulary: int, **settings: Any) -> Case:
    return Case(
        Sample(vocabulary=vocabulary),
        logits=r.floats(rows, vocabulary, scale=3),
        position=ints(range(rows)),
        logprobs=r.floats(rows),
        written=("logprobs",),
        **settings,
    )


@case("all", settings=_SETTINGS)
def sample(r: Draw, settings: str) -> Case:
    return _sample(r, 6, 1237, **_SETTINGS[settings])


@case()
def sample_long_row(r: Draw) -> Case:
    """The row is longer than one pass of a GPU's thread block."""
    temperature, top_p = np.array([[0, 1, 1.5], [1, 1, 0.9]], np.float32)
    return _sample(r, 3, 20_011, temperature=temperature, top_k=ints([0, 0, 300]), top_p=top_p)


@case(temperature=(0, 1))
def sample_awkward(r: Draw, temperature: float) -> Case:
    rows = [[1, 5, 5, -_INF, 5], [0, _NAN, 1, 2, 3], [0, _INF, 1, 2, 3], [-_INF] * 5]
    intent = Sample(vocabulary=5, dtype="float16")
    return Case(intent, logits=np.array(rows, np.float16), temperature=temperature, top_k=1)


@case("")
def steer(r: Draw) -> Case:
    seen, allowed = r.integers(-(2**31), 2**31, (2, 3, 39), np.int32)
    return Case(
        Steer(vocabulary=1237),
        logits=r.floats(5, 1237, scale=3),
        slots=ints([2, -1, 0, 3, 2]),
        seen=seen,
        factors=np.array([[0.5, 2], [1, 1], [0.8, 1.25]], np.float32),
        bias=r.floats(3, 1237),
        allowed=allowed,
    )


@case("")
def score(r: Draw) -> Case:
    tokens, counts = ints([0, 9236, 5, -1, 9237, 77]), ints([5, 0, -1, 1, 3, 99])
    intent = Score(vocabulary=9237, alternatives=5)
    return Case(intent, logits=r.floats(6, 9237, scale=3), tokens=tokens, counts=counts)


@case()
def score_awkward(r: Draw) -> Case:
    logits = np.array([[1, 5, 5, -_INF, 5], [-_INF, 0, -_INF, -1, -_INF]], np.float32)
    intent = Score(vocabulary=5, alternatives=7)
    return Case(intent, logits=logits, tokens=ints([3, 3]), counts=ints([7, 3]))
