"""How trees of JAX values travel to the host and back.

XLA packs dtypes narrower than a byte, and NumPy does not, so they travel one to a byte. A PRNG key travels as
its raw data. An array in that form is called a wire here.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shape = jax.ShapeDtypeStruct


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _packed_bits(dtype: Any) -> int | None:
    return None if is_key(dtype) or (bits := jax.dtypes.itemsize_bits(dtype)) >= 8 else bits


def to_wire(x: jax.Array) -> jax.Array:
    if is_key(x.dtype):
        return jax.random.key_data(x)
    if bits := _packed_bits(x.dtype):
        return jax.lax.bitcast_convert_type(x, f"uint{bits}").astype(jnp.uint8)
    return x


def from_wire(wire: jax.Array, dtype: Any) -> jax.Array:
    if is_key(dtype):
        return jax.random.wrap_key_data(wire, dtype=dtype)
    if bits := _packed_bits(dtype):
        return jax.lax.bitcast_convert_type((wire & (2**bits - 1)).astype(f"uint{bits}"), dtype)
    return wire


def wire_shape(shape: Shape) -> Shape:
    if is_key(shape.dtype):
        return jax.eval_shape(jax.random.key_data, shape)
    return Shape(shape.shape, jnp.uint8) if _packed_bits(shape.dtype) else shape


def host_dtype(dtype: Any) -> np.dtype:
    """What NumPy reads a wire's bytes as."""
    return np.dtype(np.uint32 if is_key(dtype) else dtype)


def size_in_bytes(wires: Iterable[Any]) -> int:
    return sum(math.prod(wire.shape) * wire.dtype.itemsize for wire in wires)


def describe(x: Any) -> str:
    return f"{x.dtype}{tuple(x.shape)}"


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A tree with its arrays taken out. Strings stay in it. One with no array is given an empty one."""

    structure: Any
    texts: tuple[tuple[int, str], ...]
    dtypes: tuple[Any, ...]
    keys: tuple[int, ...]

    @classmethod
    def split(cls, tree: Any, who: str) -> tuple["Arguments", list[jax.Array]]:
        leaves, structure = jax.tree.flatten(tree)
        texts = tuple((i, leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, str))
        arrays = [as_array(leaf, who) for leaf in leaves if not isinstance(leaf, str)]
        arrays = arrays or [jnp.zeros(0, bool)]  # JAX can keep an equation in a loop only by its operands.
        dtypes = tuple(array.dtype for array in arrays)
        return cls(structure, texts, dtypes, tuple(i for i, d in enumerate(dtypes) if is_key(d))), arrays

    def join(self, wires: Sequence[Any]) -> Any:
        leaves = list(wires[: self.structure.num_leaves - len(self.texts)])
        for i in self.keys:
            if isinstance(leaves[i], np.ndarray):
                leaves[i] = jax.random.wrap_key_data(jnp.asarray(leaves[i]), dtype=self.dtypes[i])
        for i, text in self.texts:
            leaves.insert(i, text)
        return self.structure.unflatten(leaves)


def as_array(leaf: Any, who: str) -> jax.Array:
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "iu":
        narrow = jax.dtypes.canonicalize_dtype(leaf.dtype)
        if narrow != leaf.dtype and not np.array_equal(leaf.astype(narrow), leaf):  # JAX would wrap it.
            raise OverflowError(
                f"{who} was given {leaf.dtype} values that {narrow} cannot hold. Turn on jax_enable_x64."
            )
    if not isinstance(leaf, jax.Array):
        try:
            return jnp.asarray(leaf)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{who} was given a {type(leaf).__name__}, and takes trees of arrays, numbers and strings. "
                "Bind anything else to the function, with functools.partial."
            ) from error
    on_device = jax.typeof(leaf).memory_space == jax.memory.Space.Device
    return leaf if on_device else jax.device_put(leaf, jax.memory.Space.Device)
