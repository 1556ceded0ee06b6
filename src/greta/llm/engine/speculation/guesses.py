"""What a drafter gives, and how likely that is to be right."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from greta.llm.engine.request import Request

_MEMORY = 0.9  # what each outcome leaves of the weight of the earlier ones of its kind
_PRIOR_WEIGHT = 3  # in outcomes


class Guess(NamedTuple):
    token: int
    kind: int  # Guesses of one kind are about as often right.


class Odds:
    """How often each kind of guess has been right for one request.

    It learns from the tokens that follow, whether or not a step checked the guesses. So a kind that
    has fallen out of favour can come back.
    """

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._right, self._all = [0.0] * len(priors), [0.0] * len(priors)
        self._start = 0
        self._open: Sequence[Guess] = ()

    def chances(self, guesses: Sequence[Guess]) -> list[float]:
        """For each, that it and all before it are right."""
        return list(accumulate((self._rate(guess.kind) for guess in guesses), mul))

    def note(self, ids: Sequence[int], guesses: Sequence[Guess]) -> None:
        """Guesses at what follows those tokens."""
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
    most: int  # guesses
    odds: Odds


class Drafter(ABC):
    sequences: int  # With more running, a step's rows are better spent on them.
    priors: Sequence[float]  # how often each kind of guess is right in ordinary text
    uses_device = False  # Otherwise it is free, and can guess while a step is running.
    built = 0  # how many graphs it has captured

    @abstractmethod
    def guess(self, quotas: Mapping[Request, Quota]) -> dict[Request, list[Guess]]:
        """At the tokens that follow each request's `ids`."""

    @abstractmethod
    def watch(self, running: Sequence[Request]) -> None:
        """These are in the next step. It lets go of all others."""

    def warm_up(self) -> None:
        return

    def reset(self) -> None:
        """After a step that was cut short."""
        self.watch(())
