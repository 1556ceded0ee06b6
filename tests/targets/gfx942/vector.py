"""Steps for the arithmetic instructions, plain and packed. A step is a function of the waves."""

import numpy as np

from tests.targets.gfx942 import lanes
from tests.targets.gfx942.arithmetic import TABLE, pack, wide
from tests.targets.gfx942.floats import fma
from tests.targets.gfx942.operands import TYPES, constant, destination, registers, rows, source


def plain(instruction):
    function, results, sources = TABLE[instruction.name]
    texts = list(instruction.operands)

    def bind(kind):
        if kind == "old":
            return instruction.operands[0], results[0]
        return (kind, "u64") if kind in ("scc", "exec") else (texts.pop(0), kind)

    outputs, inputs = [*map(bind, results)], [*map(bind, sources)]
    inputs += [(text, sources[-1]) for text in texts]
    reads = [
        source(text, kind, instruction.take(f"src{index}_sel", "DWORD"))
        for index, (text, kind) in enumerate(inputs)
    ]
    part = instruction.take("dst_sel", "DWORD")
    preserve = {"UNUSED_PAD": False, "UNUSED_PRESERVE": True}[
        instruction.take("dst_unused", "UNUSED_PAD")
    ]
    if instruction.name == "v_cvt_pk_fp8_f32":
        part, preserve = f"WORD_{instruction.numbers('op_sel', 0)[2]}", True
    writes = [destination(*outputs[0], part, preserve), *(destination(*o) for o in outputs[1:])]
    if instruction.take("clamp"):
        function = _clamped(function, TYPES[results[0]])
    if "row_mask" in instruction.modifiers:
        return lanes.data_parallel(instruction, function, reads, *writes)

    def one(w, write=writes[0]):
        write(w, function(*[read(w) for read in reads]))

    def several(w):
        for write, value in zip(writes, function(*[read(w) for read in reads]), strict=True):
            write(w, value)

    return one if len(writes) == 1 else several


def _clamped(function, dtype):
    if dtype.kind == "f":
        return lambda *values: np.fmin(np.fmax(function(*values), 0), 1)
    limits = np.iinfo(dtype)
    return lambda *values: function(*map(wide, values)).clip(limits.min, limits.max)


def packed(instruction):
    """The plain instruction twice: on the halves of a register, or on those of a pair."""
    target, *texts = instruction.operands
    function, (kind,), sources = TABLE[instruction.name.replace("_pk", "")]
    kinds = [*sources, *sources[-1:] * 2]

    def half(select, default, negate):
        choices = instruction.numbers(select, default), instruction.numbers(negate, 0)
        return [_half(*each) for each in zip(texts, kinds, *choices, strict=False)]

    low, high = half("op_sel", 0, "neg_lo"), half("op_sel_hi", 1, "neg_hi")
    if instruction.name == "v_pk_mov_b32":  # op_sel picks a half of each source.
        low, high = low[:1], low[1:]
    pair, write = rows(target), destination(target) if kind.endswith("16") else None

    def step(w):
        halves = [function(*[read(w) for read in reads]) for reads in (low, high)]
        if write:
            write(w, pack(*halves))
        else:
            np.copyto(pair(w), np.array([w.spread(x) for x in halves]).view("u4"), where=w.active)

    return step


def _half(text, kind, upper, negated):
    if kind.endswith("16"):
        read = source(text, kind, f"WORD_{upper}")
    elif registers(text):
        file, first, _ = registers(text)
        read = source(f"{file}{first + upper}", kind)
    else:
        bits = constant(text, TYPES[kind if "." in text else "u64"]).astype(np.uint64)
        read = source(str(bits.item() >> 32 * upper), kind)
    return (lambda w: -read(w)) if negated else read


def mixed(instruction):
    """A float32 FMA whose sources may each be a float16, as may its result."""
    target, *texts = instruction.operands
    choices = instruction.numbers("op_sel_hi", 0), instruction.numbers("op_sel", 0)
    reads = [
        source(text, "f16", f"WORD_{upper}") if narrow else source(text, "f32")
        for text, narrow, upper in zip(texts, *choices, strict=False)
    ]
    write = {
        "v_fma_mix_f32": destination(target, "f32"),
        "v_fma_mixlo_f16": destination(target, "f16", "WORD_0", preserve=True),
        "v_fma_mixhi_f16": destination(target, "f16", "WORD_1", preserve=True),
    }[instruction.name]
    return lambda w: write(w, fma(*[read(w).astype(np.float32) for read in reads]))
