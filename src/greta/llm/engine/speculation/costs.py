"""The cost model of speculation: what extra rows cost, and whether drafts have saved time."""

import math
from collections import defaultdict, deque
from functools import partial
from statistics import median_low

_ROW = 0.08  # an extra row's cost as a share of a one-row step, until it is measured
_SAMPLES = 5
_MARGIN, _SURE_MARGIN = 1.04, 1.6

# The unit of these is the time of a step without drafts.
_ALLOWANCE = 0.01  # the credit that each such step adds
_FIRST_CREDIT, _MOST_CREDIT = 1.5, 30
_WAIT = 0.05  # the cost of not overlapping a step with the next


class FixedCosts:
    """Fixed costs, for a drafter chosen by name. No clock is read, so drafts are reproducible."""

    def margin(self, is_free: bool) -> float:
        """The expected speed-up that drafts need. `is_free` means that drafting takes no time."""
        return _MARGIN

    def cost(self, base: int, rows: int) -> float:
        """The time of a step of `rows`, as a multiple of one of `base` rows."""
        return (1 + _ROW * (rows - 1)) / (1 + _ROW * (base - 1))

    def plain_step(self, seconds: float | None) -> None:
        """Record a step without drafts. `seconds` is None if its timing is unreliable."""

    def changed(self) -> None:
        """The running requests have changed, so earlier timings no longer apply."""

    def drafted(self, base: int, rows: int, gained: float, guessing: float, whole: float) -> None:
        """Record a step with drafts. `gained` is the accepted drafts per request. `guessing` is the
        seconds spent drafting, and `whole` those of the entire step."""

    def drafted_in_vain(self, seconds: float) -> None:
        """Record the time spent on drafts of which none was worth a row."""


class MeasuredCosts(FixedCosts):
    """Measured costs, for `speculate="auto"`.

    Drafts earn credit by the time that they save, and spend it by the time that they lose. Each
    step without drafts adds 1% of its time. While the credit is negative, only free drafts with a
    high expected speed-up are used.
    """

    def __init__(self) -> None:
        self._credit = _FIRST_CREDIT
        self._plain: deque[float] = deque(maxlen=_SAMPLES)
        self._costs: dict[tuple[int, int], deque[float]] = defaultdict(
            partial(deque, maxlen=_SAMPLES)
        )

    def margin(self, is_free: bool) -> float:
        if len(self._plain) < 2:
            return math.inf
        return _MARGIN if self._credit > 0 else _SURE_MARGIN if is_free else math.inf

    def cost(self, base: int, rows: int) -> float:
        """The estimate counts as two samples, so one slow step rules out no size."""
        estimate = super().cost(base, rows)
        return median_low([estimate, estimate, *self._costs.get((base, rows), ())][-_SAMPLES:])

    def plain_step(self, seconds: float | None) -> None:
        self._earn(_ALLOWANCE)
        if seconds:
            self._plain.append(seconds)

    def changed(self) -> None:
        self._plain.clear()

    def drafted(self, base: int, rows: int, gained: float, guessing: float, whole: float) -> None:
        if self._plain:
            plain = median_low(self._plain)
            self._costs[base, rows].append(max(1, (whole - guessing) / plain))
            self._earn(1 + gained - whole / plain)

    def drafted_in_vain(self, seconds: float) -> None:
        if self._plain:
            self._earn(-_WAIT - seconds / median_low(self._plain))

    def _earn(self, steps: float) -> None:
        """The credit is clamped, so that a stall (a suspended process) cannot end drafting."""
        self._credit = min(max(self._credit + steps, -_MOST_CREDIT), _MOST_CREDIT)
