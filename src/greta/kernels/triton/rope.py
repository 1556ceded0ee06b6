"""RoPE and the write to the cache, on CUDA and HIP."""

from dataclasses import replace

from greta import dtypes
from greta.intents import RoPE, RoPECache
from greta.kernels import arguments, objections
from greta.kernels.operands import dense, next_power_of_two, tiles
from greta.kernels.table import Encoder, Kernel, as_portable
from greta.kernels.triton.launch import Options, Varying, launch
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out


def _rope(work: Encoder, intent: RoPE, out: Tensor, **given: Tensor) -> None:
    s = arguments.rope(work, intent, out, **given)
    batch, heads, tokens, dim = out.shape
    sizes = map(Varying, (s.table_width, s.tokens, s.pages, s.page_size))
    scales = {name: Out(given[name]) for name in ("key_scales", "value_scales") if name in given}
    norms = None
    if isinstance(intent, RoPECache) and intent.norm_eps is not None:
        gains = (dense(work, given[name], dtypes.float32) for name in ("q_norm", "k_norm"))
        norms = (*gains, float(intent.norm_eps))
    # With many tokens, a thread takes several heads, which share its sines and cosines.
    elements, warps = (1024, 1) if batch * tokens > work.info.sms else (512, 4)
    together = max(1, elements // next_power_of_two(dim))
    launch(
        work,
        "rope.rope",
        batch * tokens * (tiles(heads, together) + tiles(s.kv_heads, together)),
        Options(warps),
        0,
        2 * sum(x.nbytes for x in (s.q, s.k, s.v) if x is not None),
        q=s.q,
        q_stride=s.q_stride,
        out=Out(out),
        positions=s.positions,
        turns=s.turns,
        k=None if s.keys is None else (s.k, s.k_stride, Out(s.keys)),
        v=None if s.values is None else (s.v, s.v_stride, Out(s.values)),
        key_scales=scales.get("key_scales"),
        value_scales=scales.get("value_scales"),
        paging=None if s.keys is None else (s.page_table, *sizes),
        norms=norms,
        heads=Varying(heads),
        kv_heads=Varying(s.kv_heads),
        scale=float(intent.scale),
        DIM=dim,
        ROTARY=intent.rotary_dim,
        INTERLEAVED=intent.interleaved,
        WIDTH=next_power_of_two(dim),
        HEADS=together,
        PORTABLE=intent.numerics == "portable",
    )


_KERNEL = Kernel(RoPE, "rope", "fused vector", "one pass, in float32", _rope)
KERNELS = [_KERNEL, *as_portable(replace(_KERNEL, objection=objections.to_plain_rope))]
