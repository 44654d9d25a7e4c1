"""Corrects two faults in how JAX lowers programs that use host memory. Others are lowered as before."""

import functools
import itertools
from typing import Any

import jax

from shunter.runtime.private_api.patching import patch

_LOWERED = ("ctx", "name", "jaxpr", "effects")


@functools.cache
def allow_ordered_effects_with_host_memory() -> None:
    """JAX forgets the tokens when it lists the memory of a program's results, and so fails to lower it."""
    from jax._src.interpreters import mlir

    @patch(mlir, "lower_jaxpr_to_fun", reads=(*_LOWERED, "propagated_out_mem_kinds"))
    def counting_tokens(lower: Any, ctx: Any, name: str, jaxpr: Any, effects: Any, **options: Any) -> Any:
        kinds = options.get("propagated_out_mem_kinds")
        if effects and kinds is not None and len(kinds) == len(jaxpr.out_avals):
            options["propagated_out_mem_kinds"] = (None,) * len(effects) + tuple(kinds)
        return lower(ctx, name, jaxpr, effects, **options)


@functools.cache
def donate_within_each_memory() -> None:
    """Without `out_shardings`, JAX reuses a donated host buffer for a result on the device, and aborts."""
    from jax._src import core
    from jax._src.interpreters import mlir

    def kinds(given: Any, avals: Any) -> list[str]:
        return [kind or core.mem_space_to_kind(_space(a)) for kind, a in zip(given, avals, strict=True)]

    buffers = ("input_output_aliases", "avals_in", "avals_out", "donated_args")

    @patch(mlir, "_set_up_aliases", reads=(*buffers, "arg_memory_kinds", "result_memory_kinds"))
    def by_memory(
        set_up: Any,
        aliases: Any,
        ins: Any,
        outs: Any,
        donated: Any,
        in_kinds: Any,
        out_kinds: Any,
        *rest: Any,
    ) -> Any:
        if in_kinds is not None and out_kinds is not None:
            in_kinds, out_kinds = kinds(in_kinds, ins), kinds(out_kinds, outs)
        return set_up(aliases, ins, outs, donated, in_kinds, out_kinds, *rest)

    @patch(mlir, "lower_jaxpr_to_fun", reads=(*_LOWERED, "in_avals", "xla_donated_args"))
    def in_order(lower: Any, ctx: Any, name: str, jaxpr: Any, effects: Any, **options: Any) -> Any:
        donors = options.get("xla_donated_args")
        if donors and "cpu" in ctx.platforms:
            given = list(itertools.compress(options["in_avals"], donors))
            if _may_pair_across_memories(given, jaxpr.out_avals):
                options["xla_donated_args"] = None
        return lower(ctx, name, jaxpr, effects, **options)


def _space(aval: Any) -> Any:
    return getattr(aval, "memory_space", jax.memory.Space.Device)  # A token has none.


def _may_pair_across_memories(donated: list[Any], results: list[Any]) -> bool:
    """On a mesh XLA pairs buffers of one size in their order. For a CPU it does not know their memories."""
    for size in {aval.size for aval in donated}:
        ins, outs = (
            [_space(a) for a in avals if getattr(a, "size", None) == size] for avals in (donated, results)
        )
        if len({*ins, *outs}) > 1 and ins != outs[: len(ins)]:
            return True
    return False
