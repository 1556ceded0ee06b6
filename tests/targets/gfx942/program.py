"""A kernel's listing, as blocks of steps."""

import re
from dataclasses import dataclass, field
from functools import cache, lru_cache

import numpy as np

from tests.targets.gfx942 import lanes, matrix, transfers, vector
from tests.targets.gfx942.arithmetic import TABLE
from tests.targets.gfx942.faults import UnknownInstruction
from tests.targets.gfx942.operands import Instruction, source

# They are about time and caches, and there is neither here. The last makes FP8 saturate, where the
# emulator gives NaN, so a kernel that counts on that fails.
_IGNORED = re.compile(
    r"(s_nop|s_waitcnt|s_setprio|buffer_wbl2|buffer_inv"
    r"|s_setreg_imm32_b32 hwreg.HW_REG_MODE, 23, 1)\b"
)
_UNIT = f"({'|'.join(transfers.SIZES)})"
# A builder is given the instruction and the groups of its pattern.
_BUILDERS = {
    "v_pk_.+": vector.packed,
    "v_fma_mix.+": vector.mixed,
    r"v_mfma_[fi]32_(16|32)x\d+x\d+_(f32|f16|bf16|i8|fp8_fp8)": matrix.multiply,
    "v_readlane_b32": lanes.read_lane,
    "v_readfirstlane_b32": lanes.read_first_lane,
    "v_writelane_b32": lanes.write_lane,
    "v_mbcnt_(?:lo|hi)_u32_b32": lanes.count_lanes_below,
    "ds_swizzle_b32": lanes.swizzle,
    "ds_bpermute_b32": lanes.backward_permute,
    f"ds_(read)_{_UNIT}": transfers.local,
    f"ds_(write)_{_UNIT}(_d16_hi)?": transfers.local,
    f"ds_(read|write)2(st64)?_{_UNIT}": transfers.local_pair,
    f"global_(load)_{_UNIT}": transfers.global_,
    f"global_(store)_{_UNIT}(_d16_hi)?": transfers.global_,
    f"buffer_(load)_{_UNIT}": transfers.buffer,
    f"buffer_(store)_{_UNIT}(_d16_hi)?": transfers.buffer,
    r"global_atomic_(\w+)": transfers.global_atomic,
    f"scratch_(load|store)_{_UNIT}": transfers.scratch,
    f"s_load_{_UNIT}": transfers.scalar_load,
}
_BRANCHES = {
    "s_branch": lambda w: np.True_,
    "s_cbranch_scc0": lambda w: ~w.scc,
    "s_cbranch_scc1": lambda w: w.scc,
    "s_cbranch_vccz": lambda w: source("vcc", "u64")(w) == 0,
    "s_cbranch_vccnz": lambda w: source("vcc", "u64")(w) != 0,
    "s_cbranch_execz": lambda w: source("exec", "u64")(w) == 0,
    "s_cbranch_execnz": lambda w: source("exec", "u64")(w) != 0,
}


@dataclass
class Block:
    """Steps that run one after another. Waves part and meet only between blocks."""

    steps: list = field(default_factory=list)  # each with its address
    last: str = ""  # the name of the instruction that ends it
    next: int | None = None
    target: int | None = None

    def taken(self, w):
        return _BRANCHES[self.last](w).ravel()


@lru_cache(200_000)
def step(text):
    try:
        instruction = Instruction(text)
        built = _builder(instruction.name)(instruction)
        if instruction.modifiers:
            raise UnknownInstruction(f"{', '.join(instruction.modifiers)} is not implemented")
    except (UnknownInstruction, KeyError) as error:
        raise UnknownInstruction(f"{text} ({error})") from None
    return built


@cache
def _builder(name):
    if name in TABLE:
        return vector.plain
    for pattern, build in _BUILDERS.items():
        if match := re.fullmatch(pattern, name):
            return lambda instruction: build(instruction, *match.groups())
    raise UnknownInstruction("no such instruction")


@cache
def blocks(code):
    """By their addresses. All of the code must be known, whether or not a launch reaches it."""
    targets = {}
    for address, text in code.listing.items():
        name, _, words = text.partition(" ")
        if name in _BRANCHES:  # It counts words from the next instruction, in 16 bits.
            targets[address] = address + 4 + 4 * ((int(words) + 0x8000) % 0x10000 - 0x8000)
    starts, found, block, unknown = set(targets.values()), {}, Block(last="none"), {}
    for address, text in code.listing.items():
        if block.last or address in starts:
            block.next = address
            block = found[address] = Block()
        name = text.partition(" ")[0]
        if name in (*_BRANCHES, "s_barrier", "s_endpgm"):
            block.last, block.target = name, targets.get(address)
        elif not _IGNORED.match(text):
            try:
                block.steps.append((address, step(text)))
            except UnknownInstruction as error:
                unknown[name] = str(error)
    if unknown:
        raise UnknownInstruction("\n  ".join([f"{code.name} holds:", *unknown.values()]))
    return found
