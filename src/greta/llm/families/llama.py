"""Llama 2 and 3, and the many models of their shape, such as SmolLM2."""

from greta.llm.families.base import Family
from greta.llm.families.decoder import attention, decoder, mlp

LLAMA = Family(
    model_types=("llama",),
    architecture="llama",
    describe=lambda s: decoder(s, attention(s), mlp(s)),
    defaults={"max_position_embeddings": 2048},
    interleaved_in_gguf=True,
    implied=lambda s: {"rope_theta": 1e4},  # Early files omit Llama 2's default.
)
