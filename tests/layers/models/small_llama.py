"""A small Llama with random parameters."""

import dataclasses

import numpy as np
from flax import nnx

from shunter import Llama, LlamaConfig
from tests.support.serving import drawn

CONFIG = LlamaConfig(
    vocab_size=64, features=32, layers=1, heads=4, kv_heads=2, head_dim=8, hidden_features=48
)
TOKENS = np.random.default_rng(0).integers(64, size=(4, 16), dtype=np.int32)


def build(**changes):
    config = dataclasses.replace(CONFIG, **changes)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0))))
    return nnx.merge(graph, drawn(shapes))
