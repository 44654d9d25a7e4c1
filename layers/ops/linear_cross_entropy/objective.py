"""The loss of one token, from the three numbers that a pass over its logits yields."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Statistics(NamedTuple):
    """For each row of capped logits, in float32 or wider."""

    log_sum: jax.Array  # log(sum(exp(logits)))
    picked: jax.Array  # The label's logit, or 0 if the label is not among these columns.
    total: jax.Array  # sum(logits). Only smoothing needs it, and it is 0 without.


@dataclasses.dataclass(frozen=True)
class Objective:
    vocabulary: int  # Over all shards.
    soft_cap: float | None = None
    z_loss: float = 0.0
    label_smoothing: float = 0.0

    @property
    def on_label(self) -> float:
        """The target probability that the label has beyond that of any other token."""
        return 1.0 - self.label_smoothing

    @property
    def on_each(self) -> float:
        return self.label_smoothing / self.vocabulary

    def cap(self, logits: jax.Array) -> jax.Array:
        logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        return logits if self.soft_cap is None else self.soft_cap * jnp.tanh(logits / self.soft_cap)

    def statistics(self, capped: jax.Array, labels: jax.Array) -> Statistics:
        is_label = jax.nn.one_hot(labels, capped.shape[-1], dtype=bool)
        log_sum = jax.nn.logsumexp(capped, axis=-1)
        total = capped.sum(-1) if self.label_smoothing else jnp.zeros_like(log_sum)
        return Statistics(log_sum, jnp.where(is_label, capped, 0).sum(-1), total)

    def gradient(self, capped: jax.Array, is_label: jax.Array, log_sum: jax.Array) -> jax.Array:
        """The derivative of a token's loss by each logit before the cap. `log_sum` broadcasts to them."""
        target = jnp.where(is_label, self.on_label + self.on_each, self.on_each)
        gradient = jnp.exp(capped - log_sum) * (1 + 2 * self.z_loss * log_sum) - target
        return gradient if self.soft_cap is None else gradient * (1 - jnp.square(capped / self.soft_cap))

    def normaliser_term(self, log_sum: jax.Array) -> jax.Array:
        return log_sum + self.z_loss * log_sum**2 if self.z_loss else log_sum

    def target_term(self, statistics: Statistics) -> jax.Array:
        """The loss is `normaliser_term - target_term`. This part adds up over shards of the vocabulary."""
        return self.on_label * statistics.picked + self.on_each * statistics.total
