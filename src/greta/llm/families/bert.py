"""BERT, as an embedding model: bidirectional attention, and a layer norm after each residual."""

from dataclasses import replace

from greta.llm.config import Config
from greta.llm.families.base import Family
from greta.llm.families.decoder import attention, decoder, mlp
from greta.llm.layers import LayerNorm
from greta.llm.settings import Settings


def _bert(s: Settings) -> Config:
    s.refuse("is_decoder")
    s.choice("position_embedding_type", {"absolute": None}, "absolute")
    norm = LayerNorm(s.number("layer_norm_eps", s.get("layer_norm_epsilon", 1e-12)))
    mixer = attention(
        s, pre_norm=None, sum_norm=norm, causal=False, qkv_bias=True, output_bias=True
    )
    return decoder(
        s,
        replace(mixer, rope=mixer.rope.off()),
        mlp(s, pre_norm=None, sum_norm=norm, gated=False, bias=True),
        input_norm=norm,
        output_norm=None,
        learned_positions=True,
        token_types=s.count("type_vocab_size"),
        generates=False,
    )


BERT = Family(
    model_types=("bert",),
    architecture="bert",
    describe=_bert,
    understands=("is_causal",),
    defaults={"hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2},
    names={
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        "encoder.layer.*.attention.self.query": "blk.*.attn_q",
        "encoder.layer.*.attention.self.key": "blk.*.attn_k",
        "encoder.layer.*.attention.self.value": "blk.*.attn_v",
        "encoder.layer.*.attention.output.dense": "blk.*.attn_output",
        "encoder.layer.*.attention.output.LayerNorm": "blk.*.attn_output_norm",
        "encoder.layer.*.intermediate.dense": "blk.*.ffn_up",
        "encoder.layer.*.output.dense": "blk.*.ffn_down",
        "encoder.layer.*.output.LayerNorm": "blk.*.layer_output_norm",
    },
)
