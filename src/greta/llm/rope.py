"""RoPE's frequencies, for each scaling method: linear, dynamic NTK, Llama 3, YaRN and LongRoPE."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from greta.dtypes import Array
from greta.intents.portable import host
from greta.llm.settings import Settings


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each rotated pair
    positions: int  # the longest context that it supports
    scale: float = 1
    # Some scalings depend on the sequence's length. Cached keys cannot be rotated again, so the
    # context length decides: beyond `switch` tokens, `extended` gives the frequencies.
    switch: int | None = None
    extended: Callable[[int], Array] | None = field(default=None, compare=False, repr=False)
    usual: int | None = None  # a cap on the default context length

    def off(self) -> "Rope":
        """For a layer without RoPE."""
        return Rope((), self.positions)

    def options(self) -> dict[str, Any]:
        """The keyword arguments of `rope` and `rope_cache`."""
        pairs = self.frequencies
        return {"frequencies": pairs, "rotary_dim": 2 * len(pairs), "scale": self.scale}

    def within(self, context: int) -> "Rope":
        if self.switch is None or self.extended is None or context <= self.switch:
            return self
        return replace(self, frequencies=_listed(self.extended(context)))


_KNOWN = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "finetuned"),
    *("original_max_position_embeddings", "max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "attention_factor"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attn_factor"),
}
# Older files keep these beside the block of RoPE's settings.
_OUTER = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")


def block_of(settings: Settings) -> Settings:
    """The config's RoPE section. `rope_scaling` wins over `rope_parameters`, as it is the one that
    users add by hand."""
    newer, older = settings.section("rope_parameters"), settings.section("rope_scaling")
    kept = {key: newer.values[key] for key in _OUTER if key in newer.values}
    return older.over(kept) if older.values else newer


def blocks_by_layer(settings: Settings) -> tuple[Settings, Settings]:
    """The RoPE sections of full and of sliding-window layers. `rope_scaling` applies only to the
    first."""
    blocks, kinds = settings.section("rope_parameters"), {"full_attention", "sliding_attention"}
    if blocks.values.keys() & kinds:
        blocks.refuse(*sorted(blocks.values.keys() - kinds))
        full = settings.section("rope_scaling").over(blocks.section("full_attention").values)
    else:
        full = block_of(settings)
    base = settings.get("rope_local_base_freq", full.get("rope_theta", settings.get("rope_theta")))
    return full, blocks.section("sliding_attention").over({"rope_theta": base})


def read(settings: Settings, block: Settings, head_dim: int) -> Rope:
    block.refuse(*sorted(block.values.keys() - _KNOWN))
    rope = block.over({key: settings.get(key) for key in _OUTER})
    positions = rope.count("max_position_embeddings")
    key = "original_max_position_embeddings"
    original = (settings if settings.get(key) else rope).count(key, positions)
    base = rope.number("rope_theta", 10000)
    if base <= 1:
        raise rope.wrong("rope_theta", "more than 1")
    dim = int(head_dim * rope.number("partial_rotary_factor", 1) + 1e-9)
    if dim % 2 or not 0 < dim <= head_dim:
        raise rope.wrong("partial_rotary_factor", f"whole pairs of a head's {head_dim} values")
    pairs = head_dim // 2 if rope.get("rope_type") == "proportional" else dim // 2
    frequencies = np.array(host.falling(base, pairs, pairs))
    # Proportional RoPE spans the head, but leaves slow pairs unrotated.
    frequencies[dim // 2 :] = 0
    if settings.get("rope_divisors") is not None:  # GGUF's form of proportional and Llama 3 scaling
        frequencies /= settings.numbers("rope_divisors", pairs)
    scaling = rope.choice("rope_type" if rope.get("rope_type") else "type", _SCALINGS, "default")
    return scaling(rope, frequencies, positions, original)


def _default(rope: Settings, frequencies: Array, positions: int, original: int) -> Rope:
    return Rope(_listed(frequencies), positions)


def _linear(rope: Settings, frequencies: Array, positions: int, original: int) -> Rope:
    factor = rope.number("factor")
    return Rope(_listed(frequencies / factor), max(positions, int(original * factor)))


def _dynamic(rope: Settings, frequencies: Array, positions: int, original: int) -> Rope:
    """NTK scaling: the base grows with the length, so the slowest pair is stretched the most."""
    factor = rope.number("factor")

    def extended(length: int) -> Array:
        stretch = factor * (length / positions - 1) + 1
        return frequencies * host.falling(stretch, len(frequencies), len(frequencies) - 1)

    reach = max(positions, int(positions * factor))
    return Rope(_listed(frequencies), reach, switch=positions, extended=extended, usual=positions)


def _llama3(rope: Settings, frequencies: Array, positions: int, original: int) -> Rope:
    """Slow pairs are stretched, fast ones are kept, and those between are blended."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = frequencies * original / math.tau
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return Rope(_listed(frequencies * (kept + (1 - kept) / rope.number("factor"))), positions)


def _proportional(rope: Settings, frequencies: Array, positions: int, original: int) -> Rope:
    return Rope(_listed(frequencies / rope.number("factor", 1)), positions)


def sharpening(factor: float, strength: float = 1) -> float:
    """YaRN's mscale: the factor by which it multiplies queries and keys."""
    return 1 + 0.1 * strength * host.log(max(factor, 1))


def _yarn(rope: Settings, frequencies: Array, positions: int, original: int) -> Rope:
    """Like Llama 3's scaling, but blended by the pairs' index, and with an attention factor.

    `attn_factor` multiplies YaRN's own, as in vLLM and llama.cpp. Transformers ignores it.
    """
    factor, pairs = rope.number("factor", positions / original), len(frequencies)

    def pair_with(turns: float) -> float:
        base = rope.number("rope_theta", 10000)
        return pairs * host.log(original / (turns * math.tau)) / host.log(base)

    fast, slow = pair_with(rope.number("beta_fast", 32)), pair_with(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - fast) / (slow - fast or 1e-3), 0, 1)
    scale = sharpening(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = sharpening(factor, rope.number("mscale"))
        scale /= sharpening(factor, rope.number("mscale_all_dim"))
    return Rope(
        _listed(frequencies * (1 - stretched + stretched / factor)),
        max(positions, int(original * factor)),
        rope.number("attention_factor", scale * rope.number("attn_factor", 1)),
    )


def _longrope(rope: Settings, frequencies: Array, positions: int, original: int) -> Rope:
    """Phi-3's: a divisor for each pair, from one list for short texts and another for long."""
    short, long = (rope.numbers(key, len(frequencies)) for key in ("short_factor", "long_factor"))
    factor = max(1, rope.number("factor", positions / original))
    scale = math.sqrt(1 + host.log(factor) / host.log(max(original, 2)))
    return Rope(
        _listed(frequencies / short),
        positions,
        rope.number("attention_factor", scale),
        switch=original,
        extended=lambda length: frequencies / long,
        usual=max(original, 4096),
    )


_SCALINGS = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def _listed(frequencies: Array) -> tuple[float, ...]:
    return tuple(frequencies.tolist())
