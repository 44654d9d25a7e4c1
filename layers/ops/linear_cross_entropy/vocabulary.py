"""One device's part of a vocabulary that may be split, and the collectives that complete its sums."""

import dataclasses

import jax
import jax.numpy as jnp

from shunter.layers.ops.linear_cross_entropy.objective import Objective, Statistics


@dataclasses.dataclass(frozen=True)
class Part:
    axes: tuple[str, ...]  # The mesh axes that split the vocabulary.
    words: int  # On each device.

    @property
    def index(self) -> jax.Array | int:
        return jax.lax.axis_index(self.axes) if self.axes else 0

    def columns(self, labels: jax.Array) -> jax.Array:
        """Each label's place in this part. It is outside the part if another device has the word."""
        return labels - self.index * self.words

    def complete(self, term: jax.Array) -> jax.Array:
        return jax.lax.psum(term, self.axes) if self.axes else term

    def with_whole_log_sum(self, statistics: Statistics) -> Statistics:
        """The other two stay this part's."""
        if not self.axes:
            return statistics
        peak = jax.lax.pmax(jax.lax.stop_gradient(statistics.log_sum), self.axes)
        return statistics._replace(log_sum=peak + jnp.log(self.complete(jnp.exp(statistics.log_sum - peak))))

    def losses(self, objective: Objective, statistics: Statistics) -> jax.Array:
        """This part's term of each token's loss, given the whole log-sum."""
        normaliser = jnp.where(self.index == 0, objective.normaliser_term(statistics.log_sum), 0)
        return normaliser - objective.target_term(statistics)
