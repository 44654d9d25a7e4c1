"""The output head behind a loss's logits, and the op's results for it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from shunter import ops
from shunter.layers.fuse.matching import softmax
from shunter.layers.fuse.matching.cross_entropy import Labels, Reader
from shunter.layers.fuse.matching.sites import Miss, multiplied, operand
from shunter.runtime.jaxpr.graph import Node
from shunter.runtime.jaxpr.indices import Axes, Axis, leaves
from shunter.runtime.jaxpr.terms import Term, depends

_RULED_OUT = 100.0  # How far below the largest bias.
_IGNORED = -1


@dataclasses.dataclass
class Head:
    operands: Any
    tokens: list[Axes]
    scores: softmax.Scores
    vocabulary: int
    labels: Labels

    @property
    def matmul(self) -> Node:
        return self.scores.matmul.term.node


def head_of(reader: Reader, token: Term, labels: Labels) -> Head | None:
    classes = [Axis(reader.size)]
    offset, parts = softmax.summands(reader.over_classes(token, classes))
    if (scores := softmax.scores_of(parts)) is None:
        return None
    features = scores.matmul.axes
    for hidden, table in scores.matmul.either_way():
        if depends(table) == set(leaves([*classes, *features])) and not depends(hidden) & set(
            leaves(classes)
        ):
            break
    else:
        raise Miss("its head's weights differ from token to token, as they do under a vmap over models")
    if scores.penalties and not scores.cap and all(penalty.is_added for penalty in scores.penalties):
        # As for a padded vocabulary. The op takes a bias however low.
        scores.biases += [(penalty.factor, penalty.term) for penalty in scores.penalties]
        scores.penalties = []
    if offset or scores.penalties:
        raise Miss("some of its logits are masked or moved. Slice the vocabulary, or add a bias, instead")
    if any(not depends(term) <= set(leaves(classes)) for _, term in scores.biases):
        raise Miss("what is added to its logits differs from token to token, as an adapter's does")
    if any(depends(term) & set(leaves(classes)) for term, _ in scores.factors):
        raise Miss("its logits are multiplied by something that differs from class to class")
    if abs(scores.scale) > 1 and scores.is_float16:
        raise Miss("the factor on its logits could overflow float16 on the hidden states. Use bfloat16")
    if not depends(labels.term) <= set(leaves(token.axes)):
        raise Miss("it has several labels for each token")
    tokens: list[Axes] = [*token.dimensions]
    operands = {
        "hidden": [
            operand(hidden, *tokens, features),
            *(operand(x, *tokens, (), sparse=True) for x, _ in scores.factors),
        ],
        "table": operand(table, classes, features, deepest=True),
        "biases": [operand(term, classes) for _, term in scores.biases],
        "labels": operand(labels.term, *tokens),
    }
    return Head(operands, tokens, scores, reader.size, labels)


class Numbers:
    """The op, and each token's numbers for the formulas that it does not give at once."""

    def __init__(self, head: Head, arrays: Any, quantize: str | None) -> None:
        scores, labels = head.scores, arrays["labels"]
        self._hidden = multiplied(
            arrays["hidden"], [1, *(power for _, power in scores.factors)], scores.scale
        )
        self._table, self._bias = arrays["table"], scores.bias(arrays["biases"])
        self._cap, self._size = scores.cap, head.vocabulary
        self._dtype = jnp.result_type(*(x.dtype for x in head.matmul.inputs))
        self._wide = jnp.promote_types(self._dtype, jnp.float32)
        labels = labels.astype(jnp.promote_types(labels.dtype, jnp.int32))
        self.valid, self._nearest = (labels >= 0) & (labels < self._size), jnp.clip(labels, 0, self._size - 1)
        self._is_nan = ~self.valid & (head.labels.outside == "nan")
        self._op = functools.partial(
            ops.linear_cross_entropy,
            self._hidden,
            self._table,
            bias=self._bias,
            ignore_index=None,
            soft_cap=self._cap,
            dtype=self._dtype,
            quantize=quantize,
        )

    def loss(self, weights: jax.Array | None, masks: list[Any], reduction: str, **settings: Any) -> jax.Array:
        """A token that a mask leaves out is ignored: its label may be a class whose loss is infinite."""
        labels = self._nearest
        for mask in masks:
            labels = jnp.where(mask[0] if mask.ndim > labels.ndim else mask, labels, _IGNORED)
        if weights is not None and weights.ndim > self._nearest.ndim:
            weights = weights[0]
        # The NaN of an impossible label is added afterwards. The code that follows may yet mask it, and
        # then its gradient must be finite.
        nan = jnp.where(self._is_nan if weights is None else self._is_nan & (weights != 0), jnp.nan, 0)
        loss = self._op(labels, ignore_index=_IGNORED, weights=weights, reduction=reduction, **settings)
        return loss + (nan if reduction == "none" else nan.sum()).astype(loss.dtype)

    @functools.cached_property
    def logsumexp(self) -> jax.Array:
        """Any class's loss plus its logit, but one that the bias rules out would swamp the sum."""
        classes = self._nearest
        if self._bias is not None:
            is_ruled_out = self._at(self._bias, classes) < self._bias.max() - _RULED_OUT
            classes = jnp.where(is_ruled_out, self._bias.argmax(), classes)
        return self._op(classes, reduction="none") + self._logit(classes)

    @functools.cached_property
    def picked(self) -> jax.Array:
        return self._logit(self._nearest) + jnp.where(self._is_nan, jnp.nan, 0)

    @functools.cached_property
    def total(self) -> jax.Array:
        if self._cap is not None:  # A cap is not linear, so the sum needs the logits once more.
            return (
                self.logsumexp - self._op(self._nearest, reduction="none", label_smoothing=1.0)
            ) * self._size
        total = self._times(self._table.astype(self._dtype).sum(0, self._wide))
        return total if self._bias is None else total + self._bias.sum(dtype=self._wide)

    def _at(self, array: jax.Array, classes: jax.Array) -> jax.Array:
        like_labels = jax.typeof(self._nearest).sharding
        explicit: Any = {"out_sharding": like_labels} if like_labels.mesh.explicit_axes else {}
        return array.at[classes].get(**explicit)

    def _logit(self, classes: jax.Array) -> jax.Array:
        logit = self._times(self._at(self._table, classes).astype(self._dtype))
        logit = logit if self._bias is None else logit + self._at(self._bias, classes)
        return logit if self._cap is None else self._cap * jnp.tanh(logit / self._cap)

    def _times(self, rows: jax.Array) -> jax.Array:
        return (self._hidden.astype(self._dtype).astype(self._wide) * rows.astype(self._wide)).sum(-1)
