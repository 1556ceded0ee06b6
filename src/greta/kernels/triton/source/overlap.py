"""Keeping memory busy from one product to the next, where launches overlap.

`pace` is how many turns before its end a product lets the next kernels start, then what it asks L2
for while it waits for the last: the groups that do, the bytes between their pieces, and of each.
No kernel writes weights, so reading them needs no wait.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import Scalar, Several, wide


@triton.jit
def begin_product(weights: Several, pace: Several, turns: Scalar, OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        lead, groups, spacing, length = pace
        if lead > turns:
            tl.extra.cuda.gdc_launch_dependents()
        if tl.program_id(0) < groups:
            for side in tl.static_range(len(weights)):
                tl.inline_asm_elementwise(
                    "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; "
                    "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
                    "=r,l,r",
                    [weights[side].to(tl.int64) + wide(tl.program_id(0)) * spacing, length],
                    tl.int32,
                    is_pure=False,
                    pack=1,
                )
        tl.extra.cuda.gdc_wait()


@triton.jit
def near_end(pace: Several, left: Scalar, OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.eq.s32 p, $1, $2; @p griddepcontrol.launch_dependents; }",
            "=r,r,r",
            [left, pace[0]],
            tl.int32,
            is_pure=False,
            pack=1,
        )
