"""Quantised weights as the tools that make them save them, and what those tools decode them to.

Each kind takes a matrix, and gives its tensors by their endings, with float32 values or None. The
packages behind None are too heavy to install, so `RECORDED` holds digests of their results.
"""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from tests.support.devices import needs
from tests.support.portable_model import noise

FP8 = torch.float8_e4m3fn


class Kind(NamedTuple):
    format: str  # that greta gives it
    config: Callable[[], dict]
    quantise: Callable[[torch.Tensor], tuple[dict, torch.Tensor | None]]


def _noise(name, dtype, *shape):
    return torch.from_numpy(
        noise(f"{name}{shape}", int(np.prod(shape)), dtype).reshape(shape).copy()
    )


def _scales(size, *shape):
    return (1 + _noise("scales", "u1", *shape) / 256) * size


def _fp8(tile, ending, matrix, shape=None):
    """torch's own float8 decodes the codes. Tiles may overhang."""
    tile = [side or size for side, size in zip(tile, matrix.shape, strict=True)]
    scales = _scales(
        2**-8 / 3, *(-(-size // side) for size, side in zip(matrix.shape, tile, strict=True))
    )
    each = scales.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)
    each = each[: matrix.shape[0], : matrix.shape[1]]
    codes = (matrix / each).to(FP8)
    stored = scales if shape is None else scales.reshape(shape(*scales.shape))
    return {"weight": codes, ending: stored, "input_scale": torch.tensor(0.5)}, codes.float() * each


def _gptq(group, matrix):
    rows, depth = matrix.shape
    parts = dict(
        qweight=_noise("codes", "<i4", depth // 8, rows),
        qzeros=_noise("zeros", "<i4", depth // group, rows // 8),
        scales=_scales(2**-7, depth // group, rows).half(),
        g_idx=torch.arange(depth, dtype=torch.int32) // group,
        bias=torch.zeros(rows, dtype=torch.float16),
    )
    return parts, None


def _awq(group, matrix):
    rows, depth = matrix.shape
    parts = _gptq(group, matrix)[0]
    codes = _noise("codes", "<i4", depth, rows // 8)
    return dict(qweight=codes, qzeros=parts["qzeros"], scales=parts["scales"]), None


def _modelopt_nvfp4(matrix):
    rows, depth = matrix.shape
    parts = dict(
        weight=_noise("codes", "u1", rows, depth // 2),
        weight_scale=(_noise("factors", "u1", rows, depth // 16) % 127).view(FP8),
        weight_scale_2=torch.tensor(1.7e-4),
        input_scale=torch.tensor(0.5),
    )
    return parts, None


def _scheme(preset, **changes):
    try:
        from compressed_tensors.compressors.format import infer_module_format
        from compressed_tensors.quantization import preset_name_to_scheme
    except ModuleNotFoundError:
        needs("the package compressed-tensors")
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    scheme.format = infer_module_format(torch.nn.Linear, scheme)
    return scheme


def _compressed_config(preset, **changes):
    scheme = _scheme(preset, **changes)
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=scheme.format.value)
    return config.model_dump(mode="json")


def _compressed(preset, matrix, **changes):
    """The package chooses the scales, packs and unpacks, but multiplies in float32 here."""
    scheme = _scheme(preset, **changes)
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    options, matrix = scheme.weights, matrix.bfloat16()
    groups = matrix.reshape(len(matrix), -1, options.group_size or matrix.shape[1])
    state, whole = {"weight": matrix}, None
    if options.strategy == "tensor_group":
        whole = state["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        groups.amin(-1), groups.amax(-1), options, whole
    )
    compressor = BaseCompressor.get_value_from_registry(scheme.format.value)
    parts = compressor.compress(state, scheme)
    if options.num_bits == 4 and options.type == "float":  # Its decompress rounds to bfloat16.
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        levels = unpack_fp4_from_uint8(parts["weight_packed"], *matrix.shape).float()
        scales = compressor._decompress_scale(parts["weight_scale"], torch.float32)
        return parts, dequantize(levels, scales, args=options, global_scale=whole)
    wide = parts | {"weight_scale": parts["weight_scale"].float()}
    return parts, compressor.decompress(wide, scheme)["weight"]


def _of_compressed_tensors(format, preset, **changes):
    return Kind(
        format,
        partial(_compressed_config, preset, **changes),
        partial(_compressed, preset, **changes),
    )


def _config(method, **options):
    return partial(dict, quant_method=method, **options)


KINDS = {
    "fp8-tensor": Kind(
        "fp8",
        _config("modelopt", quant_algo="FP8"),
        partial(_fp8, (0, 0), "weight_scale", shape=lambda *_: ()),
    ),
    "fp8-tiles": Kind(
        "fp8_64",
        _config("fp8", fmt="e4m3", weight_block_size=[128, 128]),
        partial(_fp8, (128, 128), "weight_scale_inv"),
    ),
    "fp8-modelopt-tiles": Kind(
        "fp8_64",
        _config("modelopt", quant_algo="FP8_PB_WO"),
        partial(_fp8, (32, 64), "weight_scale", shape=lambda down, across: (down, 1, across, 1)),
    ),
    "nvfp4-modelopt": Kind(
        "nvfp4_scaled", _config("modelopt", quant_algo="NVFP4"), _modelopt_nvfp4
    ),
    "gptq": Kind("int4_128", _config("gptq", bits=4, desc_act=False), partial(_gptq, 128)),
    "awq": Kind("int4_32", _config("awq", bits=4, version="gemm"), partial(_awq, 64)),
    "compressed-fp8-rows": _of_compressed_tensors("fp8", "FP8_DYNAMIC"),
    "compressed-nvfp4": _of_compressed_tensors("nvfp4_scaled", "NVFP4A16"),
    "compressed-mxfp4": _of_compressed_tensors("mxfp4", "MXFP4A16"),
    "compressed-int4": _of_compressed_tensors("int4_32", "W4A16", group_size=32),
    "compressed-int4-zeros": _of_compressed_tensors("int4_128", "W4A16_ASYM"),
}

# For a matrix of this shape, with scales widened to float32.
SHAPE = (160, 384)
RECORDED = {
    "gptq": "97d2acba6acacaa1",  # auto-gptq 0.7.1: qlinear_cuda_old.QuantLinear, on the identity
    "awq": "899ae1d0f2b21a7a",  # autoawq 0.2.7: packing_utils.dequantize_gemm
    "nvfp4-modelopt": "f33a3543e09420b5",  # nvidia-modelopt 0.49.0: NVFP4QTensor.dequantize
}


def digest(values):
    """Adding zero gives all zeros one sign."""
    return hashlib.sha256((np.asarray(values, "<f4") + np.float32(0)).tobytes()).hexdigest()[:16]
