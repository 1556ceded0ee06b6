"""greta's ops on PyTorch's tensors, and a switch for whole models. For inference only."""

from greta.interop.torch.models import switch
from greta.interop.torch.ops import attention, layer_norm, linear, rms_norm

__all__ = ["attention", "layer_norm", "linear", "rms_norm", "switch"]
