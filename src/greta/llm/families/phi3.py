"""Phi-3 and Phi-4: Mistral with fused matrices, and LongRoPE on all or part of each head."""

from greta.llm import rope
from greta.llm.config import Config
from greta.llm.families.base import NAMES, Family
from greta.llm.families.decoder import attention, decoder, mlp, windowed
from greta.llm.settings import Settings


def _phi3(s: Settings) -> Config:
    block = rope.block_of(s)
    if block.get("long_factor") is not None:  # The first releases call it "su" or "yarn".
        block = Settings(s.where, {**block.values, "rope_type": "longrope"}, s.spellings)
    return decoder(s, windowed(s, attention(s, block)), mlp(s))


PHI3 = Family(
    model_types=("phi3",),
    architecture="phi3",
    describe=_phi3,
    defaults={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    implied=lambda s: {"rope_theta": 1e4},  # Early files omit Phi-3's default.
    names=NAMES
    | {
        "layers.*.self_attn.qkv_proj": "blk.*.attn_qkv",
        "layers.*.mlp.gate_up_proj": "blk.*.ffn_up",
    },
)
