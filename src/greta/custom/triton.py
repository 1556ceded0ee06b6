"""A `triton.jit` function, on CUDA and HIP. It is specialised as Triton's own launcher does."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from greta import dtypes
from greta.compilers import triton
from greta.compilers.programs import program
from greta.compilers.triton import job
from greta.compilers.triton.job import Constant, Job, Slot
from greta.custom.language import Prepared
from greta.custom.signature import Parameter, bind
from greta.drivers.protocol import Binary
from greta.dtypes import DType
from greta.errors import InvalidArgument
from greta.runtime import internal
from greta.runtime.tensor import Tensor
from greta.runtime.work import Argument, Work

_TYPES: dict[str, DType] = {
    "fp16": dtypes.float16,
    "bf16": dtypes.bfloat16,
    "fp32": dtypes.float32,
    "fp64": np.dtype(np.float64),
    "u1": np.dtype(bool),
    **{f"{dtype.kind}{8 * dtype.itemsize}": dtype for dtype in dtypes.INTEGERS},
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_LAUNCH_OPTIONS = ("num_warps", "num_stages")  # which Triton's users give with the arguments


class Triton:
    title = "Triton"
    backends = ("cuda", "rocm")

    def __init__(self, function: Any, options: dict[str, object]) -> None:
        if not all(hasattr(function, name) for name in ("params", "cache_key", "signature")):
            wrapped = hasattr(function, "arg_names") and hasattr(function, "fn")
            raise InvalidArgument(
                "a Kernel is made of a triton.jit function, of source text or of a Path, not of "
                f"{type(function).__name__}" + "; pass its .fn, with one configuration" * wrapped
            )
        self.name: str = function.__name__
        self._function, self._options = function, options
        self._binaries: dict[object, Binary] = {}

    def bind(
        self, positional: tuple[Any, ...], named: dict[str, Any], work: Work
    ) -> dict[str, Any]:
        signature = self._function.signature
        options = {
            n: named.pop(n) for n in _LAUNCH_OPTIONS if n in named.keys() - signature.parameters
        }
        return bind(self.name, signature, positional, named) | options

    def prepare(self, arguments: dict[str, Any], work: Work) -> Prepared:
        given = dict(arguments)
        packed: list[Argument] = []
        slots = tuple(
            (declared.name, self._slot(declared, given.pop(declared.name), packed))
            for declared in self._function.params
        )
        options = tuple((self._options | given).items())
        # Keyed by repr, as 1 == 1.0 == True, and a constant need not be hashable.
        variant = (work.info.target, repr(slots), repr(options))
        if variant not in self._binaries:
            function, info = self._function, work.info
            self._binaries[variant] = triton.build_here(
                function,
                Job(
                    "",
                    self.name,
                    function.cache_key + _called(slots),
                    info.target,
                    slots,
                    options,
                    info.shared_memory,
                    scratch=2**31,
                ),
            )
        binary = self._binaries[variant]
        return Prepared(
            program(work.device, binary, lambda: binary),
            {"arguments": tuple(packed)},
            (binary.threads, 1, 1),
            binary.shared_bytes,
            binary.scratch_bytes,
        )

    def _slot(self, declared: Any, value: Any, packed: list[Argument]) -> Slot:
        if declared.is_constexpr or value is None:
            return Constant(value)
        if isinstance(value, tuple):
            return tuple(self._slot(declared, item, packed) for item in value)
        kind = declared.annotation_type or self._type_of(declared.name, value)
        pointer, element = kind.startswith("*"), kind.removeprefix("*").removeprefix("k")
        # Triton does not say which tensors a kernel writes.
        const = declared.is_const or (isinstance(value, Tensor) and value.memory._block().read_only)
        parameter = Parameter(declared.name, kind, _TYPES.get(element), pointer, const)
        argument = parameter.take(self.name, value)

        whole = isinstance(value, Integral) and element[0] in "iu" and element != "u1"
        special = not declared.do_not_specialize
        if special and whole and value == 1 and not declared.annotation_type:
            return Constant(1)
        packed.append(argument)
        by_16 = (internal.span(value).start if pointer else value if whole else 1) % 16 == 0
        return job.Parameter(
            kind, special and by_16 and not declared.do_not_specialize_on_alignment
        )

    def _type_of(self, name: str, value: Any) -> str:
        if isinstance(value, Tensor):
            return f"*{_NAMES[value.dtype]}"
        if isinstance(value, bool | np.bool_):
            return "u1"
        if isinstance(value, Integral):
            return (
                "i32" if -(2**31) <= int(value) < 2**31 else "i64" if int(value) < 2**63 else "u64"
            )
        if isinstance(value, Real):
            return "fp32"
        raise InvalidArgument(
            f"{self.name}: {name} is no tl.constexpr, so it takes a greta.Tensor, as from "
            f"greta.from_dlpack, a number or None; got a {type(value).__name__}"
        )


def _called(slots: tuple[tuple[str, Slot], ...]) -> str:
    """The cache keys of the jit functions passed as constants, which count as source too."""
    constants = (slot.value for _, slot in slots if isinstance(slot, Constant))
    return "".join(getattr(value, "cache_key", "") for value in constants)
