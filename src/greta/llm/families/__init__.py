"""The model families. Each file describes some, in terms of `Config`."""

from greta.llm.families import gemma3, gpt2, llama, mistral, phi3, qwen
from greta.llm.families.base import Family

# Of those that share a GGUF architecture, the first whose marker is set is meant.
FAMILIES = (
    mistral.MIXTRAL,
    mistral.MISTRAL,
    llama.LLAMA,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen.QWEN3_MOE,
    gemma3.GEMMA3,
    phi3.PHI3,
    gpt2.GPT2,
)

__all__ = ["FAMILIES", "Family"]
