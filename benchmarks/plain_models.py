"""A decoder, an encoder and a vision transformer, as people write them with Flax's own modules.

Each has float32 parameters, computes in bfloat16 and returns its loss.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx

DTYPE = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Size:
    """By default that of GPT-2, BERT-base and ViT-B."""

    layers: int = 12
    features: int = 768
    heads: int = 12


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()


class DecoderBlock(nnx.Module):
    def __init__(self, size: Size, attention_fn: Callable[..., jax.Array], rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(size.features, dtype=DTYPE, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            size.heads, size.features, dtype=DTYPE, attention_fn=attention_fn, decode=False, rngs=rngs
        )
        self.mlp_norm = nnx.LayerNorm(size.features, dtype=DTYPE, rngs=rngs)
        self.up = nnx.Linear(size.features, 4 * size.features, dtype=DTYPE, rngs=rngs)
        self.down = nnx.Linear(4 * size.features, size.features, dtype=DTYPE, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Decoder(nnx.Module):
    """GPT-2 in NNX, with a dense causal mask and its vocabulary padded to a multiple of 64."""

    def __init__(
        self, size: Size, length: int, attention_fn: Callable[..., jax.Array], rngs: nnx.Rngs
    ) -> None:
        self.tokens = nnx.Embed(50304, size.features, dtype=DTYPE, rngs=rngs)
        self.positions = nnx.Embed(length, size.features, dtype=DTYPE, rngs=rngs)
        self.blocks = nnx.List([DecoderBlock(size, attention_fn, rngs) for _ in range(size.layers)])
        self.norm = nnx.LayerNorm(size.features, dtype=DTYPE, rngs=rngs)

    def __call__(self, tokens: jax.Array, labels: jax.Array) -> jax.Array:
        x, mask = (
            self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1])),
            nnx.make_causal_mask(tokens),
        )
        for block in self.blocks:
            x = block(x, mask)
        return _cross_entropy(self.tokens.attend(self.norm(x)), labels)


def _mlp(x: jax.Array) -> jax.Array:
    hidden = linen.gelu(linen.Dense(4 * x.shape[-1], dtype=DTYPE)(x))
    return linen.Dense(x.shape[-1], dtype=DTYPE)(hidden)


class Encoder(linen.Module):
    """BERT in Linen, as a classifier. Token 0 is padding. Dropout is 0.1, on the attention weights too."""

    size: Size
    attention_fn: Callable[..., jax.Array]

    @linen.compact
    def __call__(self, tokens: jax.Array, labels: jax.Array) -> jax.Array:
        norm = functools.partial(linen.LayerNorm, dtype=DTYPE)
        embed = functools.partial(linen.Embed, features=self.size.features, dtype=DTYPE)
        dropout = linen.Dropout(0.1, deterministic=False)
        mask = linen.make_attention_mask(tokens > 0, tokens > 0)
        x = dropout(norm()(embed(30528)(tokens) + embed(tokens.shape[1])(jnp.arange(tokens.shape[1]))))
        for _ in range(self.size.layers):
            attention = linen.MultiHeadDotProductAttention(
                self.size.heads, dtype=DTYPE, dropout_rate=0.1, attention_fn=self.attention_fn
            )
            x = norm()(x + dropout(attention(x, mask=mask, deterministic=False)))
            x = norm()(x + dropout(_mlp(x)))
        return _cross_entropy(linen.Dense(2)(x[:, 0]), labels)


class VisionTransformer(linen.Module):
    """ViT in Linen, with patches of 16 and a class token."""

    size: Size
    attention_fn: Callable[..., jax.Array]

    @linen.compact
    def __call__(self, images: jax.Array, labels: jax.Array) -> jax.Array:
        features, spread = self.size.features, linen.initializers.normal(0.02)
        # A matmul over patches: untuned, cuDNN's equal convolution takes longer than all the layers.
        patches = images.reshape(len(images), 14, 16, 14, 16, 3).swapaxes(2, 3).reshape(len(images), 196, -1)
        x = linen.Dense(features, dtype=DTYPE)(patches)
        token = jnp.broadcast_to(self.param("token", spread, (features,)), (len(x), 1, features))
        x = jnp.concatenate([token.astype(DTYPE), x], axis=1)
        x += self.param("positions", spread, x.shape[1:]).astype(DTYPE)
        for _ in range(self.size.layers):
            attention = linen.MultiHeadDotProductAttention(
                self.size.heads, dtype=DTYPE, attention_fn=self.attention_fn
            )
            x += attention(linen.LayerNorm(dtype=DTYPE)(x))
            x += _mlp(linen.LayerNorm(dtype=DTYPE)(x))
        return _cross_entropy(linen.Dense(1000)(linen.LayerNorm(dtype=DTYPE)(x)[:, 0]), labels)
