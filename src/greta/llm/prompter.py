"""Tokenizes and validates a caller's prompts, and turns them into jobs for the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from greta.errors import InvalidArgument, ModelError
from greta.llm.config import Config
from greta.llm.engine import Job, Sampling
from greta.llm.history import Template
from greta.llm.tokenizer import ContextExceeded, Tokenizer

_NO_SAMPLING = Sampling()


@dataclass(frozen=True)
class Prompter:
    name: str
    context: int
    config: Config
    tokenizer: Tokenizer | None
    recommended: Mapping[str, float] = field(default_factory=dict)  # the checkpoint's sampling

    @property
    def vocabulary(self) -> int:
        return self.config.vocabulary

    @cached_property
    def template(self) -> Template:
        return Template(self.text)

    @property
    def text(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ModelError(f"{self.name} has no tokenizer.json, so it takes only token ids")
        return self.tokenizer

    def with_recommended(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """Fill in absent or None options from the checkpoint's recommended sampling. An explicit
        temperature of 0 takes none of them, and stays plain greedy decoding."""
        given = {name: value for name, value in named.items() if value is not None}
        return given if given.get("temperature") == 0 else {**self.recommended, **given}

    def check_generates(self) -> None:
        if not self.config.generates:
            raise ModelError(f"{self.name} is an embedding model, and generates no text")

    def embedding_job(self, text: Any) -> Job:
        if self.config.pooling is None:
            raise ModelError(
                f"{self.name} names no pooling, so it does not embed; use an embedding model, such "
                "as sentence-transformers/all-MiniLM-L6-v2"
            )
        ids = self.ids(self.text.encode_whole(text) if isinstance(text, str) else text, room=0)
        return Job(ids, _NO_SAMPLING, limit=0, embed=True)

    def job(self, prompt: Any, sampling: Sampling) -> Job:
        self.check_generates()
        ids = self.ids(prompt, room=sampling.max_tokens != 0)
        self.check_known(list(sampling.logit_bias), "logit_bias")
        if self.tokenizer is None and (sampling.stop or sampling.json_schema is not None):
            raise ModelError(f"{self.name} has no tokenizer, which stop and json_schema need")
        room = self.context - len(ids)
        limit = room if sampling.max_tokens is None else min(room, int(sampling.max_tokens))
        if suppressed := dict.fromkeys(self.config.suppressed, -100):
            sampling = replace(sampling, logit_bias={**suppressed, **sampling.logit_bias})
        return Job(ids, sampling, limit)

    def scoring_job(self, prompt: Any, answer: Any) -> Job:
        self.check_generates()
        given = answer.tolist() if isinstance(answer, np.ndarray) else answer
        if not _are_ids(given):
            raise InvalidArgument(f"an answer is a list of token ids, not {answer!r:.80}")
        self.check_known(given, "the answer")
        ids = self.ids(prompt, room=0)
        if len(ids) + len(given) > self.context:
            raise ContextExceeded(
                f"the prompt and the answer have {len(ids) + len(given)} tokens, but the context "
                f"is {self.context}; ask for a larger one"
            )
        return Job(ids, _NO_SAMPLING, limit=0, answer=tuple(map(int, given)))

    def ids(self, prompt: Any, room: int) -> list[int]:
        ids = self.text.encode(prompt) if isinstance(prompt, str) else prompt
        ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
        if not _are_ids(ids):
            raise InvalidArgument(
                f"a prompt is a text or a list of token ids, not {prompt!r:.80}; messages go to "
                "chat()"
            )
        if not ids:
            raise InvalidArgument("the prompt is empty; it needs at least one token")
        if len(ids) + room > self.context:
            raise ContextExceeded(
                f"the prompt has {len(ids)} tokens, but the context of {self.context} takes at "
                f"most {self.context - room}; shorten it, or ask for a larger context"
            )
        self.check_known(ids, "the prompt")
        return list(map(int, ids))

    def check_known(self, ids: Sequence[int], where: str) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocabulary:
                raise InvalidArgument(
                    f"in {where}, token id {token} is outside the vocabulary of {self.vocabulary}"
                )


def _are_ids(ids: Any) -> bool:
    is_list = isinstance(ids, list | tuple | range)
    return is_list and all(issubclass(kind, Integral) for kind in set(map(type, ids)))
