"""Which tokens keep an answer within a JSON schema. llguidance does the parsing."""

import json
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from greta.dtypes import Array
from greta.errors import InvalidArgument, ModelError, Unsupported
from greta.llm.engine.job import Job
from greta.llm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Given the choice, a small model fills its whole answer with white space.
_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}

# Free text, until it has named a function as a call does. The rest of that call is then forced.
_FREE = "start: (TEXT control | {calls})* TEXT\nTEXT: /(?s:.*)/\ncontrol: {controls}\n"
_CALL = r"""
call{i}: named{i} /,\s{{0,20}}"(arguments|parameters)": ?/ %json {schema} /\s{{0,20}}\}}/
named{i}[lazy]: TEXT /"name"\s*:\s*/ {name}
"""


class Grammar:
    """One answer's progress through a schema."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher
        self._check()

    def allowed(self) -> Array:
        """The next token's mask, 32 tokens a word."""
        mask = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(mask, np.int32)

    def push(self, token: int) -> bool:
        """Whether nothing can follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise InvalidArgument(f"the JSON schema cannot be enforced: {reason:.500}")


class Grammars:
    """A model's vocabulary, indexed for parsing."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, stop_tokens: Collection[int]) -> None:
        try:
            import llguidance
        except ImportError:
            raise Unsupported(
                "a JSON schema needs llguidance; install greta with its extra `serve`"
            ) from None
        self._library, self._stop_tokens = llguidance, stop_tokens
        try:
            self._vocabulary = llguidance.LLTokenizer(
                tokenizer.definition, n_vocab=vocabulary, eos_token=sorted(stop_tokens) or None
            )
        except ValueError as error:
            raise ModelError(f"llguidance cannot use the model's tokenizer: {error}") from None

    def start(self, job: Job) -> Grammar:
        matcher, limits = (
            self._library.LLMatcher,
            self._library.LLParserLimits(verbose_errors=False),
        )
        try:
            if (schema := job.sampling.json_schema) is None:
                source = self._with_calls(job.calls)
            else:
                source = matcher.grammar_from_json_schema(dict(schema), defaults=_LAYOUT)
        except ValueError as error:
            raise InvalidArgument(f"the JSON schema is malformed: {error}") from None
        return Grammar(matcher(self._vocabulary, source, log_level=0, limits=limits))

    def _with_calls(self, schemas: Mapping[str, Any]) -> str:
        rules = [
            _CALL.format(
                i=i,
                name=json.dumps(json.dumps(name, ensure_ascii=False), ensure_ascii=False),
                schema=json.dumps({**schema, "x-guidance": _LAYOUT}),
            )
            for i, (name, schema) in enumerate(schemas.items())
        ]
        calls = " | ".join(f"call{i}" for i in range(len(rules)))
        return _FREE.format(calls=calls, controls=self._controls) + "".join(rules)

    @cached_property
    def _controls(self) -> str:
        """No text matches a control token, so free text has to list those that may stand in it."""
        ids = filter(self._vocabulary.is_special_token, range(self._vocabulary.vocab_size))
        listed = ",".join(str(id) for id in ids if id not in self._stop_tokens)
        return f"<[{listed}]>" if listed else '""'
