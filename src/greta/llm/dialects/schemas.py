"""Inspects and normalises a client's JSON schema."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from greta.errors import InvalidArgument
from greta.llm.dialects.forms import Schema

TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}
_MOST_BRANCHES = 256  # References may form a cycle, or double at each step.
_MOST_CONTAINERS = 8192  # It bounds the depth of llguidance's recursion, through any references.
_MOST_CHARACTERS = 1 << 19
_LONGEST_PATTERN = 2048
_EXACT = 2**53
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_DATA = {"const", "enum", "default", "examples", "required", "x-guidance"}
_NAMING_MORE = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas", "minProperties"}


def tidied(schema: Any) -> Any:
    """An equivalent schema that llguidance reads correctly, even when nested in another."""
    for what, size, most in (
        ("characters", len(str(schema)), _MOST_CHARACTERS),
        ("objects and lists", _containers(schema), _MOST_CONTAINERS),
    ):
        if size > most:
            raise InvalidArgument(
                f"the JSON schema has {size:,} {what}, over the limit of {most:,}"
            )
    return mapped(schema, _tidy)


def mapped(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Apply `change` to every subschema, but not to constants or property names, which are data."""
    if isinstance(schema, list):
        return [mapped(item, change) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    changed = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            changed[key] = {name: mapped(inner, change) for name, inner in value.items()}
        elif key not in _DATA:
            changed[key] = mapped(value, change)
    return change(changed)


def _tidy(schema: dict[str, Any]) -> dict[str, Any]:
    for key in ("$id", "$schema"):
        schema.pop(key, None)
    if schema.get("properties") == []:  # PHP's and Lua's empty object
        schema["properties"] = {}
    if len(pattern := str(schema.get("pattern", ""))) > _LONGEST_PATTERN:
        raise InvalidArgument(
            f"the JSON schema has a pattern of {len(pattern):,} characters, over the limit of "
            f"{_LONGEST_PATTERN:,}"
        )
    # llguidance holds numbers as float64, so a bound that is looser than 2^53 is clamped.
    for key, sign in _BOUNDS.items():
        if isinstance(bound := schema.get(key), int | float) and sign * bound > _EXACT:
            schema[key] = sign * _EXACT
    for key in (*_BOUNDS, "const", "enum", "multipleOf"):
        if (number := next(_inexact(schema.get(key)), None)) is not None:
            raise InvalidArgument(
                f"the JSON schema cannot be enforced: {key} has {number!s:.80}, and whole numbers "
                "are exact only up to 2^53; make it a string"
            )
    return schema


def _inexact(value: Any) -> Iterator[int | float]:
    if isinstance(value, int | float) and abs(value) > _EXACT:
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _inexact(item)


def _containers(value: Any) -> int:
    if not isinstance(value, list | Mapping):
        return 0
    return 1 + sum(map(_containers, value.values() if isinstance(value, Mapping) else value))


def of_arguments(parameters: Schema) -> dict[str, Any]:
    """The schema of a call's arguments. It forbids extra ones if `properties` lists them all."""
    listed = parameters.get("required")
    required = set(map(str, listed)) if isinstance(listed, list) else set()
    whole = "properties" in parameters and not parameters.keys() & _NAMING_MORE
    whole = whole and required <= properties(parameters).keys()
    closed = {"additionalProperties": False} if whole else {}
    return dict(tidied({"type": "object", **closed, **parameters}))


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The alternatives of which a value must match one, each with at most one type and no $ref."""
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return
        if not isinstance(one := waiting.pop(), dict):
            yield from [] if one is False else [{}]
            continue
        key = next((k for k in ("$ref", "anyOf", "oneOf", "type") if _forks(k, one.get(k))), None)
        if key is None:
            yield one
            continue
        rest = {name: value for name, value in one.items() if name != key}
        if key == "$ref":
            options = [_target(one[key], root)]
        else:
            options = [{"type": name} for name in one[key]] if key == "type" else one[key]
        waiting += [rest | x if isinstance(x, dict) else x and rest for x in reversed(options)]
    yield {}


def types_of(schema: Any, root: Schema) -> set[str]:
    found: set[str] = set()
    for branch in branches(schema, root):
        if (values := choices(branch)) is not None:
            found |= {TYPES[type(value)] for value in values}
        else:
            found |= {str(branch["type"])} if "type" in branch else set(TYPES.values())
    return found | {"integer", "number"} if found & {"integer", "number"} else found


def choices(schema: Schema) -> list[Any] | None:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def properties(schema: Schema) -> Schema:
    return given if isinstance(given := schema.get("properties"), dict) else {}


def _forks(key: str, value: Any) -> bool:
    return isinstance(value, str if key == "$ref" else list)


def _target(reference: str, root: Schema) -> Any:
    """Resolve a $ref. One that cannot be resolved allows any value."""
    found: Any = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found if found is not None and reference.startswith("#") else {}
