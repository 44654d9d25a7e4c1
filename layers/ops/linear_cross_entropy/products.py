"""The three matmuls of a chunk, in the dtype of their operands or in FP8."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from shunter.layers.ops.fp8 import reference as fp8


class Products:
    """`table` is `[vocab, features]`. Logits have the dtype of `hidden`, and gradients the dtype `wide`."""

    def __init__(self, table: jax.Array, dtype: jnp.dtype, wide: jnp.dtype) -> None:
        self.table, self.wide = table.astype(dtype), wide

    def logits(self, hidden: jax.Array) -> jax.Array:
        return jnp.einsum("tf,vf->tv", hidden, self.table)

    def gradients(self, hidden: jax.Array, d_logits: jax.Array, _: object) -> tuple[jax.Array, jax.Array]:
        return (
            jnp.einsum("tv,vf->tf", d_logits, self.table, preferred_element_type=self.wide),
            jnp.einsum("tv,tf->vf", d_logits, hidden, preferred_element_type=self.wide),
        )


class FP8Products:
    """The same in FP8. The table is rounded once, for all the chunks."""

    def __init__(
        self, table: jax.Array, wide: jnp.dtype, quantize: Callable[..., tuple[fp8.Operand, fp8.Operand]]
    ) -> None:
        self.quantize, self.wide = quantize, wide
        self.table, self.table_t = quantize(table, fp8.VALUES)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return fp8.matmul(self.quantize(hidden, fp8.VALUES)[0], self.table, hidden.dtype)

    def gradients(
        self, hidden: jax.Array, d_logits: jax.Array, bound: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """No element of `d_logits` exceeds `bound`."""
        plain, transposed = self.quantize(d_logits, fp8.GRADIENTS, bound)
        return (
            # Beside the label's term, the tensor cores' short sums would drop every unlikely word.
            fp8.matmul(plain, self.table_t, self.wide, long_sums=True),
            fp8.matmul(transposed, self.quantize(hidden, fp8.VALUES)[1], self.wide),
        )
