"""What OpenAI's two APIs of completions share: an answer is a list of choices."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any, Literal

from pydantic import AliasChoices, Field

from greta.llm.engine import Job, Sampling, Update
from greta.llm.prompter import Prompter
from greta.llm.tokenizer import Tokenizer
from greta.serve.http.bodies import Generating, Object, Stops, unsupported
from greta.serve.http.errors import Refusal
from greta.serve.http.task import Json, Task, event, new_id

IMPOSSIBLE = -9999.0  # JSON has no infinity.
_DONE = b"data: [DONE]\n\n"


class StreamOptions(Object):
    include_usage: bool = False


class JsonSchema(Object):
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    # llama.cpp and the Responses API put the schema here.
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    def required(self, param: str) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema is None and self.definition is None:
            raise Refusal(400, f"{param} lacks its json_schema", param=param)
        given = self.json_schema.definition if self.json_schema else self.definition
        return given or {"type": "object"}


class ChoicesBody(Generating):
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=128)
    best_of: int = 0
    max_tokens: int | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict"),
    )
    stop: Stops = []
    response_format: ResponseFormat = ResponseFormat()
    return_token_ids: bool = False

    def sampling_of_choices(self, prompter: Prompter, **own: Any) -> Sampling:
        if self.best_of > self.n:
            unsupported("best_of", "ask for n answers with logprobs, and compare them")
        schema = self.response_format.required("response_format")
        return self.sampling(prompter, self.max_tokens, self.stop, json_schema=schema, **own)


class Choice(ABC):
    """A job's updates, as an entry of `choices`."""

    def __init__(self, job: Job, tokenizer: Tokenizer | None) -> None:
        self.job, self._tokenizer = job, tokenizer

    @abstractmethod
    def pieces(self, update: Update) -> list[Json]:
        """For a stream: an entry for each chunk that is due."""

    @abstractmethod
    def whole(self, update: Update) -> Json:
        """For a response that is not streamed: the entry, from all updates joined."""

    def _spell(self, token: int) -> tuple[str, bytes]:
        data = self._tokenizer.token_bytes(token) if self._tokenizer else b""
        try:
            return data.decode() or f"token_id:{token}", data
        except UnicodeDecodeError:  # a part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


class Choices(Task):
    """`kind` is OpenAI's name for the answer, or for a chunk of it. `prefix` begins its id."""

    def __init__(
        self,
        body: ChoicesBody,
        choices: Sequence[Choice],
        kind: str,
        prefix: str,
        today: date | None = None,
    ) -> None:
        super().__init__([choice.job for choice in choices], body.stream, today)
        self._body, self._choices = body, choices
        self._own = {"id": new_id(prefix), "object": kind, "created": self.created}

    def whole(self, updates: Sequence[Sequence[Update]]) -> Json:
        choices = [
            self._entry(index, self._choices[index].whole(update), update.tokens)
            for index, update in enumerate(map(Update.joined, updates))
        ]
        return {**self._own, **self.provenance, "choices": choices, "usage": self._usage()}

    def events(self, index: int, updates: Sequence[Update]) -> Iterator[bytes]:
        update = Update.joined(updates)
        pieces = self._choices[index].pieces(update)
        if not pieces and update.tokens and self._body.return_token_ids:
            pieces = [{"delta": {}, "logprobs": None, "finish_reason": None}]
        for place, piece in enumerate(pieces):
            yield self._chunk([self._entry(index, piece, () if place else update.tokens)], None)

    def closing(self) -> list[bytes]:
        with_usage = self._body.stream_options.include_usage
        return [self._chunk([], self._usage()), _DONE] if with_usage else [_DONE]

    def failure(self, refusal: Refusal) -> list[bytes]:
        return [event(refusal.body()), _DONE]

    def _chunk(self, choices: list[Json], usage: Json | None) -> bytes:
        counts = {"usage": usage} if self._body.stream_options.include_usage else {}
        return event({**self._own, **self.provenance, "choices": choices, **counts})

    def _entry(self, index: int, choice: Json, tokens: Sequence[int]) -> Json:
        ids = {"token_ids": list(tokens)} if self._body.return_token_ids else {}
        return {"index": index, **choice, **ids}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated,
            "total_tokens": self.prompt_tokens + self.generated,
        }
