"""The interface of a drafter, and estimates of its acceptance rate."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from greta.llm.engine.request import Request

_MEMORY = 0.9  # the decay of a kind's earlier outcomes at each new one
_PRIOR_WEIGHT = 3  # how many outcomes the prior counts as


class Guess(NamedTuple):
    token: int
    kind: int  # a confidence bucket, which has its own acceptance rate


class AcceptanceRates:
    """One request's running acceptance rate for each kind of guess.

    The rates are updated from the tokens that follow, whether or not a step verified the guesses. A
    kind that is no longer drafted can therefore recover.
    """

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._right, self._all = [0.0] * len(priors), [0.0] * len(priors)
        self._start = 0
        self._open: Sequence[Guess] = ()

    def chances(self, guesses: Sequence[Guess]) -> list[float]:
        """For each guess, the probability that it and all earlier guesses are right."""
        return list(accumulate((self._rate(guess.kind) for guess in guesses), mul))

    def note(self, ids: Sequence[int], guesses: Sequence[Guess]) -> None:
        """Remember the guesses that follow `ids`, for `learn` to check."""
        self._start, self._open = len(ids), guesses

    def learn(self, ids: Sequence[int]) -> None:
        for (token, kind), actual in zip(self._open, ids[self._start :], strict=False):
            self._right[kind] = _MEMORY * self._right[kind] + (token == actual)
            self._all[kind] = _MEMORY * self._all[kind] + 1
            if token != actual:
                break
        self._open = ()

    def _rate(self, kind: int) -> float:
        right = self._right[kind] + _PRIOR_WEIGHT * self._priors[kind]
        return right / (self._all[kind] + _PRIOR_WEIGHT)


class Quota(NamedTuple):
    most: int  # the most guesses to make
    rates: AcceptanceRates


class Drafter(ABC):
    sequences: int  # the most running requests for which drafting is worth its rows
    priors: Sequence[float]  # how often each kind of guess is right in ordinary text
    uses_device = False  # A drafter on the host costs nothing, and can run during a step.
    built = 0  # how many graphs it has captured

    @abstractmethod
    def guess(self, quotas: Mapping[Request, Quota]) -> dict[Request, list[Guess]]:
        """Propose the tokens that follow each request's `ids`."""

    @abstractmethod
    def watch(self, running: Sequence[Request]) -> None:
        """Track these running requests, and drop the state of all others."""

    def warm_up(self) -> None:
        return

    def reset(self) -> None:
        """Drop all state, after an interrupted step."""
        self.watch(())
