"""From a model's name to all that an engine needs."""

import os
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

from greta.errors import InvalidArgument
from greta.llm.checkpoint import Checkpoint, open_checkpoint
from greta.llm.model import Model
from greta.llm.tokenizer import Tokenizer
from greta.runtime.device import Device

ModelName: TypeAlias = str | os.PathLike[str] | Checkpoint

_DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class Loaded:
    name: str
    model: Model
    tokenizer: Tokenizer | None
    stop_tokens: frozenset[int]
    context: int  # the most tokens of one sequence
    cache_tokens: int  # what the KV cache is to hold, for all sequences together


def load(
    model: ModelName,
    device: Device,
    *,
    revision: str | None = None,
    quantize: str | None = None,
    context: int | None = None,
    sequences: int = 1,
    prefill_chunk: int = 512,
) -> Loaded:
    """The cache holds one context, and up to `sequences` of them if memory allows."""
    for name, value in (
        ("context", 1 if context is None else context),
        ("prefill_chunk", prefill_chunk),
    ):
        if not isinstance(value, Integral) or value < 1:
            raise InvalidArgument(f"{name} is {value!r}, but must be a whole number from 1")
    checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model, revision)
    limit = checkpoint.config.max_positions
    context = int(context or min(limit, _DEFAULT_CONTEXT))
    if context > limit:
        raise InvalidArgument(
            f"context is {context}, but {checkpoint.name} has only {limit} positions"
        )
    return Loaded(
        checkpoint.name,
        Model(checkpoint, device, quantize),
        checkpoint.tokenizer,
        checkpoint.stop_tokens,
        context,
        context * sequences,
    )
