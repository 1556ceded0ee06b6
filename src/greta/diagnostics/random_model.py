"""Random weights in the shapes of real models, for timing without a download."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.llm.config import Config
from greta.llm.tokenizer import Tokenizer

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
SHAPES: dict[str, dict[str, Any]] = {
    "random:1b": {
        **_LLAMA_3,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "random:8b": {
        **_LLAMA_3,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
    },
}
_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix start alike


class RandomCheckpoint:
    """Every matrix is a window on one repeating sequence. Each gets its own device memory."""

    tokenizer: Tokenizer | None = None
    stop_tokens: frozenset[int] = frozenset()
    names: Collection[str] = ("model.embed_tokens.weight",)

    def __init__(self, name: str) -> None:
        self.name = name
        self.config = c = Config.parse(SHAPES[name])
        self._random = np.random.default_rng(0)
        period = self._random.normal(0, 0.02, _PERIOD).astype(dtypes.bfloat16)
        self._sequence = np.tile(
            period, max(c.vocabulary, c.intermediate) * c.hidden // _PERIOD + 2
        )

    def tensor(self, name: str, *shape: int) -> Array:
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        start = int(self._random.integers(_PERIOD))
        return self._sequence[start : start + math.prod(shape)].reshape(shape)
