"""Llama 2 and 3, and the many models of their shape, such as SmolLM2."""

from greta.llm.families.base import Family, decoder

LLAMA = Family(
    model_types=("llama",),
    architecture="llama",
    describe=decoder,
    defaults={"max_position_embeddings": 2048},
)
