"""Corrects two faults in how JAX lowers programs that use host memory. Others are lowered as before."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import jax

from shunter.runtime.private_api.backends import side_device
from shunter.runtime.private_api.host_effects import ORDERED
from shunter.runtime.private_api.patches.installing import Change, around
from shunter.runtime.private_api.patches.probes import probe


def count_tokens() -> Iterator[Change]:
    """JAX forgets the tokens when it lists the memory of a program's results."""
    from jax._src.interpreters import mlir

    def counting(lower: Any, ctx: Any, name: str, jaxpr: Any, effects: Any, **options: Any) -> Any:
        kinds = options.get("propagated_out_mem_kinds")
        if effects and kinds is not None and len(kinds) == len(jaxpr.out_avals):
            options["propagated_out_mem_kinds"] = (None,) * len(effects) + tuple(kinds)
        return lower(ctx, name, jaxpr, effects, **options)

    yield mlir, "lower_jaxpr_to_fun", around(counting)


def donate_within_each_memory() -> Iterator[Change]:
    """Without `out_shardings`, JAX pairs donated buffers with results by their sizes alone."""
    from jax._src import core
    from jax._src.interpreters import mlir

    def kinds(given: Any, avals: Any) -> list[str]:
        return [kind or core.mem_space_to_kind(_space(a)) for kind, a in zip(given, avals, strict=True)]

    def by_memory(set_up: Any, aliases: Any, ins: Any, outs: Any, donated: Any, *rest: Any) -> Any:
        in_kinds, out_kinds, *layouts = rest
        if in_kinds is not None and out_kinds is not None:
            in_kinds, out_kinds = kinds(in_kinds, ins), kinds(out_kinds, outs)
        return set_up(aliases, ins, outs, donated, in_kinds, out_kinds, *layouts)

    def in_order(lower: Any, ctx: Any, name: str, jaxpr: Any, effects: Any, **options: Any) -> Any:
        donors = options.get("xla_donated_args")
        if donors and "cpu" in ctx.platforms:
            given = list(itertools.compress(options["in_avals"], donors))
            if _may_pair_across_memories(given, jaxpr.out_avals):
                options["xla_donated_args"] = None
        return lower(ctx, name, jaxpr, effects, **options)

    yield mlir, "_set_up_aliases", around(by_memory)
    yield mlir, "lower_jaxpr_to_fun", around(in_order)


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


def _lowered(step: Any, devices: int) -> str:
    """`step` takes an array on the host and one on the device. JAX's backends do not start for this."""
    mesh = jax.sharding.AbstractMesh((devices,), ("x",))
    shardings = (jax.NamedSharding(mesh, jax.P("x"), memory_kind=kind) for kind in ("pinned_host", "device"))
    args = (jax.ShapeDtypeStruct((2,), "float32", sharding=sharding) for sharding in shardings)
    with jax.default_device(side_device()):
        return step.trace(*args).lower(lowering_platforms=("cpu",)).as_text()


def ordered_effects_are_lowered() -> bool:
    return "pinned_host" in _lowered(jax.jit(lambda a, b: probe(a, ORDERED)), 1)


def donations_keep_their_memory() -> bool:
    step = jax.jit(lambda a, b: (b, a), donate_argnums=(0, 1))
    aliases = re.findall(r"tf.aliasing_output = (\d)", _lowered(step, 1))
    return aliases == ["1", "0"] and "jax.buffer_donor" not in _lowered(step, 2)
