"""From timings to the rows of the JSON file."""

from collections.abc import Mapping
from statistics import geometric_mean, median
from typing import Any

from benchmarks.rows import Case, Row
from benchmarks.schedule import Outcome
from benchmarks.works import Trial

TOO_BUSY = "the machine was too busy for work this short"


def summary(row: Row, outcomes: Mapping[Trial, Outcome]) -> dict[str, Any]:
    """A row's JSON. The ratio uses the peers that ran; "met" is None unless every side ran."""
    cases = [_case(case, outcomes) for case in row.cases]
    ratios = [case["ratio"] for case in cases]
    ratio = None if None in ratios else geometric_mean(ratios)
    whole = all("median" in side for case in cases for side in (case["ours"], *case["peers"]))
    return {
        "name": row.name,
        "ratio": ratio,
        "target": row.target,
        "met": ratio >= row.target if whole else None,
        "cases": cases,
    }


def _case(case: Case, outcomes: Mapping[Trial, Outcome]) -> dict[str, Any]:
    ours, *peers = (_rates(trial, outcomes.get(trial)) for trial in (case.ours, *case.peers))
    best = max((peer["median"] for peer in peers if "median" in peer), default=None)
    return {
        "unit": case.ours.work.unit,
        "ratio": ours["median"] / best if best and "median" in ours else None,
        "ours": ours,
        "peers": peers,
    }


def _rates(trial: Trial, outcome: Outcome | None) -> dict[str, Any]:
    who = {"side": trial.side, "work": trial.work.name}
    if outcome is None or outcome.error:
        return who | {"error": outcome.error if outcome else "not run"}
    if min(outcome.seconds) <= 0:  # A decode time is a difference.
        return who | {"error": TOO_BUSY}
    rates = [trial.work.amount / seconds for seconds in outcome.seconds]
    return who | {"median": median(rates), "lowest": min(rates), "highest": max(rates)}
