"""Host regions in a GPU's program. XLA aborts the process on one that it cannot compile.

Its pass that gathers host work into calls fails on a function that is called twice, as `gamma` calls its
random bits, and on an operand that is also a result. So a region is given to it as the finished call.

It also compiles that call without the CPU's FFI handlers, LAPACK's among them. What needs one goes through
`host.call` instead.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.compute_on import compute_on
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import xla_metadata_call
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from shunter.runtime import private_api
from shunter.runtime.host import calls
from shunter.runtime.jaxpr import interpreter, walking
from shunter.runtime.kernel.primitive import KernelPrimitive

_CALLBACKS = frozenset(
    {"pure_callback", "io_callback", "debug_callback", "debug_print", "shunter_host", "shunter_host_effect"}
)
# XLA itself replaces a custom call with no layouts. It would turn a composite into an op of the GPU's.
_HANDLER_CALL = re.compile(r"stablehlo\.(custom_call.*result_layouts|composite)")


def evaluate(jaxpr: Jaxpr, args: Sequence[Any], compiler_options: dict[str, Any] | None) -> list[Any]:
    # XLA's copy of a call shares its loops, and a loop must not have two callers. So they lie a call deeper.
    @functools.partial(xla_metadata_call, inlineable="false")
    def body(*args: Any) -> list[Any]:
        # A call that XLA drops or merges leaves its loops behind, on which it then fails. To XLA, drawing
        # this number is a side effect.
        jax.lax.rng_uniform(0.0, 1.0, ())
        return interpreter.evaluate(jaxpr, args)

    placed = compute_on(
        compute_type="device",
        out_memory_spaces=[result.memory_space for result in jaxpr.out_avals],
        compiler_options=(compiler_options or {}) | {"device_type": "DEVICE_TYPE_HOST"},
    )
    return jax.lax.optimization_barrier(_row_major(placed(body)(*_row_major(args))))


def _row_major(arrays: Sequence[Any]) -> list[Any]:
    """The host's program takes no other layout, and XLA may pick one beside a transpose or a convolution."""
    return [with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if x.ndim > 1 else x for x in arrays]


def is_callback(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _CALLBACKS


def is_library_call(equation: JaxprEqn) -> bool:
    if equation.primitive.name == "ffi_call" or isinstance(
        equation.params.get("kernel_primitive"), KernelPrimitive
    ):
        return True
    if equation.effects or is_callback(equation) or walking.bodies(equation):
        return False
    return _calls_a_handler(equation.primitive, tuple(equation.params.items()), _shapes(equation.invars))


@functools.lru_cache(maxsize=4096)
def _calls_a_handler(primitive: Primitive, params: tuple[Any, ...], shapes: tuple[Any, ...]) -> bool:
    """Asks the CPU's lowering, since any library can add a primitive that does."""
    with private_api.no_mesh():
        try:
            lowered = _alone(primitive, dict(params)).trace(*shapes).lower(lowering_platforms=("cpu",))
        except Exception:  # It names mesh axes, or has a fault that the real lowering will report.
            return False
    return bool(_HANDLER_CALL.search(lowered.as_text()))


def _alone(primitive: Primitive, params: dict[str, Any]) -> Any:
    return jax.jit(functools.partial(primitive.bind, **primitive.get_bind_params(params)))


def _shapes(atoms: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms)


def run(equation: JaxprEqn, values: interpreter.Values) -> None:
    on_cpu, shapes = _alone(equation.primitive, equation.params), list(_shapes(equation.outvars))

    def host_region(*operands: Any) -> list[Any]:
        return jax.device_get(jax.tree.leaves(on_cpu(*operands)))

    with interpreter.context_of(equation):
        results = calls.call(host_region, shapes, *interpreter.operands(values, equation))
    values.update(zip(equation.outvars, results, strict=True))
