"""Flax NNX modules on fused kernels. They take their twins' arguments, and make the same parameters."""

from shunter.layers.modules.attention import nnx_attention as dot_product_attention
from shunter.layers.modules.nnx import GatedMLP, LayerNorm, Linear, LinearGeneral, MultiHeadAttention, RMSNorm

__all__ = [
    "GatedMLP",
    "LayerNorm",
    "Linear",
    "LinearGeneral",
    "MultiHeadAttention",
    "RMSNorm",
    "dot_product_attention",
]
