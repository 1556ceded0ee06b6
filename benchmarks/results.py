"""From timings to the rows of the JSON file."""

from collections.abc import Mapping

from benchmarks import record
from benchmarks.rows import Row
from benchmarks.schedule import Outcome
from benchmarks.works import Trial

TOO_BUSY = "the machine was too busy for work this short"


def summary(row: Row, outcomes: Mapping[Trial, Outcome]) -> record.Json:
    cases = (
        record.case(ours.work.unit, *(_rates(each, outcomes.get(each)) for each in (ours, *peers)))
        for ours, peers in row.cases
    )
    return record.row(row.name, *cases, target=row.target)


def _rates(trial: Trial, outcome: Outcome | None) -> record.Json:
    side, work = trial
    who = {"side": side, "work": work.name}
    if outcome is None or outcome.error:
        return who | {"error": outcome.error if outcome else "not run"}
    if min(outcome.seconds) <= 0:  # A decode time is a difference.
        return who | {"error": TOO_BUSY}
    return record.figure(side, work.name, [work.amount / seconds for seconds in outcome.seconds])
