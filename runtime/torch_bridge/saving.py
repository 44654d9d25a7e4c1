"""Makes `remat` save an array, whatever its policy."""

import jax
from jax.extend import core
from jax.interpreters import batching, mlir, partial_eval

from shunter.runtime import private_api
from shunter.runtime.private_api.patches.control_flow import in_one_pass


def saved(array: jax.Array) -> jax.Array:
    """The array itself, which `remat` then keeps and does not compute again."""
    return _saved_p.bind(array)[0]


_saved_p = core.Primitive("shunter_saved")
_saved_p.multiple_results = True
_saved_p.def_impl(lambda array: [array])
_saved_p.def_abstract_eval(lambda array: [array])
mlir.register_lowering(_saved_p, lambda _, array: [array])
batching.primitive_batchers[_saved_p] = lambda arrays, dims: (_saved_p.bind(*arrays), dims)
partial_eval.partial_eval_jaxpr_custom_rules[_saved_p] = in_one_pass
private_api.never_recompute(_saved_p)
