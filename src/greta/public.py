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
from greta.ops.kv_cache import KVCache
from greta.ops.planner import Plan, plan
from greta.ops.products import gated_mlp, gemm, linear, mixture_of_experts
from greta.ops.rows import embedding, layer_norm, rms_norm, sample, softmax
from greta.ops.weight import Weight
from greta.runtime.device import Device, device
from greta.runtime.event import Event
from greta.runtime.graph import Graph
from greta.runtime.memory import Memory
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

# The programming model's own names.
GretaAttention = Attention
GretaGEMM = GEMM
GretaGraph = Graph
GretaMemory = Memory
GretaNorm = Norm
GretaStream = Stream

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
    "attention",
    "cast",
    "copy",
    "device",
    "embedding",
    "fill",
    "from_dlpack",
    "gated_mlp",
    "gemm",
    "hardware",
    "layer_norm",
    "linear",
    "mixture_of_experts",
    "mul",
    "paged_attention",
    "plan",
    "profile",
    "rms_norm",
    "rope",
    "rope_cache",
    "sample",
    "softmax",
    "telemetry",
]
