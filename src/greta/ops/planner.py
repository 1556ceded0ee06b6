"""From an intent to the kernel that serves it on a device."""

from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, overload

from greta import dtypes, telemetry
from greta.errors import InvalidArgument, Unsupported
from greta.intents import Intent, Stage, forms
from greta.intents.elementwise import copy_as
from greta.intents.forms import Form, Staged
from greta.kernels import composed
from greta.kernels.table import Encoder, Kernel, KernelFamily
from greta.ops import binding, replay
from greta.ops.explain import Explanation, Objection
from greta.runtime import internal
from greta.runtime.device import Device, device
from greta.runtime.layout import Shape
from greta.runtime.recording import Outline
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

_FAMILIES = {"cpu": "cpu", "vulkan": "slang", "cuda": "triton", "rocm": "triton"}


def family(on: Device) -> KernelFamily:
    return _family(_FAMILIES[on.kind])


@cache
def _family(name: str) -> KernelFamily:
    """Imported lazily, so that a process loads only the kernel families that it uses."""
    found: KernelFamily = import_module(f"greta.kernels.{name}").FAMILY
    return found


def plan(intent: Intent, on: Device | str = "auto") -> "Plan":
    """A plan with the first kernel in the device's table that supports the intent."""
    if not isinstance(intent, Intent):
        raise InvalidArgument(f"plan() takes an intent such as greta.GEMM(...), not {intent!r}")
    on = device(on)
    if known := on._plans.get(intent):
        return known  # type: ignore[no-any-return]
    passed_over, numerics = [], getattr(intent, "numerics", "invariant")
    for kernel in (*family(on).kernels, *composed.KERNELS):
        if not isinstance(intent, kernel.serves) or kernel.numerics != numerics:
            continue
        if reason := kernel.objection(intent, internal.info(on)):
            passed_over.append(Objection(kernel, reason))
            continue
        chosen = on._plans[intent] = Plan(intent, on, kernel, tuple(passed_over))
        telemetry.emit("plan.made", intent=intent, device=on.id, path=kernel.path)
        return chosen
    reasons = (
        "; ".join(map(str, passed_over)) or f'numerics="{numerics}" does not cover this op there'
    )
    raise Unsupported(f"{on.id} has no kernel for {intent}: {reasons}")


def explanation(intent: Intent, on: Device) -> Explanation:
    chosen, info = plan(intent, on), internal.info(on)
    kernel, operands = chosen._kernel, chosen._kernel.operands(intent, info)
    offered = (v for v in kernel.variants if any(v.offered(format, info) for format in operands))
    return Explanation(
        intent=intent,
        device=on.id,
        kernel=kernel,
        operands=operands,
        settings=kernel.settings(intent, info),
        variants=tuple(offered),
        passed_over=chosen._passed_over,
        steps=tuple(explanation(step, on) for step in kernel.steps(intent)),
    )


def input_form(product: Intent, on: Device) -> Form:
    """The input form that all of a matmul's launches read.

    If they differ, the plain form of the matmul's dtype.
    """
    operands = plan(product, on)._kernel.operands(product, internal.info(on))
    wanted = {each.input for each in operands.values()}
    return wanted.pop() if len(wanted) == 1 else Form(product.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """An intent bound to a device and a kernel. Call it with the intent's operands."""

    intent: Intent
    device: Device
    _kernel: Kernel
    _passed_over: tuple[Objection, ...]

    @property
    def path(self) -> str:
        """One of "matrix", "vector", "fused vector" and "composed"."""
        return self._kernel.path

    def explain(self) -> str:
        """Which path was taken, in which types, and why each better one was not."""
        return str(explanation(self.intent, self.device))

    def __repr__(self) -> str:
        return f"Plan({type(self.intent).__name__}, {self.path}, {self.device.id})"

    @overload
    def __call__(
        self,
        *positional: Any,
        out: Tensor | None = None,
        stream: Stream | None = None,
        **named: Any,
    ) -> Tensor: ...

    @overload
    def __call__(
        self, *positional: Any, out: tuple[Tensor, ...], stream: Stream | None = None, **named: Any
    ) -> tuple[Tensor, ...]: ...

    def __call__(self, *positional: Any, **named: Any) -> Any:
        return replay.run(self._run, positional, named)

    def _run(
        self, *positional: Any, out: Any = None, stream: Stream | None = None, **named: Any
    ) -> Any:
        operands = binding.bind(self.intent, positional, named)
        outs = out if isinstance(out, tuple) else () if out is None else (out,)
        binding.check_devices(self.intent, self.device, operands, outs)
        binding.check_writes(self.intent, operands, outs)
        work = _Encoder(stream := internal.stream_for(self.device, stream))
        result, *others = self._encode(work, outs, operands)
        if isinstance(stream, Outline):
            stream.calls.append((self, operands))
        else:
            work.submit()
            for observe in () if others else replay.observers:
                observe(self, operands, result)
        return (result, *others) if others else result

    def _encode(
        self, work: "_Encoder", outs: tuple[Tensor, ...], operands: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        intent = self.intent
        results, accumulates = intent.results(**operands), intent.reads_out(**operands)
        if not outs:
            shapes = [result.shape for result in results if result.shape is not None]
            if accumulates or not shapes:
                raise intent._fail("this call works on `out`, so it needs one")
            types = [result.dtype for result in results]
            targets = outs = tuple(map(partial(self._allocate, work), shapes, types))
        else:
            binding.check_outs(intent, outs, results)
            targets = tuple(
                x
                if binding.writable(intent, x, operands)
                else self._allocate(work, x.shape, x.dtype)
                for x in outs
            )

        detours = [(out, x) for out, x in zip(outs, targets, strict=True) if x is not out]
        for out, target in detours if accumulates else ():
            work.run(copy_as(out.dtype), target, a=out)
        if any(x.size for x in outs) and not work.outlining:
            self._kernel.encode(work, intent, targets if len(outs) > 1 else targets[0], **operands)
        for out, target in detours:
            work.run(copy_as(out.dtype), out, a=target)
        return outs

    def _allocate(self, work: Encoder, shape: tuple[int, ...], dtype: Any) -> Tensor:
        order = self.intent.order_of(len(shape))
        stored = work.empty(tuple(shape[axis] for axis in order), dtype)
        return stored.permute([order.index(axis) for axis in range(len(order))])


class _Encoder(Encoder):
    @property
    def outlining(self) -> bool:
        return isinstance(self._stream, Outline)

    def results(self, intent: Intent, *outs: Tensor, **operands: Any) -> tuple[Tensor, ...]:
        return plan(intent, self.device)._encode(self, outs, _given(operands))

    def write(self, intent: Intent, out: Tensor | Staged, **operands: Any) -> None:
        kernel = plan(intent, self.device)._kernel
        if isinstance(out, Tensor):
            self.run(intent, out, **operands)
        elif kernel.writes(intent, out.form):
            intent.result(**_given(operands))
            kernel.encode(self, intent, out, **_given(operands))
        else:
            x = self.run(intent, self.empty(out.shape, dtypes.float32), **operands)
            self.results(Stage(form=out.form, depth=x.shape[-1]), *out.tensors, x=x)

    def input_for(self, product: Intent, shape: Shape, writer: Intent) -> Tensor | Staged:
        if (form := input_form(product, self.device)).plain:
            return self.empty(shape, form.dtype)
        if not plan(writer, self.device)._kernel.writes(writer, form):
            return self.empty(shape, form.passed)
        tensors = (self.empty(x.shape or (), x.dtype) for x in forms.results(form, shape))
        return Staged(form, shape, *tensors)


def _given(operands: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in operands.items() if value is not None}
