"""The blocks that families are built from. Each owns its weights, its state and its ops."""

from greta.llm.layers.attention import QueryScaling, SelfAttention
from greta.llm.layers.base import Sublayer
from greta.llm.layers.delta_net import DeltaNet
from greta.llm.layers.experts import ClampedExperts, Experts, ExpertsBesideMLP
from greta.llm.layers.feed_forward import MLP
from greta.llm.layers.latent import LatentAttention
from greta.llm.layers.layer_embeddings import EmbeddingGate, LayerEmbeddings
from greta.llm.layers.mtp import MTPInput
from greta.llm.layers.norms import LayerNorm, RMSNorm

__all__ = [
    "MLP",
    "ClampedExperts",
    "DeltaNet",
    "EmbeddingGate",
    "Experts",
    "ExpertsBesideMLP",
    "LatentAttention",
    "LayerEmbeddings",
    "LayerNorm",
    "MTPInput",
    "QueryScaling",
    "RMSNorm",
    "SelfAttention",
    "Sublayer",
]
