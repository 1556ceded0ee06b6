"""Support tests that several kernels share."""

from greta.drivers.protocol import DeviceInfo
from greta.intents.products import UNPACKED, Layer


def to_packed_product(intent: Layer) -> str | None:
    """Why no kernel that reads packed weights can serve this."""
    if UNPACKED in (*intent.format, *(intent.up_format or ())):
        return "the weight is a plain Tensor, not a packed Weight"
    if intent.up_format and (intent.up_format != intent.format or len(intent.format) > 1):
        return "the gate and up weights are not all of one format"
    return None


def to_portable_product(intent: Layer, device: DeviceInfo) -> str | None:
    if intent.norm_eps is not None:
        return "the norm has a kernel of its own"
    return to_packed_product(intent)
