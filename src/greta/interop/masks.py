"""Attention under a mask, written once for PyTorch and JAX.

A general mask (a pattern) goes to the kernels as it is. A padding mask becomes a page table that
lists only the visible keys. The padding then has no part in any sum, and cannot change a result's
bits.
"""

from collections.abc import Callable
from typing import Any

from greta.errors import InvalidArgument


def attend(xp: Any, op: Callable[..., Any], q: Any, k: Any, mask: Any, causal: bool) -> Any:
    """`xp` is the array library, and `op(q, keys, counts, pattern)` the attention over k and v."""
    if q.ndim != 4 or k.ndim != 4 or mask is None or mask.ndim == 4:
        return op(q, None, None, mask)
    batch, _, tokens, _ = q.shape
    shapes = ((batch, k.shape[2]), (batch, tokens, k.shape[2]))
    if tuple(mask.shape) not in shapes or "float" in str(mask.dtype) or len(k) != batch:
        raise InvalidArgument(
            f"attention: for q of shape {tuple(q.shape)} and k of {tuple(k.shape)}, mask must be "
            f"booleans of shape {shapes[0]} or {shapes[1]}, or have four axes, but it is "
            f"{mask.dtype} of {tuple(mask.shape)}"
        )
    if mask.ndim == 3:
        return op(q, None, None, mask[:, None] != 0)
    visible = mask != 0
    counts = visible.sum(-1)
    sequence = (xp.ones_like(visible.reshape(batch, -1).sum(-1)).cumsum(0) - 1)[:, None]
    order = xp.argsort(~visible * 1, stable=True)  # the visible keys first
    first = sequence * (k.shape[1] * k.shape[2])

    if not causal or tokens == 1:
        return op(q, order + first, counts, None)
    if tokens > k.shape[2]:
        raise InvalidArgument(f"attention: {tokens} queries are not among {k.shape[2]} masked keys")
    # The causal mask aligns the last query with the last key, so padded queries move to the front.
    moved = xp.argsort(visible[:, -tokens:] * 1, stable=True)
    mixed = op(q[sequence, :, moved].swapaxes(1, 2), order + first, counts, None)
    return mixed[sequence, :, xp.argsort(moved)].swapaxes(1, 2)
