"""What `greta` exports."""

from greta import hardware, telemetry
from greta.custom import Kernel
from greta.diagnostics.profile import Profile, profile
from greta.errors import (
    CaptureError,
    Closed,
    CompileError,
    DeviceLost,
    DeviceUnavailable,
    Error,
    InvalidArgument,
    ModelError,
    OutOfMemory,
    Unsupported,
)
from greta.intents import GEMM, Attention, GatedMLP, Linear, MixtureOfExperts, Norm
from greta.intents.blocks import Blocks
from greta.interop.arrays import from_dlpack
from greta.llm import LLM, Completion
from greta.ops.attention import attention, paged_attention, rope, rope_cache
from greta.ops.elementwise import add, cast, copy, fill, mul
from greta.ops.fuse import fuse
from greta.ops.indexing import concat, stack, take
from greta.ops.kv_cache import KVCache
from greta.ops.maths import (
    abs,
    clip,
    equal,
    erf,
    exp,
    gelu,
    isfinite,
    log,
    maximum,
    minimum,
    relu,
    rsqrt,
    sigmoid,
    silu,
    sqrt,
    tanh,
    where,
)
from greta.ops.planner import Plan, plan
from greta.ops.products import gated_mlp, gemm, linear, mixture_of_experts
from greta.ops.reductions import argmax, cumulative_sum, max, mean, min, sum
from greta.ops.rows import embedding, layer_norm, rms_norm, sample, softmax
from greta.ops.top_k import top_k
from greta.ops.weight import Weight
from greta.runtime.device import Device, device
from greta.runtime.event import Event
from greta.runtime.graph import Graph
from greta.runtime.memory import Memory
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

# Aliases with a `Greta` prefix.
GretaAttention = Attention
GretaGEMM = GEMM
GretaGraph = Graph
GretaMemory = Memory
GretaNorm = Norm
GretaStream = Stream

# These stay out of `__all__`, so that `from greta import *` does not hide Python's own.
LIKE_BUILTINS = {"abs": abs, "max": max, "min": min, "sum": sum}

__all__ = [
    "GEMM",
    "LLM",
    "Attention",
    "Blocks",
    "CaptureError",
    "Closed",
    "CompileError",
    "Completion",
    "Device",
    "DeviceLost",
    "DeviceUnavailable",
    "Error",
    "Event",
    "GatedMLP",
    "Graph",
    "GretaAttention",
    "GretaGEMM",
    "GretaGraph",
    "GretaMemory",
    "GretaNorm",
    "GretaStream",
    "InvalidArgument",
    "KVCache",
    "Kernel",
    "Linear",
    "Memory",
    "MixtureOfExperts",
    "ModelError",
    "Norm",
    "OutOfMemory",
    "Plan",
    "Profile",
    "Stream",
    "Tensor",
    "Unsupported",
    "Weight",
    "add",
    "argmax",
    "attention",
    "cast",
    "clip",
    "concat",
    "copy",
    "cumulative_sum",
    "device",
    "embedding",
    "equal",
    "erf",
    "exp",
    "fill",
    "from_dlpack",
    "fuse",
    "gated_mlp",
    "gelu",
    "gemm",
    "hardware",
    "isfinite",
    "layer_norm",
    "linear",
    "log",
    "maximum",
    "mean",
    "minimum",
    "mixture_of_experts",
    "mul",
    "paged_attention",
    "plan",
    "profile",
    "relu",
    "rms_norm",
    "rope",
    "rope_cache",
    "rsqrt",
    "sample",
    "sigmoid",
    "silu",
    "softmax",
    "sqrt",
    "stack",
    "take",
    "tanh",
    "telemetry",
    "top_k",
    "where",
]
