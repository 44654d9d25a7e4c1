"""The model, in plain Flax. It calls no op of ours: `fused.py` has the rules that bring them in."""

from __future__ import annotations

import functools
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from shunter.layers.models.config import LlamaConfig
from shunter.layers.models.hub import files as hub_files
from shunter.layers.models.hub import weights as hub_weights
from shunter.layers.models.layout import constrain, released_by, shards
from shunter.runtime.hardware import default_hardware
from shunter.runtime.sharding.params import shard

IGNORED_LABEL = -100
_INITIALIZER = nnx.initializers.normal(0.02)


class Rotation(NamedTuple):
    """The RoPE angles of each token, `[batch or 1, length, head_dim / 2]` in float32."""

    cos: jax.Array
    sin: jax.Array


def _frequencies(config: LlamaConfig) -> np.ndarray:
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if config.rope_scaling is not None:
        # Waves that turn fewer than `low` times in the first training length are slowed by `factor`, those
        # that turn more than `high` times are kept, and those between are blended.
        factor, low, high, length = config.rope_scaling
        kept = np.interp(frequencies * length / (2 * math.pi), (low, high), (0.0, 1.0))
        frequencies = frequencies * (kept + (1 - kept) / factor)
    return frequencies.astype(np.float32)


def _rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    cos, sin = rotation.cos[:, :, None], rotation.sin[:, :, None]
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def _causal_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None
) -> jax.Array:
    """JAX's own, through cuDNN where that takes it. The GPU is the mesh's, so it may be an absent one."""
    attend = functools.partial(jax.nn.dot_product_attention, query, key, value, mask=mask, is_causal=True)
    if default_hardware().platform == "cuda" and query.dtype.itemsize == 2:
        try:
            return attend(implementation="cudnn")
        except RuntimeError as error:
            warnings.warn(f"Attention runs in XLA, and keeps its scores in memory: {error}", stacklevel=2)
    return attend(implementation="xla")


def _projection(inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=dtype, kernel_init=_INITIALIZER, rngs=rngs)


class Vocabulary(nnx.Module):
    """A `[vocab, features]` table: the input embedding, the output head, or both."""

    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Param(_INITIALIZER(rngs.params(), (config.vocab_size, config.features)))
        self.dtype = dtype

    def table(self) -> jax.Array:
        # Without the first constraint, XLA may all-gather the table in float32 and cast it afterwards.
        return constrain(constrain(self.embedding[...].astype(self.dtype), "tensor", "fsdp"), "tensor", None)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return jnp.take(self.table(), tokens, axis=0)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return constrain(hidden @ self.table().T, "batch", "context", "tensor")


class AddAndNorm(nnx.Module):
    """Adds an update to the residual stream. Returns the sum's RMS norm, and the sum."""

    def __init__(self, config: LlamaConfig) -> None:
        self.scale = nnx.Param(jnp.ones(config.features, jnp.float32))
        self.epsilon = config.epsilon

    def __call__(self, stream: jax.Array, update: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        if update is not None:
            stream = stream + update
        x = stream.astype(jnp.float32)
        x *= jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + self.epsilon)
        return (x * self.scale[...]).astype(stream.dtype), stream


class Attention(nnx.Module):
    """Causal attention with RoPE, and with GQA where the config has fewer key heads than heads."""

    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.head_dim = config.head_dim
        self.q_proj = _projection(config.features, config.heads * config.head_dim, dtype, rngs)
        self.k_proj = _projection(config.features, config.kv_heads * config.head_dim, dtype, rngs)
        self.v_proj = _projection(config.features, config.kv_heads * config.head_dim, dtype, rngs)
        self.o_proj = _projection(config.heads * config.head_dim, config.features, dtype, rngs)

    def heads(self, x: jax.Array) -> list[jax.Array]:
        """The queries, keys and values, each `[batch, length, heads, head_dim]`."""

        def project(projection: nnx.Linear) -> jax.Array:
            y = projection(x).reshape(*x.shape[:2], -1, self.head_dim)
            # With more tensor shards than KV heads, each shard takes a copy of the head that it needs.
            copies = math.lcm(y.shape[2], shards("tensor")) // y.shape[2]
            return constrain(jnp.repeat(y, copies, axis=2) if copies > 1 else y, "batch", "context", "tensor")

        return [project(self.q_proj), project(self.k_proj), project(self.v_proj)]

    def output(self, attended: jax.Array) -> jax.Array:
        attended = constrain(attended, "batch", "context", "tensor")
        return self.o_proj(attended.reshape(*attended.shape[:2], -1))

    def __call__(self, x: jax.Array, rotation: Rotation, segment_ids: jax.Array | None) -> jax.Array:
        query, key, value = self.heads(x)
        query, key = _rotate(query, rotation), _rotate(key, rotation)
        # cuDNN needs whole sequences, so here the context axis splits the heads where it can.
        fits = key.shape[2] % (shards("tensor") * shards("context")) == 0
        heads = ("tensor", "context") if fits else "tensor"
        query, key, value = (constrain(y, "batch", None, heads) for y in (query, key, value))
        mask = None
        if segment_ids is not None:
            mask = constrain(segment_ids[:, None, :, None] == segment_ids[:, None, None, :], "batch")
        return self.output(constrain(_causal_attention(query, key, value, mask), "batch", None, heads))


class MLP(nnx.Module):
    """SwiGLU."""

    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.gate_proj = _projection(config.features, config.hidden_features, dtype, rngs)
        self.up_proj = _projection(config.features, config.hidden_features, dtype, rngs)
        self.down_proj = _projection(config.hidden_features, config.features, dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = jax.nn.silu(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(constrain(hidden, "batch", "context", "tensor"))


class Block(nnx.Module):
    """Takes and returns the residual stream, and an update that the next norm is to add to it."""

    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.input_layernorm = AddAndNorm(config)
        self.self_attn = Attention(config, dtype, rngs)
        self.post_attention_layernorm = AddAndNorm(config)
        self.mlp = MLP(config, dtype, rngs)

    def __call__(
        self, stream: jax.Array, update: jax.Array | None, rotation: Rotation, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        x, stream = map(_constrain_tokens, self.input_layernorm(stream, update))
        update = _constrain_tokens(self.self_attn(x, rotation, segment_ids))
        x, stream = map(_constrain_tokens, self.post_attention_layernorm(stream, update))
        return stream, _constrain_tokens(self.mlp(x))


class HeadLoss(nnx.Module):
    """The output head and its cross entropy, as one module so that one rule can fuse them."""

    def __call__(self, hidden: jax.Array, head: Vocabulary, labels: jax.Array, reduction: str) -> jax.Array:
        labels = labels.astype(jnp.result_type(labels, jnp.int32))  # As a byte, -100 would be 156.
        counts = labels != IGNORED_LABEL
        logits = head.logits(hidden).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(counts, labels, 0))
        losses = jnp.where(counts, losses, 0.0)
        if reduction == "none":
            return losses
        return losses.sum() if reduction == "sum" else losses.sum() / jnp.maximum(counts.sum(), 1)


def _constrain_tokens(x: jax.Array) -> jax.Array:
    return constrain(x, "batch", "context")


class Llama(nnx.Module):
    """A Llama-style decoder with float32 parameters, which computes in `dtype`.

    As built it is plain Flax, with cuDNN attention on a GPU. `shunter.swap(model, rules=Llama.swap_rules())`
    gives the same model on fused kernels. Traced under `jax.set_mesh`, with Auto axes, it splits rows over
    `data` and `fsdp`, positions over `context`, and heads, MLP and vocabulary over `tensor`.

    Example:
        >>> model = Llama(LlamaConfig.preset("tiny"), rngs=nnx.Rngs(0))
        >>> model(jnp.zeros((2, 8), jnp.int32)).shape
        (2, 8, 256)
    """

    def __init__(self, config: LlamaConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed_tokens = Vocabulary(config, dtype, rngs)
        self.layers = nnx.List([Block(config, dtype, rngs) for _ in range(config.layers)])
        self.norm = AddAndNorm(config)
        if not config.tied:
            self.lm_head = Vocabulary(config, dtype, rngs)
        self.head_loss = HeadLoss()
        self.add_between_blocks = False

    def __call__(
        self, tokens: jax.Array, positions: jax.Array | None = None, segment_ids: jax.Array | None = None
    ) -> jax.Array:
        """Returns the logits, `[batch, length, vocab]`.

        Args:
            tokens: `[batch, length]`.
            positions: Each token's place in its document. By default, its place in its row.
            segment_ids: `[batch, length]`. A token sees only the tokens with its id. By default a row
                is one document.
        """
        hidden, head = self._hidden_and_head(tokens, positions, segment_ids)
        return head.logits(hidden)

    def loss(
        self,
        tokens: jax.Array,
        labels: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        *,
        reduction: str = "mean",
    ) -> jax.Array:
        """Returns the cross entropy in float32, reduced by `"mean"`, `"sum"` or `"none"`.

        `labels[b, t]` is the token that should follow `tokens[b, t]`, or -100 where none counts.
        """
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction is {reduction!r}. Choose 'mean', 'sum' or 'none'.")
        if labels.shape != tokens.shape:
            raise ValueError(f"labels must have the shape of tokens, {tokens.shape}, and has {labels.shape}.")
        return self.head_loss(*self._hidden_and_head(tokens, positions, segment_ids), labels, reduction)

    def wrap_blocks(self, wrap: Callable[[Any], Any]) -> None:
        """Replaces each block by `wrap(block)`, such as `shunter.remat(block)`."""
        self.layers = nnx.List([wrap(block) for block in self.layers])
        # Remat saves a block's inputs: one tensor if the update is added first, and two if it is not.
        self.add_between_blocks = True

    @staticmethod
    def swap_rules() -> dict[type, Callable[..., Any]]:
        """The `rules` with which `shunter.swap` puts this model on fused kernels."""
        from shunter.layers.models.fused import RULES  # The plain model must not need the ops.

        return dict(RULES)

    @staticmethod
    def locate(source: str | os.PathLike[str], *, weights: bool = False) -> Path:
        """Returns a local folder with a model's config and tokenizer, and with its weights if asked.

        `source` is a folder, or the id of a model on the Hugging Face hub, which is then downloaded.
        """
        return hub_files.locate(
            source, hub_files.CONFIG + hub_files.TOKENIZER + (hub_files.WEIGHTS if weights else ())
        )

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str], *, mesh: Mesh | None = None, dtype: DTypeLike = jnp.float32
    ) -> Llama:
        """Loads a Hugging Face checkpoint from a folder or the hub. Each process reads only its own shards.

        Raises:
            ValueError: The checkpoint is missing or damaged, or needs something that this model lacks.
        """
        config = LlamaConfig.from_pretrained(source)
        model = nnx.eval_shape(lambda: cls(config, dtype=dtype, rngs=nnx.Rngs(0)))
        if mesh is not None:
            model = shard(model, mesh, rules=config.sharding_rules(mesh))
        hub_weights.load(
            model, model.config, hub_files.locate(source, hub_files.WEIGHTS), sharded=mesh is not None
        )
        return model

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, tokenizer: str | os.PathLike[str] | None = None
    ) -> None:
        """Writes a folder that `transformers` loads, with the tokenizer files of the folder `tokenizer`.

        Raises:
            ValueError: `folder` already holds something, or the model's weights are no longer those that
                its config describes, as with LoRA layers that are not merged.
        """
        plain = nnx.eval_shape(lambda: Llama(self.config, rngs=nnx.Rngs(0)))
        hub_weights.save(
            self, plain, self.config, Path(folder), None if tokenizer is None else Path(tokenizer)
        )

    def _hidden_and_head(
        self, tokens: jax.Array, positions: jax.Array | None, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, Vocabulary]:
        if tokens.ndim != 2:
            raise ValueError(f"tokens must be [batch, length], and has shape {tokens.shape}.")
        for name, given in ("positions", positions), ("segment_ids", segment_ids):
            if given is not None and given.shape not in (tokens.shape, (1, tokens.shape[1])):
                raise ValueError(
                    f"{name} must have the shape of tokens, {tokens.shape}, and has {given.shape}."
                )
        if positions is None:
            positions = jnp.arange(tokens.shape[1])[None]
        angles = positions[..., None].astype(jnp.float32) * _frequencies(self.config)
        rotation = Rotation(jnp.cos(angles), jnp.sin(angles))
        stream, update = _constrain_tokens(self.embed_tokens(tokens)), None
        stages: list[Any] = [*self.layers, self.embed_tokens if self.config.tied else self.lm_head]
        for index in range(len(self.layers)):
            stream, stages[index + 1] = released_by(stream, stages[index + 1])
            stream, update = stages[index](stream, update, rotation, segment_ids)
            if self.add_between_blocks:
                stream, update = stream + update, None
        return _constrain_tokens(self.norm(stream, update)[0]), stages[-1]
