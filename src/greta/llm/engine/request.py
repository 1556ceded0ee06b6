"""The state of one sequence in the engine."""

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
class CacheAllocation:
    """A running request's cache allocation: its page tables and its recurrent state's slots."""

    pages: "array[int]"
    window: "array[int]"  # the page table of sliding-window layers
    first: int  # the index, among the sequence's pages, of `window[0]`
    slot: int = -1  # the slot that it owns in recurrent layers
    source: int = -1  # the slot with its current state: `slot`, a snapshot, or -1 at the start
    stops: set[int] = field(default_factory=set)  # the lengths at which to take a snapshot
    trail: list[int] = field(default_factory=list)  # the slot before each tentative token


class Request:
    """One sequence, from its arrival to its outcome.

    `drawn` counts its tokens after the prompt. The scheduler runs a step ahead of the results, so
    `drawn` may include a token that `ids` still lacks.
    """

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
        self.owner = 0  # shared by requests submitted together; the unit of fairness

        self.ids = [*job.prompt, *job.answer]  # Generated tokens are appended.
        self.prompt_length = len(job.prompt)
        self.drawn = len(job.answer)
        # How many tokens the model runs at most. An answer's last token is never fed back.
        self.last = self.prompt_length + max(job.limit + self.drawn - 1, 0)
        self.certain = self.last  # Tokens after this many are tentative, and may be undone.
        self.allocation: CacheAllocation | None = None
        self.cached = 0  # how many tokens are in the KV cache, once the scheduled steps have run
        self.reused = 0  # how many prompt tokens came from the prefix cache
        self.trusts_cache = True  # whether it may use the prefix cache
        self.attempt = 0  # counts retries; results of an earlier attempt are ignored
        self.row = 0  # its row in the last step that sampled a token for it

        # `read` is the next input token whose score, logits or hidden state the host needs.
        self.logits: Array | None = None
        first_read = 0 if job.sampling.prompt_logprobs else self.prompt_length - bool(job.answer)
        self.read = self.first_read = first_read
        self.states: list[Array] = []  # of the prompt's tokens, until they are pooled
        # For an MTP head: maps each recent position to the previous token's hidden state.
        self.preceding: dict[int, Array] | None = None
        self.witness: Callable[[Array], object] | None = None  # sees each sampled token's logits

        sampling = job.sampling
        self.steered = bool(sampling.biased or grammar or limit)  # whether it needs `Steering`
        self.alternatives = sampling.top_logprobs if sampling.logprobs else -1
        own = {**vars(sampling), "choice": job.choice}
        self.settings = tuple(own[name] for name in SETTINGS if name != "position")

    @property
    def length(self) -> int:
        return self.prompt_length + self.drawn

    @property
    def allocated(self) -> CacheAllocation:
        assert self.allocation
        return self.allocation

    @cached_property
    def keys(self) -> list[bytes]:
        return prefix_keys(self.job.prompt)

    def allowed(self) -> Array | None:
        """The bitmask of tokens that may come next, or None if any token may."""
        forced = self._limit.allowed() if self._limit else None
        return self._grammar.allowed() if forced is None and self._grammar else forced

    def wants_state(self, position: int) -> bool:
        """Whether an MTP head needs the hidden state of the token before this position."""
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
