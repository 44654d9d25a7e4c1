"""Fused operations. Each chooses a backend, runs on its shard and has a gradient."""

from shunter.layers.ops.attention.api import attention
from shunter.layers.ops.layer_norm.api import layer_norm
from shunter.layers.ops.linear_cross_entropy.api import linear_cross_entropy
from shunter.layers.ops.rms_norm.api import rms_norm
from shunter.layers.ops.rotary.api import rotary

__all__ = ["attention", "layer_norm", "linear_cross_entropy", "rms_norm", "rotary"]
