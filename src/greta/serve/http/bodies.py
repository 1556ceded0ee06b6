"""Reading the bodies of requests, as clients in any language write them.

Null counts as an absent field. So does an empty list, which is how PHP and Lua write an empty
object. Unknown fields are ignored, except those that would change the answer on another server.
"""

import json
import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, NoReturn, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from greta.llm.engine import Sampling
from greta.llm.prompter import Prompter
from greta.serve.http.errors import Refusal

_MAX_STOPS, _MAX_STOP_LENGTH = 64, 1024
_MAX_BIASES = 16_384
_MAX_DEPTH = 64  # of a body's nesting
_MAX_CONTAINERS = 50_000
_NO_SEED = (None, -1, 2**32 - 1)  # as clients of vLLM and llama.cpp say it
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}

T = TypeVar("T")
Parsed = TypeVar("Parsed", bound="Object")
# For each field: advice, and its neutral values. An empty string or object is always neutral.
Unsupported = Mapping[str, tuple[str, tuple[Any, ...]]]

Listed = Annotated[list[T], BeforeValidator(lambda x: x if isinstance(x, list) else [x])]
Stops = Annotated[
    Listed[Annotated[str, Field(max_length=_MAX_STOP_LENGTH)] | None], Field(max_length=_MAX_STOPS)
]


def refusing(advice: str, *names: str, **idle: Any) -> Unsupported:
    """Fields to refuse: `names` with any value, and `idle` unless they have the given value."""
    values = {name: x if isinstance(x, tuple) else (x,) for name, x in idle.items()}
    return {name: (advice, values.get(name, ())) for name in (*names, *idle)}


class Object(BaseModel):
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        kept = {name: value for name, value in given.items() if value is not None and value != []}
        for name, (advice, idle) in cls.unsupported.items():
            if kept.get(name, "") not in ("", {}, *idle):
                unsupported(name, advice)
        return kept


class Generating(Object):
    """The fields of every generating route. `model` is ignored, as a server has only one."""

    unsupported = {
        **refusing(
            "give a JSON schema as the format of the response",
            *("grammar", "json_schema", "structured_outputs", "structural_tag", "regex", "ebnf"),
            *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        ),
        **refusing(
            "the samplers are temperature, top_k, top_p, min_p and the penalties",
            *("logits_processors", "custom_logit_processor"),
            **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), 1),
            **dict.fromkeys(("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability"), 0),
            **dict.fromkeys(("dynatemp_range", "top_a", "no_repeat_ngram_size"), 0),
            top_n_sigma=(0, -1),
            use_beam_search=False,
        ),
        **refusing(
            "use stop, ignore_eos or logit_bias",
            *("stop_token_ids", "bad_words", "allowed_token_ids"),
            min_tokens=0,
            include_stop_str_in_output=False,
        ),
        **refusing("return_token_ids gives every token", skip_special_tokens=True),
        **refusing("shorten the prompt", "truncate_prompt_tokens"),
        **refusing("use echo with logprobs on /v1/completions", prompt_logprobs=False),
        **refusing("the server runs its model as it is", "lora", "lora_path", "prompt_embeds"),
        **refusing("the server has no moderation model", "moderation"),
    }

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[int, float] = Field({}, max_length=_MAX_BIASES)
    ignore_eos: bool = False

    def sampling(
        self, prompter: Prompter, limit: int | None, stop: Iterable[str | None] = (), **own: Any
    ) -> Sampling:
        """A `limit` of -1 stands for as many tokens as fit."""
        # JavaScript can send a seed back only if it has at most 53 bits.
        seed = secrets.randbits(53) if self.seed is None or self.seed in _NO_SEED else self.seed
        named = self.model_dump(include=set(Generating.model_fields) - {"stream"}) | own
        named |= {
            "max_tokens": None if limit == -1 else limit,
            "top_k": self.top_k and max(0, self.top_k),
            "seed": seed - 2**64 if seed >= 2**63 else seed,
            "stop": list(filter(None, stop)),
        }
        return Sampling.of({"temperature": 1, **prompter.with_recommended(named)})


class Function(Object):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = Field(
        {"type": "object", "properties": {}},
        validation_alias=AliasChoices("parameters", "input_schema"),
    )
    strict: bool = False

    def as_tool(self, **changes: Any) -> dict[str, Any]:
        return {"function": self.model_dump(include=set(Function.model_fields)) | changes}


def prompts_of(given: Any, param: str) -> list[str | list[int]]:
    def is_one(value: Any) -> bool:
        return isinstance(value, str) or (
            isinstance(value, list) and set(map(type, value)) <= {int}
        )

    if is_one(given):
        return [given]
    if isinstance(given, list) and all(map(is_one, given)):
        return given
    problem = f"{param} must be a text, a list of token ids, or a list of those"
    raise Refusal(400, problem, param=param)


def text_of(parts: Iterable[object], param: str, separator: str = "") -> str:
    return separator.join(_text_of(part, param) for part in parts)


def _text_of(part: object, param: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise Refusal(
            400, f"{param} must be a text or a list of parts, not {part!r:.80}", param=param
        )
    kind = str(part.get("type") or "text")
    if kind not in _TEXT_PARTS:
        problem = f"{param} has a part of type {kind:.40}, but the model takes only text"
        raise Refusal(400, problem, "unsupported_content", param)
    if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
        raise Refusal(400, f"{param} has a part of type {kind} without its text", param=param)
    return text


def parse(kind: type[Parsed], data: bytes) -> Parsed:
    try:
        document = json.loads(data, parse_constant=_not_a_number)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not valid JSON: {error}", "invalid_json") from None
    if not isinstance(document, dict):
        raise Refusal(400, f"the body must be a JSON object, not {document!r:.80}", "invalid_json")
    _check_size(document)
    return checked(kind, document)


def checked(kind: type[Parsed], value: object, *place: str | int) -> Parsed:
    """`place` is where the value stands in the body."""
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(str(part) for part in (*place, *first["loc"]) if "[" not in str(part))
        found = " or empty" if first["type"] == "missing" else f" (it is {first['input']!r:.80})"
        problem = "is missing" if first["type"] == "missing" else f"is wrong: {first['msg']}"
        raise Refusal(400, f"{param} {problem}{found}", param=param) from None


def unsupported(param: str, advice: str) -> NoReturn:
    raise Refusal(400, f"{param} is not supported; {advice}", "unsupported_parameter", param)


def _not_a_number(spelling: str) -> NoReturn:
    raise ValueError(f"{spelling} is no number")


def _check_size(document: object) -> None:
    """Limit a body's containers and depth: they are later checked, copied and pickled
    recursively."""
    level: list[Any] = [[document]]
    count = 0
    for _ in range(_MAX_DEPTH + 1):
        groups = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
        if not level:
            return
        if (count := count + len(level)) > _MAX_CONTAINERS:
            problem = f"the body has more than {_MAX_CONTAINERS:,} objects and lists; send less"
            raise Refusal(400, problem, "request_too_large")
    raise Refusal(400, f"the body is nested more than {_MAX_DEPTH} deep", "invalid_json")
