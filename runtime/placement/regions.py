"""The primitive behind `place`: a call that becomes `compute_on` only when it is lowered.

Until then JAX transforms it like any call. Waiting has three gains. The platform is known, so a place that it
lacks runs inline. The gradient's work is separate, so it can go elsewhere. And only plain equations are left,
so a region can be cut in pieces around what `compute_on` cannot hold, such as another region.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.compute_on import compute_on
from jax.extend import core
from jax.interpreters import mlir

from shunter.runtime.hardware import Hardware
from shunter.runtime.jaxpr import interpreter, walking
from shunter.runtime.placement import gpu_host, slices, sparse_cores, streams
from shunter.runtime.records import Region, mark, report_fallback
from shunter.runtime.sharding import partitioning


@dataclasses.dataclass(frozen=True)
class Placement:
    where: str
    backward: str
    name: str
    compiler_options: str | None  # As JSON, to be hashable.
    strict: bool

    def transposed(self) -> "Placement":
        name = self.name if self.name.endswith(" (backward)") else f"{self.name} (backward)"
        return dataclasses.replace(self, where=self.backward, name=name)


_COMPUTE_TYPES = {"host": "device_host"}
_region_p = core.Primitive("shunter_region")


def region(placement: Placement, jaxpr: core.Jaxpr, *args: Any) -> Sequence[Any]:
    return _region_p.bind(*args, call_jaxpr=jaxpr, placement=placement)


def _transpose(cotangents: Any, *args: Any, call_jaxpr: core.Jaxpr, placement: Placement) -> Any:
    return core.eval_jaxpr_transpose(
        _region_p, cotangents, *args, call_jaxpr=call_jaxpr, placement=placement.transposed()
    )


def _run_eagerly(*args: Any, **params: Any) -> Sequence[Any]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_region_p.bind, **params))(*args)


def _why_absent(where: str, platform: str) -> str | None:
    if where.startswith("stream:") and platform not in ("cuda", "rocm"):
        return f"only a GPU has streams, and this program is for a {platform.upper()}"
    if where == "sparsecore" and platform != "tpu":
        return (
            f"only a TPU has SparseCores, and this program is for a {'CPU' if platform == 'cpu' else 'GPU'}"
        )
    return None


def _lower(platform: str, ctx: Any, *args: Any, call_jaxpr: core.Jaxpr, placement: Placement) -> Any:
    where, absent = placement.where, _why_absent(placement.where, platform)
    if where == "sparsecore" and not absent and not walking.contains(call_jaxpr, sparse_cores.takes):
        absent = sparse_cores.NOTHING_TO_TAKE
    if absent:
        message = f"{placement.name} runs inline and not on {where}: {absent}."
        report_fallback(message, Hardware(platform, platform), placement.strict)

    is_inline = absent or platform == "cpu" or (where == "device" and placement.compiler_options is None)
    outside = _is_region if is_inline else functools.partial(_stays_outside, where, platform)
    if walking.contains(call_jaxpr, outside):
        return mlir.lower_fun(functools.partial(_in_pieces, placement, outside, call_jaxpr))(ctx, *args)

    if where == "host" and platform != "cpu":
        # The CPU's lowering rules, and none of the functions that were lowered for the accelerator.
        ctx = ctx.replace(
            platforms=("cpu",), module_context=ctx.module_context.replace(cached_primitive_lowerings={})
        )

    if where.startswith("stream:") and platform == "cuda" and not is_inline:
        ctx = streams.prepared(ctx)
    is_split = partitioning.has_shards_to_decide(ctx)

    def marked(*args: Any) -> list[Any]:
        with mark(Region(where=where, name=placement.name, reason=absent)):
            return (
                interpreter.evaluate(call_jaxpr, args)
                if is_inline
                else _computed_on(placement, platform, call_jaxpr, args, is_split)
            )

    return mlir.lower_fun(marked)(ctx, *args)


def _computed_on(
    placement: Placement, platform: str, jaxpr: core.Jaxpr, args: Sequence[Any], is_split: bool
) -> list[Any]:
    compiler_options = json.loads(placement.compiler_options or "null")
    if placement.where == "sparsecore":
        return sparse_cores.evaluate(jaxpr, args, compiler_options)
    if placement.where == "host" and platform != "tpu":
        return gpu_host.evaluate(jaxpr, args, compiler_options)
    # The body is already traced. Traced inside `compute_on`, each of its calls and loops would become a
    # stream region of its own, which XLA cannot nest.
    placed = compute_on(
        compute_type=_COMPUTE_TYPES.get(placement.where) or placement.where.replace("stream", "gpu_stream"),
        out_memory_spaces=[result.memory_space for result in jaxpr.out_avals],
        compiler_options=compiler_options,
    )
    if placement.where.startswith("stream:"):
        jaxpr, args = slices.with_hidden_offsets(jaxpr, args, is_split)
    results = placed(lambda *args: interpreter.evaluate(jaxpr, args))(*args)
    # XLA regroups host work, and its runtime fails if that parts a sort or a loop from one of its results.
    return jax.lax.optimization_barrier(results) if placement.where == "host" else results


def _is_region(equation: core.JaxprEqn) -> bool:
    return equation.primitive is _region_p


def _stays_outside(where: str, platform: str, equation: core.JaxprEqn) -> bool:
    """Whether the equation itself cannot be inside `compute_on`."""
    if _is_region(equation) or equation.primitive.name == "compute_on":
        return True
    if where.startswith("stream:"):
        # A transfer has a stream of its own.
        return equation.primitive.name == "device_put" and any(
            interpreter.type_of(before).memory_space != interpreter.type_of(after).memory_space
            for before, after in zip(equation.invars, equation.outvars, strict=True)
        )
    if where == "sparsecore":
        return sparse_cores.lacks_work(equation)
    if where == "host":
        return gpu_host.is_callback(equation) or (platform != "tpu" and gpu_host.is_library_call(equation))
    return False


def _in_pieces(
    placement: Placement, outside: Callable[[core.JaxprEqn], bool], jaxpr: core.Jaxpr, *args: Any
) -> list[Any]:
    """Runs each stretch of plain equations as a region, and what lies between them outside."""
    values = interpreter.inputs(jaxpr, args)
    users = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
    last_use = {value: at for at, atoms in enumerate(users) for value in interpreter.variables(atoms)}

    end, is_apart = 0, functools.partial(walking.equation_contains, wanted=outside)
    for apart, group in itertools.groupby(jaxpr.eqns, is_apart):
        stretch = list(group)
        end += len(stretch)
        if apart:
            for equation in stretch:
                if not outside(equation):
                    # A loop or a call around an inner region stays outside, and its body is placed in turn.
                    params = walking.map_bodies(functools.partial(_as_region, placement), equation.params)
                    interpreter.run(equation, values, **params)
                elif gpu_host.is_library_call(equation):
                    with mark(Region(where=placement.where, name=placement.name)):
                        gpu_host.run(equation, values)
                else:
                    interpreter.run(equation, values)
            continue
        made = [value for equation in stretch for value in equation.outvars]
        used = interpreter.variables([atom for equation in stretch for atom in equation.invars])
        inputs = [value for value in dict.fromkeys(used) if value in values]
        outputs = [value for value in made if last_use.get(value, -1) >= end]
        effects = frozenset().union(*(equation.effects for equation in stretch))
        piece = jaxpr.replace(constvars=(), invars=inputs, outvars=outputs, eqns=stretch, effects=effects)
        values.update(zip(outputs, region(placement, piece, *map(values.get, inputs)), strict=True))
    return [interpreter.read(values, atom) for atom in jaxpr.outvars]


def _as_region(placement: Placement, body: core.Jaxpr) -> core.Jaxpr:
    if not body.eqns:
        return body
    inputs = [*body.constvars, *body.invars]
    results = [core.Var(atom.aval) for atom in body.outvars]
    params = {"call_jaxpr": body.replace(constvars=(), invars=inputs), "placement": placement}
    call = core.new_jaxpr_eqn(inputs, results, _region_p, params, body.effects, ctx=body.eqns[0].ctx)
    return body.replace(eqns=[call], outvars=results)


core.register_call_primitive_rules(_region_p, transpose_rule=_transpose)
_region_p.def_impl(_run_eagerly)
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(_region_p, functools.partial(_lower, _platform), _platform, cacheable=False)
