"""One job on its way through the engine."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from greta.dtypes import Array
from greta.errors import Error
from greta.intents.sample import SETTINGS
from greta.llm.engine.grammar import Grammar
from greta.llm.engine.job import Job, Outcome, Scored, Update
from greta.llm.engine.pages import prefix_keys
from greta.llm.engine.reasoning import ReasoningLimit
from greta.llm.engine.text import Text

KEPT_STATES = 256


@dataclass
class Seat:
    """What a running request holds of the cache."""

    pages: "array[int]"
    window: "array[int]"  # the pages of layers with a window,
    first: int  # from this one of the sequence on
    slot: int = -1  # its own, in recurrent layers
    source: int = -1  # where its state is now: there, in a snapshot, or nowhere yet
    stops: set[int] = field(default_factory=set)  # the lengths at which to take a snapshot
    trail: list[int] = field(default_factory=list)  # for each tentative token, the slot before it


class Request:
    """The scheduler runs a step ahead, so `drawn` may count a token that `ids` still lacks."""

    def __init__(
        self,
        job: Job,
        deliver: Callable[[Update], object],
        stop_tokens: frozenset[int],
        text: Text | None,
        grammar: Grammar | None,
        limit: ReasoningLimit | None,
    ) -> None:
        self.job, self.deliver, self._grammar, self._limit = job, deliver, grammar, limit
        self._stop_tokens = frozenset() if job.sampling.ignore_eos else stop_tokens
        self._text = text
        self.outcome: Outcome | None = None
        self.owner = 0  # Requests that were submitted together have the same, and share a turn.

        self.ids = [*job.prompt, *job.answer]  # and then what it generates
        self.prompt_length = len(job.prompt)
        self.drawn = len(job.answer)
        # How many tokens are to run. An answer's last does not.
        self.last = self.prompt_length + max(job.limit + self.drawn - 1, 0)
        self.certain = self.last  # Tokens after this many are tentative, and may be undone.
        self.seat: Seat | None = None
        self.cached = 0  # how many of its tokens have their keys in the cache
        self.reused = 0  # how many of them another request had put there
        self.trusts_cache = True  # It may take pages that another request has filled.
        self.attempt = 0  # What an earlier attempt has in flight is ignored.
        self.row = 0  # of the last step in which it drew

        # Given tokens are read from this one on: for their scores, for `logits` or for `states`.
        self.logits: Array | None = None
        first_read = 0 if job.sampling.prompt_logprobs else self.prompt_length - bool(job.answer)
        self.read = self.first_read = first_read
        self.states: list[Array] = []  # of the prompt's tokens, until they are pooled
        # If an MTP head wants them: for its latest positions, the state of the token before.
        self.preceding: dict[int, Array] | None = None
        self.witness: Callable[[Array], object] | None = None  # sees the logits of each draw

        sampling = job.sampling
        self.steered = bool(sampling.biased or grammar or limit)  # Its draws wait for the host.
        self.alternatives = sampling.top_logprobs if sampling.logprobs else -1
        own = {**vars(sampling), "choice": job.choice}
        self.settings = tuple(own[name] for name in SETTINGS if name != "position")

    @property
    def length(self) -> int:
        return self.prompt_length + self.drawn

    @property
    def seated(self) -> Seat:
        assert self.seat
        return self.seat

    @cached_property
    def keys(self) -> list[bytes]:
        return prefix_keys(self.job.prompt)

    def allowed(self) -> Array | None:
        """The next token's mask, 32 tokens a word. None if any may come."""
        forced = self._limit.allowed() if self._limit else None
        return self._grammar.allowed() if forced is None and self._grammar else forced

    def wants_state(self, position: int) -> bool:
        """Whether `keep_state` would take that of the token before this position."""
        recent = position > self.length - KEPT_STATES
        return self.preceding is not None and recent and position not in self.preceding

    def keep_state(self, position: int, state: Array) -> None:
        if self.preceding is not None and self.wants_state(position):
            self.preceding[position] = state.copy()
            if len(self.preceding) > KEPT_STATES:
                del self.preceding[next(iter(self.preceding))]

    def accept(self, token: int, score: Scored | None) -> None:
        self.ids.append(token)
        stopped = token in self._stop_tokens
        text = self._text.push(token) if self._text and not stopped else ""
        if self._limit and self._text:
            self._limit.push(text, self._text.detokenizer.within_character)
        if self._grammar:
            try:
                stopped |= self._grammar.push(token)
            except Error as error:
                return self.end(error)
        if stopped or len(self.ids) - self.prompt_length == self.job.limit:
            text += self._text.flush() if self._text else ""
            self.outcome = "stop" if stopped else "length"
        if stop := self._text.stop if self._text else None:
            self.outcome = "stop"
        scores = (score,) if score else ()
        self.deliver(Update((token,), text, scores, (), self.outcome, stop, self.reused))

    def end(self, outcome: Outcome, embedding: Array | None = None) -> None:
        if not self.outcome:
            self.outcome = outcome
            self.deliver(Update(outcome=outcome, reused=self.reused, embedding=embedding))
