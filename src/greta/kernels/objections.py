"""Support tests that several kernels share."""

from dataclasses import replace

from greta.drivers.protocol import DeviceInfo
from greta.intents.experts import ExpertLinear
from greta.intents.formats import FORMATS
from greta.intents.products import UNPACKED, FusedProduct
from greta.intents.rope import RoPE, RoPECache


def to_packed_product(intent: FusedProduct) -> str | None:
    """Why no kernel that reads packed weights can serve this."""
    if UNPACKED in (*intent.format, *(intent.up_format or ())):
        return "the weight is a plain Tensor, not a packed Weight"
    if intent.up_format and (intent.up_format != intent.format or len(intent.format) > 1):
        return "the gate and up weights are not all of one format"
    return None


def to_plain_rope(intent: RoPE, device: DeviceInfo) -> str | None:
    has_norms = isinstance(intent, RoPECache) and intent.norm_eps is not None
    return "the heads' norms have a kernel of their own" if has_norms else None


def to_portable_product(intent: FusedProduct, device: DeviceInfo) -> str | None:
    if intent.norm_eps is not None:
        return "the norm has a kernel of its own"
    if isinstance(intent, ExpertLinear) and intent.combine:
        return "portable mode does not cover experts with biases or a gating of their own"
    for format in (FORMATS[name] for name in intent.format if name != UNPACKED):
        if not format.scale_type.portable:
            return (
                f"portable mode does not cover the {format.scale_type.name} scales of {format.name}"
            )
    return to_packed_product(intent)


def to_portable_staged_product(intent: FusedProduct, device: DeviceInfo) -> str | None:
    """For a kernel that applies a Linear's norm as it stages the rows."""
    bare = intent if isinstance(intent, ExpertLinear) else replace(intent, norm_eps=None)
    return to_portable_product(bare, device)
