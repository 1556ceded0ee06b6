"""The settings of one answer: everything in its job, besides the prompt, that a replay needs.

An unknown setting is refused, so one that is added here is never misread by an earlier release.
"""

import json
from collections.abc import Mapping
from typing import Any

from greta.errors import InvalidArgument
from greta.intents import Sample
from greta.llm.dialects import AnswerFormat, Dialect, Function
from greta.llm.dialects.forms import Span
from greta.llm.engine import Job, Sampling
from greta.llm.engine.job import check_range
from greta.llm.receipts.value import Value

_DRAW = {"temperature": float, "top_k": int, "top_p": float, "min_p": float, "seed": int}
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}  # if absent
_FLAGS = ("forced", "parallel", "may_reason", "continues")  # of a format
_EXACT = 2**53  # jq and JavaScript round larger numbers, so those are written as strings.

OF_VERSION_1 = frozenset({*_DRAW, "repetition_penalty"})
OF_VERSION_2 = OF_VERSION_1 | {
    *(*_PENALTIES, "choice", "logit_bias", "json_schema", "format"),
    *("stop", "ignore_eos", "top_logprobs", "answer"),
}


def of(job: Job) -> dict[str, Any]:
    """The job's settings, copied as JSON. Those that cannot change a bit are left out."""
    s, format = job.sampling, job.format
    found: dict[str, Any] = {name: kind(getattr(s, name)) for name, kind in _DRAW.items()}
    if abs(found["seed"]) >= _EXACT:
        found["seed"] = str(found["seed"])
    for name, neutral in _PENALTIES.items():
        if getattr(s, name) != neutral:
            found[name] = float(getattr(s, name))
    if job.choice and s.temperature:
        found["choice"] = job.choice
    if s.logit_bias:
        found["logit_bias"] = {str(int(token)): float(bias) for token, bias in s.logit_bias.items()}
    if s.json_schema is not None:
        found["json_schema"] = _spelt(s.json_schema)
    if format and (format.has_grammar or format.reasoning_limit is not None):
        found["format"] = _of_format(format)
    # Stops usually only end the answer. But they hold back text, which a reasoning limit reads.
    if format and format.reasoning_limit is not None:
        found |= {"stop": list(s.stop), "ignore_eos": bool(s.ignore_eos)}
    if s.prompt_logprobs and s.top_logprobs:
        found["top_logprobs"] = int(s.top_logprobs)
    if job.answer:
        found["answer"] = list(job.answer)
    return found


def draw_alike(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two settings sample alike. Greedy decoding ignores the seed and the filters."""
    idle = () if one["temperature"] else _DRAW.keys() - {"temperature"}
    return all(one.get(name) == other.get(name) for name in {*one, *other} if name not in idle)


def read(settings: Value) -> Job:
    """A job without its prompt, and without its format's dialect, which comes from the model."""
    options: dict[str, Any] = {
        name: settings[name].whole() if kind is int else settings[name].number()
        for name, kind in _DRAW.items()
    }
    options["ignore_eos"] = True  # The steps say where the answer ends.
    options["stop"] = [stop.characters() for stop in settings["stop"].optional_items()]
    readers = {
        **dict.fromkeys(_PENALTIES, Value.number),
        "logit_bias": _biases,
        "json_schema": Value.schema,
        "ignore_eos": Value.flag,
        "top_logprobs": Value.whole,
    }
    options |= {name: of(settings[name]) for name, of in readers.items() if settings[name].given}
    choice = settings["choice"].whole() if settings["choice"].given else 0
    format = _format(settings["format"]) if settings["format"].given else None
    answer = tuple(token.whole() for token in settings["answer"].optional_items())
    try:
        Sample(vocabulary=1).check_setting("choice", choice)
        if format and format.reasoning_limit is not None:
            check_range("reasoning_limit", format.reasoning_limit, 1, whole=True)
        return Job([], Sampling(**options), 0, choice, format, answer=answer)
    except InvalidArgument as error:
        raise InvalidArgument(
            f"{settings.path} has a wrong setting in {settings.place}: {error}"
        ) from None


def _spelt(schema: Mapping[str, Any]) -> str:
    """The schema as a string: its key order affects the tokens, and JSON tools may sort keys."""
    try:
        return json.dumps({**schema})
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"a receipt can hold only a schema that is JSON: {error}") from None


def _of_format(format: AnswerFormat) -> dict[str, Any]:
    return {
        "functions": [
            {"name": name, "parameters": _spelt(function.parameters), "strict": function.strict}
            for name, function in format.functions.items()
        ],
        "schema": None if format.schema is None else _spelt(format.schema),
        "opened": format.opened and format.opened._asdict(),
        "reasoning_limit": format.reasoning_limit,
        **{name: bool(getattr(format, name)) for name in _FLAGS},
    }


def _format(format: Value) -> AnswerFormat:
    format.refuse_others({"functions", "schema", "opened", "reasoning_limit", *_FLAGS})
    schema, opened, limit = format["schema"], format["opened"], format["reasoning_limit"]
    return AnswerFormat(
        Dialect(),
        dict(map(_function, format["functions"].optional_items())),
        schema=schema.schema() if schema.given else None,
        opened=Span(opened["open"].text(), opened["close"].text()) if opened.given else None,
        reasoning_limit=limit.whole() if limit.given else None,
        **{name: format[name].flag() for name in _FLAGS},
    )


def _function(function: Value) -> tuple[str, Function]:
    function.refuse_others({"name", "parameters", "strict"})
    parameters, strict = function["parameters"].schema(), function["strict"].flag()
    return function["name"].characters(), Function(parameters, strict)


def _biases(biases: Value) -> dict[int, float]:
    return {
        Value(biases.path, f"a key of {biases.place}", token).whole(): bias.number()
        for token, bias in biases.entries().items()
    }
