"""Which tokens keep an answer within a JSON schema. llguidance does the parsing."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from greta.dtypes import Array
from greta.errors import InvalidArgument, ModelError, Unsupported
from greta.llm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Given the choice, a small model fills its whole answer with white space.
_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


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
        self._library = llguidance
        try:
            self._vocabulary = llguidance.LLTokenizer(
                tokenizer.definition, n_vocab=vocabulary, eos_token=sorted(stop_tokens) or None
            )
        except ValueError as error:
            raise ModelError(f"llguidance cannot use the model's tokenizer: {error}") from None

    def start(self, schema: Mapping[str, Any]) -> Grammar:
        matcher, limits = (
            self._library.LLMatcher,
            self._library.LLParserLimits(verbose_errors=False),
        )
        try:
            source = matcher.grammar_from_json_schema(dict(schema), defaults=_LAYOUT)
        except ValueError as error:
            raise InvalidArgument(f"the JSON schema is malformed: {error}") from None
        return Grammar(matcher(self._vocabulary, source, log_level=0, limits=limits))
