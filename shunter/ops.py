"""Fused operations. Each chooses a backend, runs on its shard and has a gradient."""

from shunter.layers.ops.attention.api import attention as attention
from shunter.layers.ops.experts.api import experts as experts
from shunter.layers.ops.gated_mlp.api import gated_mlp as gated_mlp
from shunter.layers.ops.grouped_matmul.api import grouped_matmul as grouped_matmul
from shunter.layers.ops.layer_norm.api import layer_norm as layer_norm
from shunter.layers.ops.linear.api import linear as linear
from shunter.layers.ops.linear_cross_entropy.api import linear_cross_entropy as linear_cross_entropy
from shunter.layers.ops.rms_norm.api import rms_norm as rms_norm
from shunter.layers.ops.rotary.api import rotary as rotary
