"""greta as one of transformers' attention implementations.

Padding arrives as a mask [batch, 1, 1, keys], and causal masking applies on top of it. Not every
model passes its sliding window to the attention function, so the mask signals one by having the
dtype `_WINDOWED`. Any other pattern arrives in full, as [batch, 1, tokens, keys].
"""

from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import masking_utils

from greta.errors import Unsupported
from greta.intents import Phase
from greta.interop.torch import ops

_WINDOWED = torch.uint8
_REFUSED = ("head_mask", "dropout", "output_attentions")


def install(model: Any, phase: Phase) -> bool:
    """False if the model computes attention by itself, or in a way that greta cannot."""
    replaceable = model._supports_sdpa or model._supports_flex_attn
    if not (replaceable and model._can_set_attn_implementation()):
        return False
    name = f"greta_{phase}"
    transformers.AttentionInterface.register(name, partial(_attention, phase))
    transformers.AttentionMaskInterface.register(name, _mask)
    model.set_attn_implementation(name)
    return True


def _mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    **rest: Any,
) -> Tensor | None:
    config, window = rest.get("config"), rest.get("local_size")
    causal = (
        rest.pop("allow_is_causal_skip", False)  # No other mask is combined with it.
        and not getattr(config, "attention_chunk_size", None)
        and window in (None, getattr(config, "sliding_window", None))
        and not isinstance(q_offset, Tensor)
        and q_offset + q_length == kv_offset + kv_length  # The cache has no empty slots.
    )
    if causal or rest.get("mask_function") is masking_utils.bidirectional_mask_function:
        padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if padding is not None:
            padding = padding[:, None, None, kv_offset : kv_offset + kv_length]
        if not window:
            return padding
        everything = torch.ones((1, 1, 1, kv_length), dtype=_WINDOWED, device=rest["device"])
        return everything if padding is None else padding.to(_WINDOWED)
    return masking_utils.sdpa_mask(
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        attention_mask=attention_mask,
        **rest | dict(allow_is_causal_skip=False, allow_is_bidirectional_skip=False),
    )


def _attention(
    phase: Phase,
    layer: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    mask, window = attention_mask, None
    if mask is not None and mask.dtype == _WINDOWED and mask.shape[1:3] == (1, 1):
        mask, window = mask.bool(), sliding_window or layer.config.sliding_window
    unknown = [name for name in _REFUSED if isinstance(rest.get(name), Tensor) or rest.get(name)]
    if mask is not None and (
        mask.ndim != 4 or not (mask.dtype == torch.bool or mask.is_floating_point())
    ):
        unknown.append(f"mask of {mask.dtype} and shape {tuple(mask.shape)}")
    if unknown:
        raise Unsupported(
            f"greta's attention has no {' or '.join(unknown)}; "
            'model.set_attn_implementation("eager") keeps only its products and norms'
        )
    causal = getattr(layer, "is_causal", True) if is_causal is None else is_causal
    padding = mask is None or (mask.dtype == torch.bool and mask.shape[1:3] == (1, 1))
    if position_bias is not None:  # The bias is indexed by position, so padding must stay in place.
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, position_bias, -torch.inf)
        else:
            mask = position_bias if mask is None else position_bias + mask
    elif mask is not None and padding:
        mask = mask[:, 0, 0].expand(len(q), -1)
    options: dict[str, Any] = dict(window=window, scale=scaling, softcap=softcap, sinks=s_aux)
    q, k = q.to(v.dtype), k.to(v.dtype)
    mixed = ops.attention(q, k, v, mask, causal=causal and padding, phase=phase, **options)
    return mixed.transpose(1, 2).contiguous(), None
