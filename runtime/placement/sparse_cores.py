"""What a TPU's SparseCores can run, and how to ask for it.

XLA looks only at the last op of a `compute_on`, ignores most that it cannot move, and aborts the process at
some. So each op that it is known to take is placed alone, and the rest of a region stays on the TensorCores.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.compute_on import compute_on
from jax.extend.core import Jaxpr, JaxprEqn
from jax.lax import GatherScatterMode

from shunter.runtime import options
from shunter.runtime.hardware import CHIPS
from shunter.runtime.jaxpr import interpreter, walking

_WIDEST_SCATTER = 128  # Wider rows overflow a SparseCore's memory, and the program does not compile.
_SUMS = ("psum", "psum_invariant")
_ALL_GATHERS = ("all_gather", "all_gather_invariant")

NOTHING_TO_TAKE = (
    "it has no work that a SparseCore takes: look-ups, scatter-adds of rows of at most "
    f"{_WIDEST_SCATTER} numbers, and psum, psum_scatter and (after v5p) all_gather of arrays"
)


def takes(equation: JaxprEqn) -> bool:
    name, shapes = equation.primitive.name, [getattr(atom.aval, "shape", ()) for atom in equation.invars]
    if name in ("gather", "scatter-add"):
        window = equation.params["dimension_numbers"].update_window_dims if name == "scatter-add" else ()
        return math.prod(shapes[1][:-1]) > 1 and math.prod(shapes[2][d] for d in window) <= _WIDEST_SCATTER
    if name in _ALL_GATHERS:
        with interpreter.context_of(equation):
            if options.hardware().kind.removesuffix("p") == CHIPS["v5p"].kind:
                return False
    return name in (*_SUMS, *_ALL_GATHERS, "reduce_scatter") and all(math.prod(shape) > 1 for shape in shapes)


def lacks_work(equation: JaxprEqn) -> bool:
    return not walking.equation_contains(equation, takes)


def evaluate(jaxpr: Jaxpr, args: Sequence[Any], compiler_options: Mapping[str, Any] | None) -> list[Any]:
    """Runs equations that `takes` accepts."""
    return interpreter.evaluate(jaxpr, args, functools.partial(_step, compiler_options))


def _step(compiler_options: Mapping[str, Any] | None, equation: JaxprEqn, values: interpreter.Values) -> None:
    name, operands = equation.primitive.name, interpreter.operands(values, equation)
    fills = name == "gather" and equation.params["mode"] == GatherScatterMode.FILL_OR_DROP
    if name in _SUMS and compiler_options is None:
        compiler_options = {"sparse_core_config": {"core_ids": [0]}}  # With no core named, a sum stays put.

    def alone(*operands: Any) -> list[Any]:
        own = dict(zip(interpreter.variables(equation.invars), operands, strict=True))
        interpreter.run(equation, own, **({"mode": GatherScatterMode.CLIP} if fills else {}))
        return [own[result] for result in equation.outvars]

    results = compute_on(
        compute_type="tpu_sparsecore",
        out_memory_spaces=[jax.memory.Space.Device] * len(equation.outvars),
        compiler_options=compiler_options and dict(compiler_options),
    )(alone)(*(values[variable] for variable in interpreter.variables(equation.invars)))
    if fills:  # As `jnp.take` does. Left inside, this select would be the region's last op.
        with interpreter.context_of(equation):
            results = [_filled(results[0], operands[0], operands[1], equation.params)]
    values.update(zip(equation.outvars, results, strict=True))


def _filled(rows: jax.Array, table: Any, indices: Any, params: Mapping[str, Any]) -> jax.Array:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    last = jnp.array([table.shape[axis] - sizes[axis] for axis in numbers.start_index_map])
    inside = jnp.all((indices >= 0) & (indices <= last.reshape(*[1] * (indices.ndim - 1), -1)), -1)
    fill = jnp.array(params["fill_value"], rows.dtype)
    return jnp.where(jnp.expand_dims(inside, numbers.offset_dims), rows, fill)
