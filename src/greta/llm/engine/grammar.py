"""Constrained decoding: token masks for a JSON schema or an answer format, from llguidance."""

import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from greta import forking
from greta.dtypes import Array
from greta.errors import InvalidArgument, ModelError, Unsupported
from greta.llm.dialects.grammar import lark
from greta.llm.dialects.schemas import tidied
from greta.llm.dialects.values import LAYOUT
from greta.llm.engine.job import Job
from greta.llm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 128 << 20  # llguidance follows a schema's references by recursion.
_guard = forking.Guard()


class Grammar:
    """One answer's progress through a schema."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher
        self._check()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def allowed(self) -> Array:
        """The bitmask of tokens that may come next, with 32 tokens in each word."""
        mask = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(mask, np.int32)

    def push(self, token: int) -> bool:
        """Consume a token, and return whether the grammar is complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unenforceable(self._matcher.get_error())


def _unenforceable(report: str) -> InvalidArgument:
    """For a bad regex, llguidance gives the pattern and the cause after its first line."""
    first, *later = report.strip().splitlines()
    causes = takewhile(bool, later) if "regex parse error" in first else ()
    reason = " ".join([first, *filter(None, (line.strip(" ^") for line in causes))])
    return InvalidArgument(f"the JSON schema cannot be enforced: {reason:.500}")


class Grammars:
    """Compiles grammars against a model's vocabulary, which is indexed once."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, stop_tokens: Collection[int]) -> None:
        try:
            import llguidance
        except ImportError:
            raise Unsupported(
                "a JSON schema needs llguidance; install greta with its extra `serve`"
            ) from None
        self._library, self._tokenizer, self._stop_tokens = llguidance, tokenizer, stop_tokens
        self._limits = llguidance.LLParserLimits(verbose_errors=False)
        self._with_marks = cache(self._index)
        self._size, stops = vocabulary, sorted(token for token in stop_tokens if token < vocabulary)
        try:  # The tokenizer may have more tokens than the model, or fewer.
            self._vocabulary = llguidance.LLTokenizer(
                tokenizer.definition, max(vocabulary, tokenizer.size), stops or None
            )
        except ValueError as error:
            raise ModelError(f"llguidance cannot use the model's tokenizer: {error}") from None

    def start(self, job: Job) -> Grammar:
        with ThreadPoolExecutor(1) as thread:
            with _guard.lock:  # The size of new threads' stacks is a setting of the whole process.
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = thread.submit(self._compile, job)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, job: Job) -> Grammar:
        matcher = self._library.LLMatcher
        vocabulary, controls = self._with_marks(job.format.marks if job.format else "")
        if job.format and job.format.has_grammar:
            source = lark(job.format, controls, self._check)
        else:
            schema = tidied(job.sampling.json_schema)
            try:
                source = matcher.grammar_from_json_schema(schema, LAYOUT)
            except ValueError as error:
                raise InvalidArgument(f"the JSON schema is malformed: {error}") from None
        grammar = Grammar(matcher(vocabulary, source, log_level=0, limits=self._limits))
        grammar.allowed()  # The first mask can take a second, so compute it outside any step.
        return grammar

    def _check(self, source: str) -> None:
        matcher = self._library.LLMatcher
        failed, reports = matcher.validate_grammar_with_warnings(source, limits=self._limits)
        if failed:
            raise _unenforceable(reports[0])

    def _index(self, marks: str) -> "tuple[LLTokenizer, str | None]":
        """A vocabulary in which the control tokens of `marks` match as text, and a Lark expression
        for the other control tokens, which may occur in free text."""
        spelt = _Spelt(self._tokenizer, self._vocabulary, self._size, marks, self._stop_tokens)
        vocabulary = self._library.LLTokenizer(
            self._library.TokenizerWrapper(spelt), eos_token=self._vocabulary.eos_tokens
        )
        free = [str(id) for id in spelt.special_token_ids if id not in self._stop_tokens]
        return vocabulary, f"<[{','.join(free)}]>" if free else None


class _Spelt:
    """A tokenizer for llguidance's `TokenizerWrapper`. If llguidance read tokenizer.json itself, no
    text in a grammar would match a control token such as `</think>`."""

    bos_token_id = None

    def __init__(
        self,
        tokenizer: Tokenizer,
        plain: "LLTokenizer",
        size: int,
        marks: str,
        stops: Collection[int],
    ) -> None:
        self._tokenizer, self._plain, self.eos_token_id = tokenizer, plain, plain.eos_token
        self.tokens = [tokenizer.token_bytes(id) for id in range(size)]
        self._silent = {*tokenizer.controls} - tokenizer.controls_in(marks) | {*stops}
        self.special_token_ids = [
            id for id, data in enumerate(self.tokens) if id in self._silent or not data
        ]
        for id in self.special_token_ids:
            self.tokens[id] = self.tokens[id] or b"<[%d]>" % id

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize text that the grammar forces. A special token in the result, or a token that the
        model lacks, is replaced by the tokens of its characters."""
        ids: list[int] = []
        for id in self._plain.tokenize_bytes(data):
            if id in self._silent or id >= len(self.tokens):
                letters = self._tokenizer.token_bytes(id).decode(errors="replace")
                ids += (part for letter in letters for part in self._plain.greedy_tokenize(letter))
            else:
                ids.append(id)
        return ids
