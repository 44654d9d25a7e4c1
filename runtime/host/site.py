"""A place where a program calls the host, and the primitive that carries it through JAX's transformations."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from shunter.runtime import private_api
from shunter.runtime.host.values import Arguments, Shape, host_dtype
from shunter.runtime.private_api import patches
from shunter.runtime.private_api.host_effects import ORDERED, effects_of
from shunter.runtime.private_api.patches.control_flow import in_one_pass
from shunter.runtime.sharding.layout import InputSharding, Spec, to_partition_spec, to_spec
from shunter.runtime.sharding.rules import ELLIPSIS, Dims, Rule, Sizes

Arrays = Sequence[jax.Array]


class Function:
    """A user's function as part of a cache key, whether or not it can be hashed."""

    def __init__(self, function: Callable[..., Any], who: str) -> None:
        if not callable(function):
            raise TypeError(
                f"The first argument of {who} must be a function; got a {type(function).__name__}."
            )
        self.call = function
        named = getattr(function, "func", function)
        self.name: str = getattr(named, "__qualname__", type(named).__qualname__).rpartition("<locals>.")[2]
        # A bound method is a new object each time. Any other equality may hide state that differs.
        owner = getattr(function, "__self__", None)
        self._key = id(function) if owner is None else (id(owner), getattr(function, "__func__", self.name))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self._key == other._key


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a site was lowered to."""

    platform: str
    peers: int = 1  # The devices of this process that reach it.
    # A last argument holds the shard's index, or -1 on a device that is to do nothing.
    positioned: bool = False
    muted_devices: tuple[int, ...] = ()  # Ordinals on which that is known to be -1.
    note: str = ""
    specs: tuple[Spec, ...] = ()  # How each operand is split.


@dataclasses.dataclass(frozen=True, repr=False)
class Site(abc.ABC):
    is_tap: ClassVar[bool]

    kind: str
    function: Function
    arguments: Arguments
    effect: core.Effect | None = None
    results: tuple[Shape, ...] = ()
    per_shard: bool = False
    rule: Rule | None = None
    axes: tuple[tuple[str, tuple[str, ...]], ...] | None = None  # For a rule, from `options(axes=)`.
    # For each first dimension that is run entry by entry, whether it is unrolled.
    loops: tuple[bool, ...] = ()
    on_device: bool = False
    has_side_effect: bool = False  # An enclosing equation has its effect, and XLA must keep the call.
    deciding: int | None = None  # If only so many first operands have a say in how a rule splits the call.
    last_is_optional: bool = False  # Where nothing reads the last result, the function is not asked for it.

    def __repr__(self) -> str:
        return f"host.{self.kind}({self.function.name})"

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        if self.effect is None:
            return pure_p.bind(*arrays, site=self)
        for patch in (patches.SCAN, patches.WHILE, patches.VMAP):
            patch.install()
        if self.effect is ORDERED:
            patches.HOST_ORDER.install()
        return effect_p.bind(*arrays, site=self)

    @property
    def splittable(self) -> frozenset[str]:
        return frozenset() if self.rule is None else self.rule.split

    def host_dtypes(self, place: Place) -> list[np.dtype]:
        """What NumPy reads each wire as."""
        return [*map(host_dtype, self.arguments.dtypes), *[np.dtype(np.int32)] * place.positioned]

    def operand_dims(self, arrays: Sequence[Any]) -> tuple[Dims, ...]:
        shapes = [Shape(x.shape, x.dtype) for x in arrays]
        if self.rule is None:
            return _unrelated("operand", shapes)
        return Sizes(self.rule).match("operand", self.rule.operands, shapes)

    def result_dims(self, operands: Sequence[Dims]) -> tuple[Dims, ...]:
        if self.rule is None or not self.results:
            return _unrelated("result", self.results)
        sizes = Sizes(self.rule)
        sizes.match("operand", self.rule.operands, [dims.shape for dims in operands])
        return sizes.match("result", self.rule.results, self.results)

    @abc.abstractmethod
    def native_function(self, place: Place) -> Callable[..., Any]:
        """What the handler calls. shunter/_native.pyi has the protocol."""

    @abc.abstractmethod
    def plain_function(self, place: Place) -> Callable[..., Any]:
        """From NumPy arrays of `host_dtypes` to wires, for JAX's own callbacks."""

    @abc.abstractmethod
    def jvp(self, primals: Arrays) -> None:
        """Runs the site on the primals, or raises."""

    @abc.abstractmethod
    def vmap(self, arrays: Arrays, batched: tuple[bool, ...], size: int) -> Arrays:
        """The arrays that are `batched`, and all the results, have a new first dimension."""


def _unrelated(role: str, shapes: Sequence[Shape]) -> tuple[Dims, ...]:
    return tuple(
        Dims(tuple(f"{ELLIPSIS}{role}{i}.{j}" for j in range(s.ndim)), s) for i, s in enumerate(shapes)
    )


def _abstract_eval(*avals: Any, site: Site) -> tuple[list[Any], core.Effects]:
    meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
    mesh = next(meshes, jax.sharding.get_abstract_mesh())
    operands = site.operand_dims(avals)
    specs = tuple(to_spec(aval.sharding.spec, aval.ndim) for aval in avals)
    layout = InputSharding(operands, specs, mesh.shape_tuple, len(avals)).layout(site.splittable)
    varying = frozenset[str]().union(*(aval.manual_axis_type.varying for aval in avals))
    results = [
        jax.core.ShapedArray(
            dims.shape.shape,
            dims.shape.dtype,
            sharding=jax.NamedSharding(mesh, to_partition_spec(layout.spec(dims))),
            manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
        )
        for dims in site.result_dims(operands)
    ]
    return results, effects_of(site.effect)


def _jvp(primals: Arrays, _: Any, *, site: Site) -> tuple[Arrays, Arrays]:
    site.jvp(primals)
    return [], []


def _batch(arrays: Arrays, dims: Sequence[int | None], *, site: Site) -> tuple[Arrays, list[int]]:
    moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(arrays, dims, strict=True)]
    size = next(x.shape[0] for x, dim in zip(moved, dims, strict=True) if dim is not None)
    return site.vmap(moved, tuple(dim is not None for dim in dims), size), [0] * len(site.results)


def _without_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], core.JaxprEqn]:
    equation: core.JaxprEqn = rest[-1]  # jax 0.12 passes the live inputs before it.
    site = equation.params["site"]
    if site.last_is_optional and not used[-1]:
        rule = site.rule and dataclasses.replace(site.rule, results=site.rule.results[:-1])
        structure = jax.tree.structure([0] * (len(used) - 1))
        site = dataclasses.replace(
            site, results=site.results[:-1], structure=structure, rule=rule, last_is_optional=False
        )
        equation = equation.replace(outvars=equation.outvars[:-1], params={"site": site})
    return [True] * len(equation.invars), equation


@functools.lru_cache(maxsize=256)
def _compiled(site: Site) -> Callable[..., Arrays]:
    def host(*arrays: jax.Array) -> Arrays:
        return site(*arrays)

    return jax.jit(host)


def _run_eagerly(*arrays: jax.Array, site: Site) -> Arrays:
    with jax.disable_jit(False):
        return _compiled(site)(*arrays)


def _primitive(name: str) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_run_eagerly)
    primitive.def_effectful_abstract_eval(_abstract_eval)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = lambda _, *arrays, site: [None] * len(arrays)
    batching.primitive_batchers[primitive] = _batch
    private_api.lower_with_devices(primitive)
    return primitive


pure_p, effect_p = _primitive("shunter_host"), _primitive("shunter_host_effect")
partial_eval.dce_rules[effect_p] = _without_unused
partial_eval.partial_eval_jaxpr_custom_rules[effect_p] = in_one_pass
private_api.never_recompute(effect_p)
