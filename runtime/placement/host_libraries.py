"""Runs, through a callback, what a GPU program's host regions cannot hold.

XLA compiles such a region without the CPU's FFI handlers, LAPACK's among them, and aborts if it meets one.
"""

import functools
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from shunter.runtime.host import calls
from shunter.runtime.kernel.stage import Stage
from shunter.runtime.placement import equations

_LIBRARY_CALLS = frozenset(
    """cholesky eig eigh ffi_call geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    triangular_solve tridiagonal tridiagonal_solve""".split()  # noqa: SIM905
)
_CALLBACKS = frozenset(
    {"pure_callback", "io_callback", "debug_callback", "debug_print", "shunter_host", "shunter_host_effect"}
)


def is_callback(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _CALLBACKS


def is_library_call(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _LIBRARY_CALLS or isinstance(equation.params.get("stage"), Stage)


def run(equation: JaxprEqn, values: equations.Values) -> None:
    primitive = equation.primitive
    on_cpu = jax.jit(functools.partial(primitive.bind, **primitive.get_bind_params(equation.params)))

    def host_region(*operands: Any) -> list[Any]:
        return jax.device_get(jax.tree.leaves(on_cpu(*operands)))

    shapes = [
        jax.ShapeDtypeStruct(equations.type_of(result).shape, equations.type_of(result).dtype)
        for result in equation.outvars
    ]
    with equations.context_of(equation):
        results = calls.call(host_region, shapes, *(equations.read(values, atom) for atom in equation.invars))
    values.update(zip(equation.outvars, results, strict=True))
