"""One job on its way through the engine."""

from array import array
from collections.abc import Callable
from functools import cached_property

from greta.dtypes import Array
from greta.errors import Error
from greta.intents.sample import SETTINGS
from greta.llm.engine.grammar import Grammar
from greta.llm.engine.job import Job, Outcome, Scored, Update
from greta.llm.engine.pages import prefix_keys
from greta.llm.engine.text import Text


class Request:
    """The scheduler runs a step ahead, so `drawn` may count a token that `ids` still lacks."""

    def __init__(
        self,
        job: Job,
        deliver: Callable[[Update], object],
        stop_tokens: frozenset[int],
        text: Text | None,
        grammar: Grammar | None,
    ) -> None:
        self.job, self.deliver, self.grammar = job, deliver, grammar
        self._stop_tokens = frozenset() if job.sampling.ignore_eos else stop_tokens
        self._text = text
        self.outcome: Outcome | None = None

        self.ids = list(job.prompt)  # and then the answer
        self.prompt_length = len(job.prompt)
        self.drawn = 0
        self.pages = array("i")
        self.cached = 0  # how many of its tokens have their keys in the cache
        self.row = 0  # of the last step in which it drew

        # The prompt's logits are read for their scores, or to fill `logits`.
        self.logits: Array | None = None
        self.read = 0 if job.sampling.prompt_logprobs else self.prompt_length
        self.witness: Callable[[Array], object] | None = None  # sees the logits of each draw

        sampling = job.sampling
        self.steered = sampling.biased or job.has_grammar  # Its draws wait for the host.
        self.alternatives = sampling.top_logprobs if sampling.logprobs else -1
        own = {**vars(sampling), "choice": job.choice}
        self.settings = tuple(own[name] for name in SETTINGS if name != "position")

    @property
    def length(self) -> int:
        return self.prompt_length + self.drawn

    @cached_property
    def keys(self) -> list[bytes]:
        return prefix_keys(self.job.prompt)

    def accept(self, token: int, score: Scored | None) -> None:
        self.ids.append(token)
        stopped = token in self._stop_tokens
        text = self._text.push(token) if self._text and not stopped else ""
        if self.grammar:
            try:
                stopped |= self.grammar.push(token)
            except Error as error:
                return self.end(error)
        if stopped or len(self.ids) - self.prompt_length == self.job.limit:
            text += self._text.flush() if self._text else ""
            self.outcome = "stop" if stopped else "length"
        if self._text and self._text.stopped:
            self.outcome = "stop"
        self.deliver(Update((token,), text, (score,) if score else (), (), self.outcome))

    def end(self, outcome: Outcome) -> None:
        if not self.outcome:
            self.outcome = outcome
            self.deliver(Update(outcome=outcome))
