"""Flax Linen modules on fused kernels. They take their twins' arguments, and make the same parameters."""

from shunter.layers.modules import attention as _attention
from shunter.layers.modules.linen import Dense as Dense
from shunter.layers.modules.linen import DenseGeneral as DenseGeneral
from shunter.layers.modules.linen import GatedMLP as GatedMLP
from shunter.layers.modules.linen import LayerNorm as LayerNorm
from shunter.layers.modules.linen import MoE as MoE
from shunter.layers.modules.linen import MultiHeadAttention as MultiHeadAttention
from shunter.layers.modules.linen import MultiHeadDotProductAttention as MultiHeadDotProductAttention
from shunter.layers.modules.linen import RMSNorm as RMSNorm

dot_product_attention = _attention.linen_attention
