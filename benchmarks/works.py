"""The work that is timed, apart from who does it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks.models import Model


class Work(ABC):
    """A rate is `amount` over seconds, in `unit`."""

    name: str
    unit: str
    amount: float
    traffic: int  # the bytes that it must move, for comparison with the memory bandwidth

    @abstractmethod
    def tiny(self) -> "Work":
        """The same kind of work, small enough for a test."""


class Trial(NamedTuple):
    side: str
    work: Work


class Generation(Work):
    """One call to an engine, which generates `answer_tokens` tokens for each prompt."""

    model: Model
    prompt_lengths: list[int]
    answer_tokens: int

    unit = "tokens/s"

    @property
    def sampling(self) -> dict[str, float]:
        """Empty for greedy answers."""
        return {}


@dataclass(frozen=True)
class Prefill(Generation):
    """From a new prompt to its first token."""

    model: Model
    tokens: int

    sequences, depth, answer_tokens = 1, 0, 1

    @property
    def name(self) -> str:
        return f"{self.model.name}, prefill of {self.tokens:,}"

    @property
    def amount(self) -> float:
        return self.tokens

    @property
    def traffic(self) -> int:
        """Each weight once, as a prompt of some hundred tokens reaches every expert."""
        unread = 0 if self.model.shape.tied else self.model.matrices["token_embd.weight"].nbytes
        return self.model.nbytes - unread

    @property
    def prompt_lengths(self) -> list[int]:
        return [self.tokens]

    def tiny(self) -> "Prefill":
        return Prefill(self.model.tiny(), self.tokens // 64)


@dataclass(frozen=True)
class Decode(Generation):
    """`tokens` steps of sequences that have `depth` tokens in the cache already."""

    model: Model
    tokens: int = 128
    sequences: int = 1
    depth: int = 0

    @property
    def name(self) -> str:
        batch = f" of {self.sequences} sequences" * (self.sequences > 1)
        return f"{self.model.name}, decode{batch}" + f", {self.depth:,} deep" * (self.depth > 0)

    @property
    def amount(self) -> float:
        return self.sequences * self.tokens

    @property
    def traffic(self) -> int:
        cached = self.sequences * (self.depth + self.tokens // 2)
        return self.tokens * (self.model.step_bytes + cached * self.model.shape.token_bytes)

    @property
    def prompt_lengths(self) -> list[int]:
        return [max(self.depth, 1)] * self.sequences

    @property
    def answer_tokens(self) -> int:
        return self.tokens + 1  # The first comes from the prefill.

    def tiny(self) -> "Decode":
        return Decode(self.model.tiny(), 16, min(self.sequences, 3), self.depth // 32)


@dataclass(frozen=True)
class Requests(Generation):
    """New prompts that arrive at once. The rate is of sampled tokens, timed with prefill."""

    model: Model
    count: int = 192
    answer_tokens: int = 128
    shortest: int = 64
    longest: int = 512

    @property
    def name(self) -> str:
        return f"{self.model.name}, {self.count} requests"

    @property
    def amount(self) -> float:
        return self.count * self.answer_tokens

    @property
    def prompt_lengths(self) -> list[int]:
        """The same in every run, and for every side."""
        return np.random.default_rng(1).integers(self.shortest, self.longest, self.count).tolist()

    @property
    def sampling(self) -> dict[str, float]:
        return {"temperature": 0.8, "top_p": 0.9}

    def tiny(self) -> "Requests":
        return Requests(self.model.tiny(), count=6, answer_tokens=16, shortest=4, longest=32)


@dataclass(frozen=True)
class Embed(Work):
    """Sentences of 8 to 40 random tokens."""

    sentences: int

    model = "sentence-transformers/all-MiniLM-L6-v2"
    unit = "sentences/s"

    @property
    def name(self) -> str:
        return f"all-MiniLM-L6-v2, {self.sentences} sentences"

    @property
    def amount(self) -> float:
        return self.sentences

    def texts(self) -> list[list[int]]:
        random = np.random.default_rng(0)
        lengths = random.integers(8, 41, self.sentences)
        return [random.integers(1000, 30000, length).tolist() for length in lengths]

    def tiny(self) -> "Embed":
        return Embed(3)
