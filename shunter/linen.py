"""Flax Linen modules on fused kernels. They take their twins' arguments, and make the same parameters."""

from shunter.layers.modules.attention import linen_attention as dot_product_attention
from shunter.layers.modules.linen import (
    Dense,
    DenseGeneral,
    GatedMLP,
    LayerNorm,
    MultiHeadAttention,
    MultiHeadDotProductAttention,
    RMSNorm,
)

__all__ = [
    "Dense",
    "DenseGeneral",
    "GatedMLP",
    "LayerNorm",
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "RMSNorm",
    "dot_product_attention",
]
