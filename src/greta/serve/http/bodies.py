"""The bodies of requests, as clients in any language write them.

Null stands for a field that is absent, and so does an empty list in the place of an object, which
is all that PHP and Lua can write. Unknown fields are ignored, but not one that asks for what cannot
be done.
"""

import json
import secrets
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from greta.llm.engine import Sampling
from greta.llm.engine.job import MAX_ALTERNATIVES
from greta.serve.http.errors import Refusal

_MAX_STOPS, _MAX_STOP_LENGTH = 64, 1024
_MAX_DEPTH = 64  # of a body's nesting

Parsed = TypeVar("Parsed", bound="Body")


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


class _Object(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None and value != []}


class StreamOptions(_Object):
    include_usage: bool = False


class JsonSchema(_Object):
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | None = Field(
        default=None, alias="schema"
    )  # llama.cpp's place for it

    def required(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema is None and self.definition is None:
            raise Refusal(400, "response_format lacks its json_schema", param="response_format")
        given = self.json_schema.definition if self.json_schema else self.definition
        return given or {"type": "object"}


class Body(_Object):
    """What both endpoints take. `model` is not looked at, as a server has one."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=128)
    best_of: int = 0
    max_tokens: int | None = Field(None, ge=-1)  # -1: as many as fit
    max_completion_tokens: int | None = Field(None, ge=-1)
    temperature: float = 1
    top_p: float = 1
    top_k: int = Field(0, ge=-1)
    min_p: float = 0
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: dict[int, float] = {}
    stop: Annotated[
        list[Annotated[str, Field(max_length=_MAX_STOP_LENGTH)] | None], BeforeValidator(_listed)
    ] = Field([], max_length=_MAX_STOPS)
    response_format: ResponseFormat = ResponseFormat()
    echo: bool = False
    ignore_eos: bool = False
    return_token_ids: bool = False

    def sampling(self, **own: Any) -> Sampling:
        if self.best_of > self.n:
            unsupported("best_of", "ask for n answers with logprobs, and compare them")
        limits = (self.max_completion_tokens, self.max_tokens)
        limit = next((limit for limit in limits if limit is not None), -1)
        seed = secrets.randbits(63) if self.seed is None else self.seed
        return Sampling(
            max_tokens=None if limit < 0 else limit,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(0, self.top_k),
            min_p=self.min_p,
            seed=seed - 2**64 if seed >= 2**63 else seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            stop=[stop for stop in self.stop if stop],
            ignore_eos=self.ignore_eos,
            **own,
        )


class CompletionBody(Body):
    prompt: Any
    suffix: str = ""
    logprobs: Annotated[int | None, BeforeValidator(lambda v: None if v is False else v)] = Field(
        None, ge=0, le=MAX_ALTERNATIVES
    )

    def prompts(self) -> list[str | list[int]]:
        def is_one(value: Any) -> bool:
            return isinstance(value, str) or (
                isinstance(value, list) and set(map(type, value)) <= {int}
            )

        if is_one(self.prompt):
            return [self.prompt]
        if isinstance(self.prompt, list) and all(map(is_one, self.prompt)):
            return self.prompt
        raise Refusal(
            400, "prompt must be a text, a list of token ids, or a list of those", param="prompt"
        )


class Function(_Object):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = Field(False, exclude=True)  # It is no part of the prompt.


class Tool(_Object):
    type: Literal["function"] = "function"
    function: Function


class Allowance(_Object):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = []


class AllowedTools(_Object):
    allowed_tools: Allowance


class CalledFunction(_Object):
    name: str
    arguments: Any = ""


class ToolCall(_Object):
    id: str = ""
    function: CalledFunction


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Any], BeforeValidator(_listed)] = []
    refusal: str = ""
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None


class ChatBody(Body):
    messages: list[Message]
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required", "any", ""] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    functions: list[Any] = []
    modalities: list[Literal["text"]] = []
    chat_template_kwargs: dict[str, Any] = {}


def parse(kind: type[Parsed], data: bytes) -> Parsed:
    try:
        document = json.loads(data, parse_constant=_not_a_number)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not valid JSON: {error}", "invalid_json") from None
    if not isinstance(document, dict):
        raise Refusal(400, f"the body must be a JSON object, not {document!r:.80}", "invalid_json")
    check_depth(document)
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
        found = " or empty" if first["type"] == "missing" else f" (it is {first['input']!r:.80})"
        problem = "is missing" if first["type"] == "missing" else f"is wrong: {first['msg']}"
        raise Refusal(400, f"{param} {problem}{found}", param=param) from None


def unsupported(param: str, advice: str) -> NoReturn:
    raise Refusal(400, f"{param} is not supported; {advice}", "unsupported_parameter", param)


def _not_a_number(spelling: str) -> NoReturn:
    raise ValueError(f"{spelling} is no number")


def check_depth(document: object) -> None:
    """Schemas and tools are later walked, copied and pickled by recursion."""
    level: list[Any] = [[document]]
    for _ in range(_MAX_DEPTH + 1):
        groups = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
        if not level:
            return
    raise Refusal(400, f"the body is nested more than {_MAX_DEPTH} deep", "invalid_json")
