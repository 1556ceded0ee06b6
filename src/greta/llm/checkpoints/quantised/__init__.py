"""Quantised checkpoints, which spread a weight over several tensors: codes, scales and zero points.

Each weight becomes one `Blocks`, whose rows are converted only as they go to the device.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.errors import ModelError
from greta.intents.blocks import Blocks
from greta.intents.formats import FORMATS
from greta.llm.checkpoints.base import Stored
from greta.llm.checkpoints.quantised import floats, integers
from greta.llm.checkpoints.quantised.parts import Parts
from greta.llm.checkpoints.quantised.scheme import KEY, Scheme, read_scheme
from greta.llm.config import Config

__all__ = ["KEY", "Scheme", "assemble", "read_scheme", "with_gguf_scales", "without_idle_biases"]

# Other engines quantise activations and the KV cache with these, which greta does not.
_FOR_ACTIVATIONS = re.compile(
    r"[._](input|activation)_(scale|scale_ub|global_scale|zero_point)$"
    r"|\.(q|k|v|kv|prob|output)_(scale|zero_point)$"
)


def assemble(
    stored: Mapping[str, Array], scheme: Scheme, folder: Path
) -> dict[str, Array | Blocks]:
    """The tensors of safetensors files, with each quantised weight under its plain name."""
    left = {name: x for name, x in stored.items() if not _FOR_ACTIVATIONS.search(name)}
    weights: dict[str, Array | Blocks] = {}
    for name in list(left):
        if name in left and (found := _weight(name, left, scheme, folder)):
            weights[found[0]] = found[1]
    for name, values in left.items():
        if values.dtype not in dtypes.FLOATS or name in weights:
            raise ModelError(
                f"{folder} has the tensor {name!r} of type {values.dtype}, which is no part of a "
                "quantised weight that greta reads; use another quantisation, or a GGUF file"
            )
    return weights | left


def _weight(
    name: str, left: dict[str, Array], scheme: Scheme, folder: Path
) -> tuple[str, Blocks] | None:
    """The weight whose codes that tensor holds, if any. Its parts are taken out of `left`."""
    dtype, module, last = left[name].dtype, *name.rpartition(".")[::2]

    def parts(stem: str) -> Parts:
        return Parts(left, stem, str(folder))

    if last == "qweight" and scheme.method in ("gptq", "awq"):
        read = integers.gptq if scheme.method == "gptq" else integers.awq
        return f"{module}.weight", read(parts(f"{module}."), scheme)
    if last == "weight_packed":
        read_packed = integers.compressed if dtype == np.int32 else floats.compressed_fp4
        return f"{module}.weight", read_packed(parts(f"{module}.weight"))
    if last.endswith("_blocks") and dtype == np.uint8:
        return (stem := name.removesuffix("_blocks")), floats.gpt_oss_mxfp4(parts(stem))
    if f"{name}_scale_2" in left:
        return name, floats.modelopt_nvfp4(parts(name))
    if dtype == dtypes.float8 and not last.endswith(("_scale", "_zero_point")):
        return name, floats.fp8(parts(name), scheme)
    return None


def without_idle_biases(tensors: Mapping[str, Stored], config: Config) -> dict[str, Stored]:
    """AutoGPTQ saves a bias of zeros for a layer that has none."""

    def is_zero_bias(name: str) -> bool:
        weight, values = tensors.get(name.removesuffix("bias") + "weight"), tensors[name].values
        packed = weight and isinstance(weight.values, Blocks) and FORMATS[weight.values.format]
        return bool(packed and packed.zero_points) and not np.any(np.asarray(values))

    zeros = {name for name in tensors if name.endswith(".bias") and is_zero_bias(name)}
    idle = zeros and zeros - config.shapes().keys()
    return {name: stored for name, stored in tensors.items() if name not in idle}


def with_gguf_scales(
    tensors: Mapping[str, Array | Blocks], path: Path
) -> dict[str, Array | Blocks]:
    """GGUF keeps the scale of an NVFP4 weight, or of each expert, in a tensor of its own."""
    joined = {name: x for name, x in tensors.items() if not _FOR_ACTIVATIONS.search(name)}
    for name, weight in tensors.items():
        if isinstance(weight, Blocks) and weight.format == "nvfp4" and weight.ndim > 1:
            stem = name.removesuffix("weight")
            if isinstance(scale := joined.get(f"{stem}scale"), np.ndarray):
                del joined[f"{stem}scale"]
                parts = Parts({f"{stem}scale": scale}, stem, str(path))
                joined[name] = floats.gguf_nvfp4(weight, parts)
    return joined
