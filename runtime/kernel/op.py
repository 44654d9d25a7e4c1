"""`shunter.kernel`, and the op that it returns."""

import contextlib
import contextvars
import difflib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shunter.runtime import options, private_api, records
from shunter.runtime.hardware import HOST, Hardware, default_hardware, hardware_of
from shunter.runtime.intercept import interceptors
from shunter.runtime.intercept.context import holding
from shunter.runtime.kernel import routes
from shunter.runtime.kernel.backend import INTERPRETERS, PLATFORMS, XLA, Backend
from shunter.runtime.kernel.choice import Choice, choose
from shunter.runtime.kernel.passes import saveable
from shunter.runtime.kernel.request import Request, shape_of, spread
from shunter.runtime.sharding.rules import Rule

# Equal calls share one request, and so what it has worked out.
_request = private_api.cache_by_trace_context(Request)
# Every name so far, by which a misspelt option is told from one that is meant for another op.
_op_names: set[str] = set()
_backend_names = {XLA, "cudnn", "cutlass", *INTERPRETERS}
# Is shown each call before it runs, as `watcher(request, operands)`.
watcher = contextvars.ContextVar[Callable[[Request, list[jax.Array]], None] | None]("watcher", default=None)


class Previewed(Exception):
    """Ends a call under `previewing`."""


@contextlib.contextmanager
def previewing() -> Iterator[list[Choice]]:
    """An op that the block calls only chooses the backend for its whole arrays, and raises `Previewed`."""
    choices: list[Choice] = []

    def preview(request: Request, _: Any) -> None:
        choices.append(choose(request, request.unsplit))
        raise Previewed

    with holding(watcher, preview):
        yield choices


class Kernel:
    """An op that chooses a backend and runs it on each shard. `shunter.kernel` makes one."""

    def __init__(
        self, rule: Rule, reference: Callable[..., Any] | None, result_shapes: Any, example: Any
    ) -> None:
        self._rule, self._reference, self._example = rule, reference, example
        self._backends: tuple[Backend, ...] = ()
        if reference is not None:
            self._backends = (Backend(XLA, reference, is_reference=True),)

        def shapes(*operands: Any, **static: Any) -> Any:
            if result_shapes is None:
                assert reference is not None
                return jax.eval_shape(functools.partial(reference, **static), *operands)
            return result_shapes(*operands, **static) if callable(result_shapes) else result_shapes

        self._result_shapes = shapes
        self.__name__ = rule.op
        _op_names.add(rule.op)

    def __repr__(self) -> str:
        return f"<kernel {self.name}: {self._rule.text}>"

    @property
    def name(self) -> str:
        return self._rule.op

    @property
    def implementations(self) -> tuple[str, ...]:
        """The names of the backends, whether or not they can run here."""
        return tuple(dict.fromkeys(backend.name for backend in self._backends))

    def register(
        self,
        name: str,
        forward: Callable[..., Any] | str,
        *,
        platform: str | None = None,
        vjp: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
        supports: Callable[..., str | None] | None = None,
        priority: float | Callable[..., float] | None = None,
        capability: str | None = None,
        tilings: Sequence[Hashable] | Callable[..., Sequence[Hashable]] | None = None,
        residuals: str | Callable[..., str] | None = None,
        axes: bool = False,
        collectives: str = "",
        expects: Mapping[str, str] | Callable[..., Mapping[str, str]] | None = None,
        interpreter: str | None = None,
    ) -> None:
        """Adds a backend, or replaces the one with the same name, platform and capability.

        A function of the shards is called as `f(*shards, **static)`, with a `jax.ShapeDtypeStruct` or None
        for each operand.

        Args:
            name: What `implementation=` and `explain` call it. A backend named "xla" must be plain JAX: it
                goes before the reference, and serves `jvp` and second derivatives.
            forward: `forward(*shards, **static)`. Or the name of a module, imported when first wanted, that
                defines `forward` and any of `vjp`, `supports`, `tilings`, `residuals`, `axes`,
                `collectives` and `expects`.
            platform: "cuda", "rocm", "tpu" or "cpu". By default, any.
            vjp: `fwd(*shards, **static)` returns `(results, residuals)`, and
                `bwd(residuals, cotangents, **static)` a gradient or None for each operand. By default the
                reference's gradient is used.
            supports: A function of the shards that returns None, or the reason why it cannot serve.
            priority: A number or a function of the shards; by default 1, and 0 for "xla". The highest serves.
                At 0 or less a backend serves only if it is named, or measured fastest.
            capability: The CUDA compute capability that it needs, as "9.0" or ">=8.0". Among backends of
                one name and priority that suit a GPU, an exact one comes first, and then the highest bound.
            tilings: Settings for `shunter.tune` to choose among, or a function of the shards that lists
                them. One is passed as `tiling=`, by default the first.
            residuals: A rule's term for each residual, or a function of `**static` that returns them. Without
                it, a backward pass on an Auto mesh runs `fwd` again.
            axes: Pass `axes=`, the mesh axes that split each dimension.
            collectives: Further dimensions that may be split, over which the backend runs its own
                collectives. It must complete the results; gradients are summed for it. Implies `axes`.
            expects: `{description: regular expression}` for `explain` to confirm in the compiled program, or
                a function of the shards that returns that.
            interpreter: "mosaic_gpu" or "mosaic_tpu", to run on a CPU under `options(interpret=True)`. It
                defaults to the backend's name, if that is one of them.
        """
        platform = "cuda" if platform == "gpu" else platform
        if platform not in (None, *PLATFORMS):
            raise ValueError(f"Unknown platform {platform!r}. Use one of {PLATFORMS}, or None for any.")
        if interpreter not in (None, *INTERPRETERS):
            raise ValueError(f"Unknown interpreter {interpreter!r}. Use one of {INTERPRETERS}.")
        self._rule.named("collectives", collectives)
        code = {
            "vjp": vjp,
            "supports": supports,
            "tilings": tilings,
            "residuals": residuals,
            "axes": axes,
            "collectives": collectives,
            "expects": expects,
        }
        backend = Backend(
            name,
            forward,
            {field: value for field, value in code.items() if value},
            platform,
            capability,
            int(name != XLA) if priority is None else priority,
            interpreter or (name if name in INTERPRETERS else None),
        )
        key = name, platform, backend.needs
        kept = (b for b in self._backends if b.is_reference or (b.name, b.platform, b.needs) != key)
        self._backends = (*kept, backend)
        _backend_names.add(name)

    def __call__(self, *operands: Any, implementation: str | None = None, **static: Any) -> Any:
        """Runs the op. Operands are arrays or None; keyword arguments are static, and must be hashable."""
        arrays = [self._as_array(number, x) for number, x in enumerate(operands) if x is not None]
        active = options.current()
        self._check_spelling(active)
        intercepted = interceptors.reason()
        request = _request(
            self._rule,
            self._backends,
            self._result_shapes,
            tuple(spread([shape_of(array) for array in arrays], operands)),
            tuple(
                (name, self._hashable(name, static[name]), _types(static[name])) for name in sorted(static)
            ),
            implementation,
            active,
            HOST if active.on_host else active.target or _hardware(arrays),
            jax.config.jax_default_matmul_precision,
            self._example,
            object() if intercepted else None,
        )
        named = implementation or (active.preferred(self.name) if active.names_op(self.name) else None)
        if intercepted and self._reference is not None and named in (None, XLA):
            accepted = self.implementations == (XLA,) or XLA in (named, active.preferred(self.name))
            with contextlib.nullcontext() if accepted else records.stock_path(self.name, intercepted):
                return self._in_callers_trace(*spread(arrays, operands), **request.keywords)
        if watch := watcher.get():
            watch(request, arrays)
        with records.call_site():
            return request.pack(routes.run(request, arrays))

    def _in_callers_trace(self, /, *operands: Any, **static: Any) -> Any:
        assert self._reference is not None
        with jax.disable_jit():  # `jnp.dot` and its like keep traces too.
            results = self._reference(*operands, **static)
        return jax.tree.map(lambda result: saveable(self.name, [result])[0], results)

    def _check_spelling(self, active: options.Options) -> None:
        for op, backend in active.implementations:
            if op == options.EVERY_OP and backend not in _backend_names:
                raise ValueError(
                    f"shunter.options prefers {backend!r}, and no op has such a backend. "
                    f"{self.name} has {', '.join(map(repr, self.implementations))}."
                )
            if op not in _op_names and difflib.get_close_matches(op, [self.name], cutoff=0.85):
                raise ValueError(
                    f"shunter.options names the op {op!r}, and there is none. Use {self.name!r}."
                )

    def _as_array(self, number: int, operand: Any) -> jax.Array:
        if not isinstance(operand, jax.Array):
            try:
                operand = jnp.asarray(operand)
            except (TypeError, ValueError) as error:
                raise TypeError(
                    f"Operand {number} of {self.name} is a {type(operand).__name__}. Operands are arrays or "
                    "None: pass anything else by keyword."
                ) from error
        # A weak type would let the reference and a backend promote differently.
        return (
            jax.lax.convert_element_type(operand, operand.dtype) if jax.typeof(operand).weak_type else operand
        )

    def _hashable(self, name: str, value: Any) -> Hashable:
        value = tuple(value) if isinstance(value, list) else value
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"The keyword argument {name!r} of {self.name} is static, so it must be hashable, and a "
                f"{type(value).__name__} is not. Pass an array as an operand, with a term in the rule."
            ) from None
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            raise TypeError(
                f"The keyword argument {name!r} of {self.name} is static, and holds arrays, whose first "
                "values would be kept for ever. Pass them as operands, with terms in the rule."
            )
        return value


def _types(value: Any) -> Any:
    return tuple(map(_types, value)) if type(value) in (tuple, list) else type(value)


def _hardware(arrays: Sequence[jax.Array]) -> Hardware:
    if device := routes.mesh_of(arrays).abstract_device:
        return hardware_of(device)
    for array in arrays:
        if not isinstance(array, jax.core.Tracer) and array.committed:
            return hardware_of(next(iter(array.devices())))
    return default_hardware()


def kernel(
    reference: Callable[..., Any] | None = None,
    rule: str | None = None,
    split: str = "",
    *,
    name: str | None = None,
    result_shapes: Any = None,
    example: Callable[..., Mapping[int, Any]] | None = None,
) -> Kernel:
    """Makes an op that works under `jit`, `grad`, `vmap` and any mesh, whatever its backends hold.

    Args:
        reference: The op in plain JAX, `reference(*operands, **static)`. It is the fallback, and the gradient
            of a backend that has none.
        rule: Names the dimensions of each operand and result, as in `"... k, k n -> ... n"`. `k?` may be 1 or
            any divisor of `k`, and `_` may be any size.
        split: The dimensions, besides `...`, that may be split over devices. A result or a gradient that
            lacks one is summed over them.
        name: What `options` and `explain` call the op. By default, the reference's name.
        result_shapes: With no reference, the results as `jax.ShapeDtypeStruct`s, or a function of
            `(*operand_shapes, **static)` that returns them.
        example: A function of the shards that returns `{operand's number: value}`, for `shunter.tune` to
            time the op on. Its own values are random floats, integers that are 0 and masks that are True.

    Example:
        >>> double = kernel(lambda x: 2 * x, rule="... -> ...", name="double")
        >>> double.register("add", lambda x: x + x)
        >>> float(jax.grad(double)(3.0))
        2.0
    """
    if rule is None:
        raise TypeError("shunter.kernel needs a rule, such as rule='... k, k n -> ... n'.")
    if reference is None and result_shapes is None:
        raise TypeError("shunter.kernel needs a reference, or else result_shapes=.")
    name = name or getattr(getattr(reference, "func", reference), "__name__", "kernel")
    return Kernel(Rule.parse(name, rule, split), reference, result_shapes, example)
