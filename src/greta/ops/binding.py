"""Binds a call's arguments to an intent's operands, and checks where the call may write."""

from itertools import combinations
from typing import Any

from greta.errors import InvalidArgument
from greta.intents import Intent
from greta.intents.base import Result
from greta.intents.formats import Packed
from greta.runtime import internal
from greta.runtime.device import Device
from greta.runtime.layout import repeats
from greta.runtime.tensor import Tensor


def bind(intent: Intent, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    names, required = intent.operands, intent.required
    given = dict(zip(names, positional, strict=False), **named)
    operands = {name: value for name, value in given.items() if value is not None}
    each_once = len(given) == len(positional) + len(named)
    if not (each_once and set(names[:required]) <= set(operands) <= set(names)):
        optional = f", and optionally {', '.join(names[required:])}" * (required < len(names))
        raise InvalidArgument(
            f"{type(intent).__name__} takes {', '.join(names[:required])}{optional}, once each; "
            f"got {', '.join(operands)}"
        )
    return operands


def check_devices(
    intent: Intent, on: Device, operands: dict[str, Any], outs: tuple[Tensor, ...]
) -> None:
    for name, value in (*operands.items(), *(("out", x) for x in outs)):
        if isinstance(value, Tensor | Packed) and value.device is not on:
            raise intent._fail(
                f"{name} is on another device, {value.device!r}, than "
                f"{on!r}; move it with device.tensor(x.numpy())"
            )


def check_writes(intent: Intent, operands: dict[str, Any], outs: tuple[Tensor, ...]) -> None:
    """Two writes to one place, or a write to what is still being read, would be a race."""
    tensors = [
        (name, x)
        for name, x in (*operands.items(), *(("out", x) for x in outs))
        if isinstance(x, Tensor)
    ]
    for (_, x), (_, y) in combinations((each for each in tensors if each[0] == "out"), 2):
        if internal.span(x).overlaps(internal.span(y)):
            raise intent._fail("the tensors of out overlap")
    for name, x in tensors:
        written = name in intent.written
        varies = written or (name == "out" and not intent.uniform)
        if varies and repeats(x.shape, x.strides):
            raise intent._fail(
                f"elements of {name} share their memory, as its strides are "
                f"{x.strides}; give it a tensor of its own"
            )
        for other, y in tensors if written else ():
            if other not in intent.written and internal.span(x).overlaps(internal.span(y)):
                raise intent._fail(f"{name} is written, so it cannot overlap {other}")


def check_outs(intent: Intent, outs: tuple[Tensor, ...], results: tuple[Result, ...]) -> None:
    if len(outs) != len(results):
        raise intent._fail(f"out has {len(outs)} tensors, but must have {len(results)}")
    for out, result in zip(outs, results, strict=True):
        shape = (...,) if result.shape is None else result.shape
        intent._tensor("out", out, shape, result.allowed)


def writable(intent: Intent, out: Tensor, operands: dict[str, Any]) -> bool:
    """Whether the kernel can write `out` directly, without clobbering an input."""
    span = internal.span(out)
    if not (intent.any_strides or out.permute(intent.order_of(out.ndim)).is_contiguous()):
        return False
    return not any(
        isinstance(x, Tensor)
        and internal.span(x).overlaps(span)
        and not (
            name in intent.in_place
            and (internal.span(x), x.shape, x.strides, x.dtype)
            == (span, out.shape, out.strides, out.dtype)
        )
        for name, x in operands.items()
    )
