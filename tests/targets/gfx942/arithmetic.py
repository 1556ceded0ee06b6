"""The instructions whose results are functions of their operands, scalar and vector.

A signature gives the types of the results, then of the sources; the last source's type repeats.
`scc`, `exec` and `old`, which is the destination's value beforehand, are not in the text.
"""

import operator
from functools import reduce

import numpy as np

from tests.targets.gfx942 import floats
from tests.targets.gfx942.floats import approximate, fma, maximum, minimum
from tests.targets.gfx942.operands import TYPES

TABLE = {}


def define(signature, suffix="", **functions):
    results, sources = (side.split() for side in signature.split("="))
    for name, function in functions.items():
        TABLE[name + suffix] = function, results, sources


def same(x):
    return x


def wide(x):
    return x.astype(np.int64)


def places(n, x):
    """A shift looks only at the low bits of its count."""
    return (n & 8 * x.itemsize - 1).astype(x.dtype)


def left(x, n):
    return x << places(n, x)


def right(x, n):
    return x >> places(n, x)


def field(x, first, width):
    """Extended with its sign, if x has one."""
    spare = (8 * x.itemsize - np.minimum(width, 8 * x.itemsize)).astype(x.dtype)
    return np.where(width == 0, 0, right(x, first) << spare >> spare)


def low24(x):
    return x << 8 >> 8


def high_product(a, b):
    return a.astype(f"{a.dtype.kind}8") * b >> 32


def reverse_bits(x):
    return sum((x >> bit & 1) << 31 - bit for bit in range(32))


def leading_zeros(x):
    """-1 for 0."""
    upper, lower = np.frexp(x.astype(np.uint64) >> 32)[1], np.frexp(x.astype(np.uint32))[1]
    return np.where(x == 0, -1, 8 * x.itemsize - np.where(upper, upper + 32, lower))


def leading_signs(x):
    return leading_zeros((x ^ x >> 8 * x.itemsize - 1).view(f"u{x.itemsize}"))


def trailing_zeros(x):
    return np.where(x == 0, -1, wide(np.bitwise_count(~x & x - 1)))


def permute_bytes(a, b, selectors):
    """0 to 7 pick a byte of a:b, 8 to 11 spread the sign of a half, 12 gives 0 and more 255."""
    both, result = a.astype(np.uint64) << 32 | b, 0
    for shift in range(0, 32, 8):
        n = selectors >> shift & 255
        byte = both >> 8 * (n & 7) & 255
        if (n > 7).any():
            byte = np.where(n > 7, 255 * np.where(n > 11, n > 12, both >> 16 * n - 113 & 1), byte)
        result = result | byte << shift
    return result


def pack(low, high):
    return high.view(np.uint16).astype(np.uint32) << 16 | low.view(np.uint16)


def dot_of_bytes(a, b, total):
    return total + sum((a << n >> 24) * (b << n >> 24) for n in range(0, 32, 8))


def median(a, b, c):
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def swapped(function):
    return lambda a, b: function(b, a)


def folded(function):
    return lambda *values: reduce(function, values)


def flagged(function):
    """Also whether the result is not 0."""
    return lambda *values: (result := function(*values), result != 0)


def carried(function):
    """Also whether the result overflows its type."""

    def evaluate(*values):
        exact = function(*map(wide, values))
        return exact, exact != exact.astype(values[0].dtype)

    return evaluate


def saving_exec(function):
    return lambda x, old: (old.copy(), new := function(x, old), new != 0)


add, subtract = folded(operator.add), folded(operator.sub)
LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
ORDERS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
FLOAT_ORDERS = ORDERS | {
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
}

# Scalar instructions.
for n in (32, 64):
    u, i = f"u{n}", f"i{n}"
    define(f"{u} = {u}", f"_b{n}", s_mov=same)
    define(f"{u} = scc {u}", f"_b{n}", s_cselect=np.where)
    define(f"{u} scc = {u}", f"_b{n}", s_not=flagged(operator.invert))
    define(f"{u} scc = {u}", f"_b{n}", **{f"s_{k}": flagged(f) for k, f in LOGIC.items()})
    define(f"{u} scc = {u} u32", f"_b{n}", s_lshl=flagged(left), s_lshr=flagged(right))
    define(f"{i} scc = {i} u32", f"_i{n}", s_ashr=flagged(right))
    define(f"i32 = {u}", f"_b{n}", s_flbit_i32=leading_zeros, s_ff1_i32=trailing_zeros)
    define(f"u32 scc = {u}", f"_b{n}", s_bcnt1_i32=flagged(np.bitwise_count))
    define(f"scc = {u} u32", f"_b{n}", s_bitcmp0=lambda x, n: right(x, n) & 1 == 0)
    define(f"scc = {u} u32", f"_b{n}", s_bitcmp1=lambda x, n: right(x, n) & 1 == 1)
    for t in (u, i):
        define(
            f"{t} scc = {t} u32", f"_{t}", s_bfe=flagged(lambda x, n: field(x, n, n >> 16 & 127))
        )
for t in ("u32", "i32"):
    define(f"{t} = {t}", f"_{t}", s_mul_hi=high_product, v_mul_hi=high_product)
    define(f"{t} scc = {t}", f"_{t}", s_add=carried(add), s_sub=carried(subtract))
    define(f"{t} scc = {t}", f"_{t}", s_min=lambda a, b: (np.minimum(a, b), a < b))
    define(f"{t} scc = {t}", f"_{t}", s_max=lambda a, b: (np.maximum(a, b), a > b))
    for name, order in (ORDERS | {"lg": operator.ne}).items():
        define(f"scc = {t}", **{f"s_cmp_{name}_{t}": order})
        define(f"scc = {t} {t[0]}16", **{f"s_cmpk_{name}_{t}": order})
for name, function in LOGIC.items():
    define("u64 exec scc = u64 exec", **{f"s_{name}_saveexec_b64": saving_exec(function)})
for n in range(1, 5):
    shifted = carried(lambda a, b, n=n: (a << n) + b)
    define("u32 scc = u32", **{f"s_lshl{n}_add_u32": shifted})
define("scc = u64", s_cmp_eq_u64=operator.eq, s_cmp_lg_u64=operator.ne)
define("u32 scc = u32 u32 scc", s_addc_u32=carried(add), s_subb_u32=carried(subtract))
define("i32 = i32", s_mul_i32=operator.mul, s_sext_i32_i8=lambda x: x.astype(np.int8))
define("i32 = i32", s_flbit_i32=leading_signs, v_ffbh_i32=leading_signs)
define("i32 = i64", s_flbit_i32_i64=leading_signs)
define("i32 scc = i32", s_abs_i32=flagged(abs))
define("i32 = i16", s_movk_i32=same, s_sext_i32_i16=same)
define("i32 = old i16", s_mulk_i32=operator.mul)
define("i32 scc = old i16", s_addk_i32=carried(add))
define("u32 = u32", s_brev_b32=reverse_bits, v_bfrev_b32=reverse_bits)
define("u32 = old u32", s_bitset0_b32=lambda x, n: x & ~(1 << (n & 31)))
define("u32 = old u32", s_bitset1_b32=lambda x, n: x | 1 << (n & 31))
define("u32 = u16", s_pack_ll_b32_b16=pack)

# Vector instructions on bits and integers.
define(
    "u32 = u32",
    "_b32",
    **dict.fromkeys(("v_mov", "v_accvgpr_read", "v_accvgpr_write", "v_accvgpr_mov"), same),
    **{f"v_{name}": LOGIC[name] for name in ("and", "or", "xor", "xnor")},
    v_not=operator.invert,
    v_or3=folded(operator.or_),
    v_and_or=lambda a, b, c: a & b | c,
    v_lshl_or=lambda a, n, c: left(a, n) | c,
    v_bfi=lambda mask, a, b: mask & a | ~mask & b,
    v_alignbit=lambda a, b, n: (a.astype(np.uint64) << 32 | b) >> (n & 31),
    v_perm=permute_bytes,
    v_ffbl=trailing_zeros,
    v_bcnt_u32=lambda x, total: np.bitwise_count(x) + total,
)
define(
    "u32 = u32",
    "_u32",
    v_add3=add,
    v_xad=lambda a, b, c: (a ^ b) + c,
    v_lshl_add=lambda a, n, c: left(a, n) + c,
    v_add_lshl=lambda a, b, n: left(a + b, n),
    v_ffbh=leading_zeros,
)
for n in (16, 32, 64):
    count = "u16" if n == 16 else "u32"
    define(f"u{n} = {count} u{n}", f"_b{n}", v_lshlrev=swapped(left), v_lshrrev=swapped(right))
    define(f"i{n} = {count} i{n}", f"_i{n}", v_ashrrev=swapped(right))
    for t in (f"u{n}", f"i{n}"):
        for name, order in (ORDERS | {"ne": operator.ne}).items():
            define(f"mask = {t}", **{f"v_cmp_{name}_{t}": order})
for t in ("u16", "i16", "u32", "i32"):
    define(f"{t} = {t}", f"_{t}", v_add=add, v_sub=subtract, v_subrev=swapped(subtract))
    define(f"{t} = {t}", f"_{t}", v_mul_lo=operator.mul, v_min=np.minimum, v_max=np.maximum)
for t in ("u32", "i32"):
    define(f"{t} = {t}", f"_{t}", v_min3=folded(np.minimum), v_max3=folded(np.maximum))
    define(f"{t} = {t}", f"_{t}", v_med3=median, v_bfe=lambda x, at, n: field(x, at, n & 31))
    define(
        f"{t} = {t}",
        f"_{t}_{t[0]}24",
        v_mul=lambda a, b: low24(a) * low24(b),
        v_mul_hi=lambda a, b: high_product(low24(a), low24(b)),
        v_mad=lambda a, b, c: low24(a) * low24(b) + c,
    )
define("u16 = u16", v_mad_legacy_u16=lambda a, b, c: a * b + c)
define("u32 = u32 u32 mask", v_cndmask_b32=lambda a, b, mask: np.where(mask, b, a))
for signature, plus, minus in [("u32", "add", "sub"), ("u32 u32 mask", "addc", "subb")]:
    define(
        f"u32 mask = {signature}",
        "_co_u32",
        **{f"v_{plus}": carried(add), f"v_{minus}": carried(subtract)},
        **{f"v_{minus}rev": carried(lambda a, b, *borrow: subtract(b, a, *borrow))},
    )
define("u64 = u64", v_mov_b64=same)
define("u64 = u64 u32 u64", v_lshl_add_u64=lambda a, n, c: (a << (n & 7)) + c)
define(
    "u64 mask = u32 u32 u64",
    v_mad_u64_u32=lambda a, b, c: (total := a.astype(np.uint64) * b + c, total < c),
)
define(
    "i64 mask = i32 i32 i64",
    v_mad_i64_i32=lambda a, b, c: (total := wide(a) * b + c, total < 0),
)
define("i32 = i32", v_dot4_i32_i8=dot_of_bytes)
define("i32 = i32 i32 old", v_dot4c_i32_i8=dot_of_bytes)

# Vector instructions on floats.
for t in ("f16", "f32", "f64"):
    define(
        f"{t} = {t}",
        f"_{t}",
        v_add=add,
        v_sub=subtract,
        v_subrev=swapped(subtract),
        v_mul=operator.mul,
        v_fma=fma,
        v_min=minimum,
        v_max=maximum,
        v_floor=np.floor,
        v_ceil=np.ceil,
        v_trunc=np.trunc,
        v_rndne=np.rint,
        v_fract=lambda x: np.minimum(x - np.floor(x), 1 - np.finfo(x.dtype).epsneg),
        v_frexp_mant=lambda x: np.frexp(x)[0],
    )
    define(f"mask = {t} u32", f"_{t}", v_cmp_class=floats.is_class)
    for name, order in FLOAT_ORDERS.items():
        opposite = "u" if name == "o" else f"n{name}"
        define(f"mask = {t}", f"_{t}", **{f"v_cmp_{name}": order})
        define(f"mask = {t}", f"_{t}", **{f"v_cmp_{opposite}": lambda a, b, f=order: ~f(a, b)})
for t in ("f32", "f64"):
    define(f"{t} = {t} {t} old", f"_{t}", v_fmac=fma)
    define(f"{t} = {t} i32", f"_{t}", v_ldexp=np.ldexp)
    define(f"i32 = {t}", f"_{t}", v_frexp_exp_i32=lambda x: np.frexp(x)[1])
    # These three only appear in LLVM's division, which is correctly rounded. So the last of them
    # divides, and the scaling that keeps the steps before it in range is left out.
    define(f"{t} mask = {t}", f"_{t}", v_div_scale=lambda x, *_: (x, np.False_))
    define(f"{t} = {t}", f"_{t}", v_div_fmas=lambda a, b, c: c, v_div_fixup=lambda _, d, n: n / d)
    for integer in ("u32", "i32"):
        define(f"{t} = {integer}", **{f"v_cvt_{t}_{integer}": same})
        define(f"{integer} = {t}", **{f"v_cvt_{integer}_{t}": floats.to_integer(TYPES[integer])})
for to, of in [("f32", "f16"), ("f16", "f32"), ("f32", "f64"), ("f64", "f32")]:
    define(f"{to} = {of}", **{f"v_cvt_{to}_{of}": same})
for n in range(4):
    define("f32 = u32", **{f"v_cvt_f32_ubyte{n}": lambda x, n=n: x >> 8 * n & 255})
define("f16 = i16", v_cvt_f16_i16=same)
define("f16 = u16", v_cvt_f16_u16=same)
define("u32 = f16", v_pack_b32_f16=pack)
define("u16 = f32", v_cvt_pk_fp8_f32=floats.to_two_fp8)
define("f64 = f64", v_rcp_f64=np.reciprocal)
define(
    "f32 = f32",
    "_f32",
    v_fmaak=fma,
    v_fmamk=fma,
    v_min3=folded(minimum),
    v_max3=folded(maximum),
    v_med3=lambda a, b, c: np.where(np.isnan(m := median(a, b, c)), np.fmin(np.fmin(a, b), c), m),
    v_exp=approximate(np.exp2),
    v_log=approximate(np.log2),
    v_sqrt=approximate(np.sqrt),
    v_rsq=approximate(lambda x: 1 / np.sqrt(x)),
    v_rcp=approximate(np.reciprocal),
    v_rcp_iflag=approximate(np.reciprocal),
)
