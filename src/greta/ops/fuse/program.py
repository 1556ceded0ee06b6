"""A trace, run on real tensors.

Elementwise work is deferred, as formulas, until it must be stored.
"""

from collections import defaultdict
from typing import Any

from greta.errors import InvalidArgument
from greta.ops.describe import check_out
from greta.ops.elementwise import cast
from greta.ops.formula import FUSABLE, Formula, Product, Site, Stage
from greta.ops.fuse import trees
from greta.ops.fuse.trace import Step, Trace, view
from greta.ops.products import gemm, linear
from greta.runtime import internal
from greta.runtime.recording import Outline
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

_PRODUCTS = {gemm.__wrapped__, linear.__wrapped__}  # type: ignore[attr-defined]
_RETURNED = "its result is returned"


def _name(step: Step) -> str:
    return "a view" if step.function is view else step.function.__name__.replace("_run", "a plan")


class Program:
    """A trace, ready to run.

    It holds no tensor: `run` takes the function's arguments, and then the tensors that the function
    captured.
    """

    def __init__(self, trace: Trace, fixed_numbers: bool) -> None:
        self.explanation = ""  # of the last run that was not a replay
        self._name, self._fixed_numbers = trace.name, fixed_numbers
        self._inputs, self._outputs = [*trace.inputs, *trace.captured], trace.outputs

        # A value is stored if it is returned, or read by an op that takes only tensors.
        self._stored = dict.fromkeys(trace.outputs, _RETURNED)
        # for each value, the stored values that it feeds
        self._ends: defaultdict[int, set[int]] = defaultdict(set)
        self._steps: list[tuple[Step, set[int]]] = []  # each with the values that it reads last
        read = set(trace.outputs)
        for step in reversed(trace.steps):
            if read.isdisjoint(step.results):
                continue
            self._steps.insert(0, (step, set(step.inputs) - read))
            read.update(step.inputs)
            result = step.results[0]
            for number in step.inputs:
                if step.function in FUSABLE:
                    self._ends[number] |= {result} if result in self._stored else self._ends[result]
                else:
                    self._stored[number] = f"its result goes to {_name(step)}"

    def run(self, *tensors: Any, out: Any = None, stream: Stream | None = None) -> tuple[Any, ...]:
        outs = out if isinstance(out, tuple) else () if out is None else (out,)
        if outs and len(outs) != len(self._outputs):
            raise InvalidArgument(
                f"{self._name}: out has {len(outs)} tensors, but must have {len(self._outputs)}"
            )
        site = Site(internal.stream_for(tensors[0].device, stream), self._fixed_numbers)
        values = dict(zip(self._inputs, tensors, strict=True))
        for step, finished in self._steps:
            results = self._call(site, step, [values[number] for number in step.inputs])
            for number, x in zip(step.results, results, strict=True):
                if isinstance(x, Formula) and number in self._stored:
                    last = [number] == self._outputs and step is self._steps[-1][0]
                    target = self._checked(outs[0], x, site) if outs and last else None
                    x = x.store(target, self._stored[number])
                values[number] = x
            for number in finished:
                del values[number]

        results = self._delivered(site, [values[number] for number in self._outputs], tensors, outs)
        given = ", ".join(f"{getattr(x, 'dtype', 'Weight')}{list(x.shape)}" for x in tensors)
        lines = (
            f"  {i}. {work}" + f"\n     No more is fused, as {why}." * (why != _RETURNED)
            for i, (work, why) in enumerate(site.stages, 1)
        )
        self.explanation = "\n".join([f"({given}) on {site.stream.device.id}", *lines])
        return results

    def _call(self, site: Site, step: Step, operands: list[Any]) -> tuple[Any, ...]:
        function, result = step.function, step.results[0]
        if function in FUSABLE:
            operands = [
                Formula.of(site, x, x.dtype) if isinstance(x, Tensor) else x for x in operands
            ]
        positional, named = trees.rebuild(step.arguments, iter(operands))
        portable = named.get("numerics") == "portable"
        if function in _PRODUCTS and result not in self._stored and not portable:
            example = function(
                *positional, **named, stream=(outline := Outline(site.stream.device))
            )
            shared = "several results need it" if len(self._ends[result]) > 1 else None
            product = Product(_name(step), *outline.calls[-1], example.shape, shared)
            return (Formula.of(site, product, example.dtype),)

        found = function(*positional, **named, stream=site.stream)
        if function not in FUSABLE and function is not view:
            why = "it has kernels of its own"
            if function in _PRODUCTS:
                why = self._stored.get(result, "portable mode has no such epilogue")
            site.stages.append(Stage(_name(step), why))
        return found if isinstance(found, tuple) else (found,)

    def _checked(self, out: Tensor, result: Any, site: Site) -> Tensor:
        check_out(self._name, out, result.shape, [result.dtype], site.stream.device)
        return out

    def _delivered(
        self, site: Site, results: list[Tensor], tensors: tuple[Any, ...], outs: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        """The results, copied to `outs` if given, and never aliasing an argument."""
        given = {x.memory for x in tensors if isinstance(x, Tensor)}

        def copied(x: Tensor, out: Tensor | None = None) -> Tensor:
            site.stages.append(Stage("a copy of a result", _RETURNED))
            return cast(x, x.dtype, out=out, stream=site.stream)

        if outs and results[0] is outs[0] and len(outs) == 1:
            return outs
        results = [copied(x) if x.memory in given else x for x in results]
        pairs = zip(results, outs, strict=False)
        return tuple([copied(x, self._checked(out, x, site)) for x, out in pairs] or results)
