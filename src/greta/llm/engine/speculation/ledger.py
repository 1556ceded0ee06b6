"""What rows cost, and whether drafts have been paying for theirs."""

import math
from collections import defaultdict, deque
from functools import partial
from statistics import median_low

_ROW = 0.08  # what one more row adds to a step of one, until that has been measured
_SAMPLES = 5
_MARGIN, _SURE_MARGIN = 1.04, 1.6

# In steps without drafts:
_ALLOWANCE = 0.01  # what drafts may lose for each such step
_FIRST_CREDIT, _MOST_CREDIT = 1.5, 30
_WAIT = 0.05  # what it costs that a step overlaps no other


class Ledger:
    """For a source that was asked for by name. It reads no clock, so a run's drafts repeat."""

    def margin(self, is_free: bool) -> float:
        """By what factor drafts must promise to be faster. Free ones take no time to make."""
        return _MARGIN

    def cost(self, base: int, rows: int) -> float:
        """The time of a step of `rows`, as a multiple of one of `base` rows."""
        return (1 + _ROW * (rows - 1)) / (1 + _ROW * (base - 1))

    def plain_step(self, seconds: float | None) -> None:
        """One without drafts, with its time if that can be trusted."""

    def changed(self) -> None:
        """Other requests run now, so steps take another time."""

    def drafted(self, base: int, rows: int, gained: float, guessing: float, whole: float) -> None:
        """`gained` is in tokens for each request, and the times are in seconds."""

    def drafted_in_vain(self, seconds: float) -> None:
        """No guess was worth a row."""


class TimedLedger(Ledger):
    """For "auto". Drafts earn a credit by the time that they save, and spend it by the time that
    they lose. Every other step adds a hundredth of its own. In debt, only free drafts that are
    all but sure to pay go on."""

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
        """A stall, as when the process is suspended, must not end drafts for good."""
        self._credit = min(max(self._credit + steps, -_MOST_CREDIT), _MOST_CREDIT)
