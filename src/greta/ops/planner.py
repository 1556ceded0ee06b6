"""From an intent to the kernel that serves it on a device."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from importlib import import_module
from typing import Any

from greta import telemetry
from greta.errors import InvalidArgument, Unsupported
from greta.intents import Elementwise, Intent
from greta.intents.base import Result
from greta.intents.formats import Packed
from greta.kernels import composed
from greta.kernels.table import Encoder, Family, Kernel
from greta.ops import replay
from greta.runtime.device import Device, device
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

_FAMILIES = {"cpu": "cpu", "vulkan": "slang", "cuda": "triton", "rocm": "triton"}

# Each is shown a call's plan, operands and result, once the call is queued.
observers: list[Callable[["Plan", dict[str, Any], Tensor], None]] = []


def family(on: Device) -> Family:
    return _family(_FAMILIES[on.kind])


@cache
def _family(name: str) -> Family:
    """A process imports only those that it uses."""
    found: Family = import_module(f"greta.kernels.{name}").FAMILY
    return found


def plan(intent: Intent, on: Device | str = "auto") -> "Plan":
    """The first kernel of the device's table that has no objection to the intent."""
    if not isinstance(intent, Intent):
        raise InvalidArgument(f"plan() takes an intent such as greta.GEMM(...), not {intent!r}")
    on = device(on)
    if known := on._plans.get(intent):
        return known  # type: ignore[no-any-return]
    passed_over, numerics = [], getattr(intent, "numerics", "invariant")
    for kernel in (*family(on).kernels, *composed.KERNELS):
        if not isinstance(intent, kernel.serves) or kernel.numerics != numerics:
            continue
        if objection := kernel.objection(intent, on._info):
            passed_over.append(f"{kernel.path} ({kernel.method.partition(';')[0]}): {objection}")
            continue
        chosen = on._plans[intent] = Plan(intent, on, kernel, tuple(passed_over))
        telemetry.emit("plan.made", intent=intent, device=on.id, path=kernel.path)
        return chosen
    reasons = "; ".join(passed_over) or f'numerics="{numerics}" does not cover this op there'
    raise Unsupported(f"{on.id} has no kernel for {intent}: {reasons}")


@dataclass(frozen=True, repr=False)
class Plan:
    """An intent bound to a device and a kernel. Call it with the intent's operands."""

    intent: Intent
    device: Device
    _kernel: Kernel
    _passed_over: tuple[str, ...]
    _replays: replay.Replays = field(default_factory=replay.Replays, init=False, compare=False)

    @property
    def path(self) -> str:
        """One of "matrix", "vector", "fused vector" and "composed"."""
        return self._kernel.path

    def explain(self) -> str:
        """Which path was taken, in which types, and why each better one was not."""
        values = ((field.name, getattr(self.intent, field.name)) for field in fields(self.intent))
        settings = ", ".join(
            f"{name}={'+'.join(value) if name.endswith('format') else value}"
            for name, value in values
            if value is not None and name != "frequencies"
        )
        details = self._kernel.details(self.intent, self.device._info)
        lines = [
            f"{type(self.intent).__name__}({settings}) on {self.device.id}",
            f"  path: {self.path} ({'; '.join(filter(None, (self._kernel.method, details)))})",
            *(f"  not {reason}" for reason in self._passed_over),
        ]
        if not self._passed_over:
            lines.append("  why: it is this back end's first choice, and nothing speaks against it")
        for part in self._kernel.parts(self.intent):
            lines.append(textwrap.indent(plan(part, self.device).explain(), "  "))
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Plan({type(self.intent).__name__}, {self.path}, {self.device.id})"

    def __call__(
        self,
        *positional: Any,
        out: Tensor | None = None,
        stream: Stream | None = None,
        **named: Any,
    ) -> Tensor:
        stream, call = self.device._stream(None) if stream is None else stream, None
        if isinstance(stream, Stream) and stream._submits_to(self.device) and not observers:
            call = replay.describe(named, (*positional, *named.values()), out)
        if call and (repeated := self._replays.repeat(call, stream)) is not None:
            return repeated

        operands = self._bind(positional, named)
        for name, value in {**operands, "out": out}.items():
            if isinstance(value, Tensor | Packed) and value.device is not self.device:
                raise InvalidArgument(
                    f"{self._name}: {name} is on another device, {value.device!r}, than "
                    f"{self.device!r}; move it with device.tensor(x.numpy())"
                )
        work = _Encoder(self.device._stream(stream))
        result = self._encode(work, out, operands)
        work.submit()
        if call:
            self._replays.keep(call, work, result)
        for observe in observers:
            observe(self, operands, result)
        return result

    @property
    def _name(self) -> str:
        return type(self.intent).__name__

    def _bind(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        names, required = self.intent.operands, self.intent.required
        given = dict(zip(names, positional, strict=False), **named)
        operands = {name: value for name, value in given.items() if value is not None}
        if len(given) != len(positional) + len(named) or not set(names[:required]) <= set(
            operands
        ) <= set(names):
            optional = f", and optionally {', '.join(names[required:])}" * (required < len(names))
            raise InvalidArgument(
                f"{self._name} takes {', '.join(names[:required])}{optional}, once each; got "
                f"{', '.join(operands)}"
            )
        return operands

    def _encode(self, work: Encoder, out: Tensor | None, operands: dict[str, Any]) -> Tensor:
        intent = self.intent
        result = intent.result(**operands)
        accumulates = intent.reads_out(**operands)
        if out is None:
            if accumulates or result.shape is None:
                raise InvalidArgument(f"{self._name}: this call works on `out`, so it needs one")
            target = out = self._allocate(work, result.shape, result.dtype)
        else:
            self._check_out(out, result)
            target = (
                out if self._writable(out, operands) else self._allocate(work, out.shape, out.dtype)
            )

        copy = Elementwise(operation="copy", dtype=out.dtype) if target is not out else None
        if copy and accumulates:
            work.run(copy, target, a=out)
        if out.size:
            self._kernel.encode(work, intent, target, **operands)
        if copy:
            work.run(copy, out, a=target)
        return out

    def _check_out(self, out: Tensor, result: Result) -> None:
        self.intent._tensor(
            "out", out, (...,) if result.shape is None else result.shape, result.allowed
        )

    def _allocate(self, work: Encoder, shape: tuple[int, ...], dtype: Any) -> Tensor:
        if (order := self.intent.out_order) is None:
            return work.empty(shape, dtype)
        stored = work.empty(tuple(shape[axis] for axis in order), dtype)
        return stored.permute([order.index(axis) for axis in range(len(order))])

    def _writable(self, out: Tensor, operands: dict[str, Any]) -> bool:
        """Whether the kernel can write `out` directly, and would not spoil an input by it."""
        intent, span = self.intent, out._span()
        stored = out if intent.out_order is None else out.permute(intent.out_order)
        if not (intent.any_strides or stored.is_contiguous()):
            return False
        return not any(
            isinstance(x, Tensor)
            and x._span().overlaps(span)
            and not (
                name in intent.in_place
                and (x._span(), x.shape, x.strides, x.dtype)
                == (span, out.shape, out.strides, out.dtype)
            )
            for name, x in operands.items()
        )


class _Encoder(Encoder):
    def run(self, intent: Intent, out: Tensor | None = None, **operands: Any) -> Tensor:
        given = {name: value for name, value in operands.items() if value is not None}
        return plan(intent, self.device)._encode(self, out, given)
