"""Fused operations. Each chooses a backend, runs on its shard and has a gradient."""

from shunter.layers.ops.attention.api import attention
from shunter.layers.ops.gated_mlp.api import gated_mlp
from shunter.layers.ops.layer_norm.api import layer_norm
from shunter.layers.ops.linear.api import linear
from shunter.layers.ops.linear_cross_entropy.api import linear_cross_entropy
from shunter.layers.ops.rms_norm.api import rms_norm
from shunter.layers.ops.rotary.api import rotary

__all__ = [
    "attention",
    "gated_mlp",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "rms_norm",
    "rotary",
]
