"""GEMM, Linear and ExpertLinear on the CPU."""

from typing import Any, TypeAlias

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import GEMM, ExpertLinear, Linear, Stage
from greta.intents.formats import FORMATS, GROUP, Segment
from greta.intents.forms import Form, Staged
from greta.intents.portable.arithmetic import CHAINS, RUN
from greta.kernels import arguments, objections, operands
from greta.kernels.cpu import expressions, structs
from greta.kernels.cpu.launch import PANEL, TILE_ROWS, launch, named
from greta.kernels.fields import by_row
from greta.kernels.operands import tiles
from greta.kernels.table import Encoder, Kernel, Operands
from greta.runtime.tensor import Tensor

_Product: TypeAlias = Linear | ExpertLinear

_RUN_BYTES = 2 << 20

# A layout names the kernel that writes it, `stage_<layout>`. staged.h defines the int16 groups.
_GROUPS = Form(dtypes.int16, "group", "groups", GROUP, spare=8)
_FLUSHED_GROUPS = Form(dtypes.int16, "group", "flushed_groups", GROUP, spare=8)
_PAIRS = Form(dtypes.bfloat16, None, "pairs", GROUP)


def _operands(intent: _Product, device: DeviceInfo) -> dict[str, Operands]:
    def of(format: str) -> Operands:
        portable = intent.numerics == "portable"
        if FORMATS[format].integral:
            return Operands(_FLUSHED_GROUPS if portable else _GROUPS, dtypes.int16)
        if portable:
            layout = f"chains_for_{FORMATS[format].as_floats}"
            chains = Form(dtypes.float32, None, layout, CHAINS * RUN)
            return Operands(chains, dtypes.float32)
        if format == "bf16" and device.target == "avx512_bf16":
            return Operands(_PAIRS, dtypes.bfloat16)
        return Operands(Form(dtypes.float32), dtypes.float32)

    return {format: of(format) for format in intent.format}


def writes_groups(intent: Any, form: Form) -> bool:
    """Whether the op can write its result directly in `form`.

    A portable op's result is already flushed. A weight with several formats does not qualify, as a
    boundary between its segments may fall inside a group.
    """
    own = _FLUSHED_GROUPS if intent.numerics == "portable" else _GROUPS
    return form == own and len(getattr(intent, "format", ())) <= 1


def _stage(work: Encoder, intent: Stage, out: Tensor, x: Tensor) -> None:
    struct = structs.Stage(x=operands.rows(work, x), out=out, depth=intent.depth)
    launch(work, f"stage_{intent.form.layout}", len(out), struct)


def _gemm(work: Encoder, intent: GEMM, out: Tensor, **given: Any) -> None:
    plain, epilogue = arguments.gemm(work, intent, out, **given)
    struct = plain.into(
        structs.Gemm, by_row=by_row(plain.operands), epilogue=expressions.address(epilogue)
    )
    tasks = len(struct.a) * tiles(struct.m, TILE_ROWS) * tiles(intent.n, PANEL)
    launch(work, "gemm", tasks, struct, 2 * out.size * intent.k)


def _runs(device: DeviceInfo, rows: int, segment: Segment) -> int:
    """Into how many runs (tasks of consecutive panels) to cut a segment.

    A matmul of few rows is memory-bound, and long runs stream best. Later runs are shorter
    (linear.h), so there are two per thread or more: a long one and a short one.
    """
    step = 2 * device.threads
    wanted = step * tiles(rows * segment.data.nbytes, step * _RUN_BYTES)
    return min(wanted, tiles(segment.rows, PANEL))


def _product(
    work: Encoder, intent: _Product, out: Tensor | Staged, x: Tensor | Staged, **given: Any
) -> None:
    x = operands.matrix(work, x)
    inputs = operands.staged_by_format(work, x, _operands(intent, work.info))
    for each in arguments.products(work, intent, out, x, **given):
        source, rows = inputs[each.format], each.struct.rows
        decoder = "paired_bf16" if source.form == _PAIRS else each.format
        epilogue = expressions.address(each.epilogue, intent.numerics == "portable")
        fields = dict(x=source.data, epilogue=epilogue)
        flops = 2 * rows * each.width * intent.in_features
        if isinstance(intent, Linear):
            runs, terms = _runs(work.info, rows, each.sides[0]), each.struct.operands
            struct = each.struct.into(structs.Linear, **fields, runs=runs, by_row=by_row(terms))
            tasks = tiles(rows, TILE_ROWS) * struct.runs
            launch(work, named(intent, f"linear_{decoder}"), tasks, struct, flops)
        else:
            busy = min(rows, intent.experts)
            nbytes = source.data.nbytes + each.struct.out.nbytes + busy * each.weight_bytes
            tasks = busy * tiles(each.struct.columns, PANEL)
            name = named(intent, f"expert_linear_{decoder}")
            launch(
                work, name, tasks, each.struct.into(structs.ExpertLinear, **fields), flops, nbytes
            )


def _objection(intent: _Product, device: DeviceInfo) -> str | None:
    if intent.norm_eps is not None:
        return "a norm is cheaper once a row than in every panel"
    return objections.to_packed_product(intent)


def _stage_objection(intent: Stage, device: DeviceInfo) -> str | None:
    return None if intent.form.layout else "the form has no layout of its own"


_ORDER = "float32 sums in ascending order, of exact ones within a quantised group"

KERNELS = [
    Kernel(
        GEMM,
        "gemm",
        "vector",
        "register tiles over gathered panels; float32 sums in ascending order",
        _gemm,
        operands=lambda gemm, _: {str(gemm.dtype): Operands(Form(dtypes.float32), dtypes.float32)},
    ),
    Kernel(
        Linear,
        "linear",
        "fused vector",
        f"register tiles over packed panels; {_ORDER}",
        _product,
        _objection,
        operands=_operands,
        writes=writes_groups,
    ),
    Kernel(
        ExpertLinear,
        "expert_linear",
        "fused vector",
        f"each expert's rows together, over packed panels; {_ORDER}",
        _product,
        _objection,
        operands=_operands,
    ),
    Kernel(
        Linear,
        "portable_linear",
        "fused vector",
        "chain by chain over packed panels",
        _product,
        objections.to_portable_product,
        numerics="portable",
        operands=_operands,
        writes=writes_groups,
    ),
    Kernel(
        ExpertLinear,
        "portable_expert_linear",
        "fused vector",
        "each expert's rows together, chain by chain over packed panels",
        _product,
        objections.to_portable_product,
        numerics="portable",
        operands=_operands,
    ),
    Kernel(Stage, "stage", "vector", "one task a row", _stage, _stage_objection),
]
