"""OLMo 3 norms each block's output, not its input. Three layers in four have a sliding window."""

from greta.llm import rope
from greta.llm.config import Config
from greta.llm.families.base import NAMES, Family
from greta.llm.families.decoder import attention, decoder, mlp, norm, windowed
from greta.llm.settings import Settings


def _olmo3(s: Settings) -> Config:
    full, local = rope.blocks_by_layer(s)
    after = {"pre_norm": None, "post_norm": norm(s)}
    mixer = attention(s, full, qk_norm=norm(s), qk_norm_spans_heads=True, **after)
    period, unscaled = s.count("sliding_window_pattern"), rope.read(s, local, mixer.head_dim)
    mixers = windowed(s, mixer, lambda i: (i + 1) % period != 0, rope=unscaled)
    return decoder(s, mixers, mlp(s, **after))


OLMO3 = Family(
    model_types=("olmo3",),
    architecture="olmo2",
    describe=_olmo3,
    # Its GGUF files hold the whole attention factor, where others hold a multiplier of YaRN's.
    implied=lambda s: {
        "rope_scaling": s.get("rope_scaling") | {"attention_factor": s.get("attention_factor")}
    },
    defaults={
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "sliding_window": 4096,
        "sliding_window_pattern": 4,
    },
    names=NAMES
    | {
        "layers.*.post_attention_layernorm": "blk.*.post_attention_norm",
        "layers.*.post_feedforward_layernorm": "blk.*.post_ffw_norm",
    },
)
