"""Arithmetic on words of two float16 or four bytes. All that differs between the vendors is here.

NVIDIA's compiler would not pack these operations, so it gets inline PTX. AMD's packs them itself.
It gets no inline instructions, as it could not then insert the wait states that the matrix units
need.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import Scalar, Tile


@triton.jit
def _ptx(CODE: tl.constexpr, a: Tile, b: Tile, c: Tile) -> Tile:
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def unpacked(word: Tile) -> tuple[Tile, Tile]:
    low, high = word.to(tl.uint16), (word >> 16).to(tl.uint16)
    return low.to(tl.float16, bitcast=True), high.to(tl.float16, bitcast=True)


@triton.jit
def _packed(low: Tile, high: Tile) -> Tile:
    first, second = low.to(tl.uint16, bitcast=True), high.to(tl.uint16, bitcast=True)
    return first.to(tl.uint32) | second.to(tl.uint32) << 16


@triton.jit
def of_bits(BITS: tl.constexpr) -> Scalar:
    return tl.cast(BITS * 0x10001, tl.uint32)


@triton.jit
def of_float(x: Tile, PTX: tl.constexpr) -> Tile:
    if PTX:
        return _ptx("cvt.rn.f16x2.f32 $0, $1, $1;", x.to(tl.uint32, bitcast=True), 0, 0)
    else:
        return _packed(x.to(tl.float16), x.to(tl.float16))


@triton.jit
def masked(word: Tile, mask: Scalar, others: Tile, PTX: tl.constexpr) -> Tile:
    """`word & mask | others`, in one instruction."""
    if PTX:
        return _ptx("lop3.b32 $0, $1, $2, $3, 0xEA;", word, mask, others)
    else:
        # AMD's instruction takes one literal, so force this one into a register.
        if len(others.shape) == 0:
            others = tl.inline_asm_elementwise("", "=v,0", [others], tl.uint32, True, 1)
        return word & mask | others


@triton.jit
def add(x: Tile, y: Tile, PTX: tl.constexpr) -> Tile:
    if PTX:
        return _ptx("add.rn.f16x2 $0, $1, $2;", x, y, 0)
    else:
        a, b = unpacked(x), unpacked(y)
        return _packed(a[0] + b[0], a[1] + b[1])


@triton.jit
def multiply(x: Tile, y: Tile, PTX: tl.constexpr) -> Tile:
    if PTX:
        return _ptx("mul.rn.f16x2 $0, $1, $2;", x, y, 0)
    else:
        a, b = unpacked(x), unpacked(y)
        return _packed(a[0] * b[0], a[1] * b[1])


@triton.jit
def multiply_add(x: Tile, y: Tile, z: Tile, PTX: tl.constexpr) -> Tile:
    if PTX:
        return _ptx("fma.rn.f16x2 $0, $1, $2, $3;", x, y, z)
    else:
        a, b, c = unpacked(x), unpacked(y), unpacked(z)
        return _packed(tl.fma(a[0], b[0], c[0]), tl.fma(a[1], b[1], c[1]))


@triton.jit
def byte_dot(x: Tile, y: Tile, sums: Tile, PTX: tl.constexpr) -> Tile:
    """Adds the four products of two words' signed bytes."""
    x, y = tl.broadcast_to(x, sums.shape), tl.broadcast_to(y, sums.shape)
    if PTX:
        return _ptx("dp4a.s32.s32 $0, $1, $2, $3;", x, y, sums).to(tl.int32)
    else:
        return _byte_dot(x, y, sums, tl.full(sums.shape, False, tl.int1))


@tl.core.extern
def _byte_dot(x: Tile, y: Tile, sums: Tile, saturate: Tile, _semantic: object = None) -> Tile:
    symbols = {(tl.uint32, tl.uint32, tl.int32, tl.int1): ("llvm.amdgcn.sdot4", tl.int32)}
    operands = [x, y, sums, saturate]
    return tl.core.extern_elementwise("", "", operands, symbols, True, _semantic=_semantic)


@triton.jit
def look_up(codes: Tile, CODEC: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """Look up two codes in the table. Each entry is returned as the float16 1,024 + entry.

    A permute picks among eight bytes, so the code's fourth bit picks between two permutes.
    """
    table = [tl.cast(CODEC.table_word(i), tl.uint32) for i in tl.tuple((0, 1, 2, 3))]
    if PTX:  # prmt's selectors have four bits, and AMD's have eight.
        PERMUTE: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        both = _ptx(PERMUTE, codes, codes, 0x1120)
        low = _ptx(PERMUTE, table[0], table[1], both & 0x707)
        high = _ptx(PERMUTE, table[2], table[3], both & 0x707)
        entries = _ptx(PERMUTE, low, high, masked(both >> 1, 0x404, 0x3210, PTX))
    else:
        low = _permute(table[0], table[1], codes & 0x70007)
        high = _permute(table[2], table[3], codes & 0x70007)
        entries = _permute(low, high, codes >> 1 & 0x40004 | 0x3020100)
    return masked(entries, of_bits(0xFF), of_bits(25 << 10), PTX)


@tl.core.extern
def _permute(low: Tile, high: Tile, selectors: Tile, _semantic: object = None) -> Tile:
    symbols = {(tl.uint32,) * 3: ("llvm.amdgcn.perm", tl.uint32)}
    operands = [high, low, selectors]
    return tl.core.extern_elementwise("", "", operands, symbols, True, _semantic=_semantic)
