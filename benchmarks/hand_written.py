"""A decoder of Qwen3's shape as people write one: its own norm, RoPE and attention, and Optax's loss."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from shunter import ops


@dataclasses.dataclass(frozen=True)
class Shape:
    """By default Qwen3-0.6B's."""

    layers: int = 28
    features: int = 1024
    heads: int = 16
    key_heads: int = 8
    size: int = 128
    hidden: int = 3072
    vocabulary: int = 151936
    dtype: Any = jnp.bfloat16
    on_ops: bool = False  # Whether every op of ours is put in by hand.


class Norm(nnx.Module):
    def __init__(self, features: int, shape: Shape) -> None:
        self.scale, self.shape = nnx.Param(jnp.ones(features)), shape

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.shape.on_ops:
            return ops.rms_norm(x, self.scale[...])
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)
        return (wide * self.scale[...]).astype(x.dtype)


def _rope(x: jax.Array, shape: Shape) -> jax.Array:
    angles = jnp.arange(x.shape[1])[:, None] * 1e6 ** (-jnp.arange(shape.size // 2) / (shape.size // 2))
    if shape.on_ops:
        return ops.rotary(x, jnp.cos(angles), jnp.sin(angles))
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def _attend(query: jax.Array, key: jax.Array, value: jax.Array, shape: Shape) -> jax.Array:
    if shape.on_ops:
        return ops.attention(query, key, value, is_causal=True)
    grouped, length = query.reshape(*key.shape[:3], -1, shape.size), key.shape[1]
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, key) * shape.size**-0.5
    scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, jnp.finfo(shape.dtype).min)
    weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(shape.dtype)
    return jnp.einsum("bkgts,bskh->btkgh", weights, value)


class Block(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=False, dtype=shape.dtype, rngs=rngs)

        features, self.shape = shape.features, shape
        self.attention_norm, self.mlp_norm = Norm(features, shape), Norm(features, shape)
        self.query_norm, self.key_norm = Norm(shape.size, shape), Norm(shape.size, shape)
        self.query, self.out = (
            linear(features, shape.heads * shape.size),
            linear(shape.heads * shape.size, features),
        )
        self.key, self.value = (linear(features, shape.key_heads * shape.size) for _ in range(2))
        self.gate, self.up = (linear(features, shape.hidden) for _ in range(2))
        self.down = linear(shape.hidden, features)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed, shape = self.attention_norm(x), self.shape
        query, key, value = (
            layer(normed).reshape(*x.shape[:2], -1, shape.size)
            for layer in (self.query, self.key, self.value)
        )
        attended = _attend(
            _rope(self.query_norm(query), shape), _rope(self.key_norm(key), shape), value, shape
        )
        x += self.out(attended.reshape(*x.shape[:2], -1))
        normed = self.mlp_norm(x)
        if shape.on_ops:
            return x + ops.gated_mlp(
                normed, *(layer.kernel[...] for layer in (self.gate, self.up, self.down))
            )
        return x + self.down(jax.nn.silu(self.gate(normed)) * self.up(normed))


class Decoder(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.embed, self.shape = (
            nnx.Embed(shape.vocabulary, shape.features, dtype=shape.dtype, rngs=rngs),
            shape,
        )
        self.blocks = nnx.List([Block(shape, rngs) for _ in range(shape.layers)])
        self.norm = Norm(shape.features, shape)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The loss of predicting each token from those before it."""
        x, labels = self.embed(tokens[:, :-1]), tokens[:, 1:]
        for block in self.blocks:
            x = block(x)
        if self.shape.on_ops:
            return ops.linear_cross_entropy(self.norm(x), self.embed.embedding[...], labels)
        logits = self.embed.attend(self.norm(x)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def loss_of(shape: Shape) -> tuple[Any, Any]:
    """`loss(parameters, tokens)`, and the parameters' shapes."""
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Decoder(shape, nnx.Rngs(0))))
    return lambda parameters, tokens: nnx.merge(graph, parameters)(tokens), shapes
