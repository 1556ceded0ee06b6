"""Reads `quantization_config`, and refuses unsupported schemes before the weights download."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from greta.errors import ModelError
from greta.llm.settings import Settings
from greta.runtime.layout import Shape

KEY = "quantization_config"
ACT_ORDER = "act-order, in which a group's columns are scattered over the row"

_COMPRESSED_FORMATS = (
    *("dense", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"),
    *("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"),
)


class Scheme(NamedTuple):
    """What the tensors' own names, types and shapes cannot tell."""

    method: str = ""
    tile: Shape = ()  # the rows and columns of FP8 that share a scale
    zero_bias: int = 0  # added to each stored zero point: 1 for GPTQ v1


def read_scheme(config: Settings) -> Scheme:
    options = config.section(KEY)
    if not options.values:
        options = config.section("text_config").section(KEY)
    if not options.values:
        return Scheme()
    options = replace(options, where=f"{options.where}'s {KEY}")
    implied = "modelopt" if options.get("quant_algo") else None
    return options.choice("quant_method", _METHODS, implied)(options)


def _fp8(options: Settings) -> Scheme:
    _require(options, "fmt", "e4m3")
    return Scheme("fp8", _tile(options, "weight_block_size"))


def _modelopt(options: Settings) -> Scheme:
    _require(options, "quant_algo", *_MODELOPT_ALGORITHMS)
    return Scheme("modelopt")


def _gptq(options: Settings) -> Scheme:
    _require(options, "bits", 4)
    key = "checkpoint_format" if options.get("checkpoint_format") else "format"
    _require(options, key, "gptq", "gptq_v2")
    options.refuse("is_marlin_format")
    grouped = options.get("group_size") != -1
    if options.flag("desc_act") and grouped and not options.flag("static_groups"):
        raise _unsupported(options, f"desc_act, that is {ACT_ORDER}")
    return Scheme("gptq", zero_bias=int(options.get(key) != "gptq_v2"))


def _awq(options: Settings) -> Scheme:
    _require(options, "bits", 4)
    _require(options, "version", "gemm", "GEMM")
    _require(options, "zero_point", True)
    return Scheme("awq")


def _compressed_tensors(options: Settings) -> Scheme:
    _require(options, "format", *_COMPRESSED_FORMATS)
    options.refuse("transform_config")
    if (sparsity := options.section("sparsity_config").get("format", "dense")) != "dense":
        raise _unsupported(options, f"sparsity in the format {sparsity!r:.40}")
    groups, tiles = options.section("config_groups"), set()
    for weights in (groups.section(name).section("weights") for name in groups.values):
        kind = f"{weights.get('type', 'int')!s:.20}{weights.get('num_bits', 8)!s:.20}"
        if weights.values and kind not in ("int4", "float4", "float8"):
            raise _unsupported(options, f"weights of {kind}")
        if weights.get("actorder") in (True, "group", "dynamic"):
            raise _unsupported(options, ACT_ORDER)
        tiles |= {_tile(weights, "block_structure")} - {()}
    if len(tiles) > 1:
        raise _unsupported(options, "more than one block_structure")
    return Scheme("compressed-tensors", next(iter(tiles), ()))


_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": lambda options: Scheme("mxfp4"),
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
}


def _tile(options: Settings, key: str) -> Shape:
    return tuple(map(int, options.numbers(key, 2))) if options.get(key) else ()


def _require(options: Settings, key: str, *allowed: object) -> None:
    """An option that is absent has the first of those values."""
    if (value := options.get(key, allowed[0])) not in allowed:
        known = " or ".join(map(repr, allowed))
        raise _unsupported(options, f"{key} = {value!r:.40} and not {known}")


def _unsupported(options: Settings, what: str) -> ModelError:
    return ModelError(
        f"{options.where} has {what}, which greta does not support; use another quantisation, or "
        "a GGUF file"
    )
