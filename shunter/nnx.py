"""Flax NNX modules on fused kernels. They take their twins' arguments, and make the same parameters."""

from shunter.layers.modules import attention as _attention
from shunter.layers.modules.nnx import GatedMLP as GatedMLP
from shunter.layers.modules.nnx import LayerNorm as LayerNorm
from shunter.layers.modules.nnx import Linear as Linear
from shunter.layers.modules.nnx import LinearGeneral as LinearGeneral
from shunter.layers.modules.nnx import MoE as MoE
from shunter.layers.modules.nnx import MultiHeadAttention as MultiHeadAttention
from shunter.layers.modules.nnx import RMSNorm as RMSNorm

dot_product_attention = _attention.nnx_attention
