"""Everything about one call of an op except the values of its operands."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from shunter.runtime import options
from shunter.runtime.hardware import Hardware
from shunter.runtime.kernel.backend import XLA, Backend
from shunter.runtime.sharding.layout import InputSharding
from shunter.runtime.sharding.rules import Dims, Rule, Shape, Sizes


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """Flattens with None as a leaf, since a rule has a term for an operand or a result that is None."""
    return jax.tree.flatten(tree, is_leaf=lambda leaf: leaf is None)


def shape_of(array: Any) -> Shape:
    return Shape(array.shape, array.dtype)


def describe(shape: Shape | None) -> str:
    return "None" if shape is None else f"{shape.dtype}[{','.join(map(str, shape.shape))}]"


def spread(present: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    """Puts None back wherever `like` has it."""
    values = iter(present)
    return [None if entry is None else next(values) for entry in like]


@dataclasses.dataclass(frozen=True)
class Request:
    rule: Rule
    backends: tuple[Backend, ...]  # In the order of registration: the reference, if any, is first.
    result_shapes: Callable[..., Any]
    shapes: tuple[Shape | None, ...]
    static: tuple[tuple[str, Any, Any], ...]  # With the type, since 1 == 1.0 == True.
    implementation: str | None
    options: options.Options
    hardware: Hardware
    precision: str | None
    example: Callable[..., Mapping[int, Any]] | None = None
    nonce: object = None  # Makes it unequal to any other, so that no trace of it is reused.

    @property
    def op(self) -> str:
        return self.rule.op

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value, _ in self.static}

    @functools.cached_property
    def operands(self) -> tuple[Dims, ...]:
        """The operands that are not None. Likewise `results`."""
        return Sizes(self.rule).match("operand", self.rule.operands, self.shapes)

    @functools.cached_property
    def results(self) -> tuple[Dims, ...]:
        return self.sizes().match("result", self.rule.results, self._flat_results[0])

    def ranked(self, shards: Sequence[Shape | None]) -> dict[Backend, float]:
        """Each backend's priority for these shards, the first choice first."""

        def priority(backend: Backend) -> float:
            # A GPU's kernel is no first choice on a TPU, and a TPU's is none elsewhere.
            if backend.platform and (backend.platform == "tpu") != (self.hardware.platform == "tpu"):
                return 0
            given = backend.priority
            return given(*shards, **self.keywords) if callable(given) else given

        # At equal priority "xla" comes first, so that 0 means "only if named or measured"; then the latest.
        names = [backend.name for backend in reversed(self.backends)]
        ranks = {
            backend: priority(backend) for name in dict.fromkeys(names) for backend in self._variants(name)
        }
        return dict(sorted(ranks.items(), key=lambda pair: (-pair[1], pair[0].name != XLA)))

    def _variants(self, name: str) -> list[Backend]:
        """The backends of one name, the most specific first. If any suits this device, only those that do."""
        named = [backend for backend in reversed(self.backends) if backend.name == name]
        fit = [backend for backend in named if not backend.unfit_for(self.hardware, self.options.interpret)]
        return sorted(fit or named, key=lambda backend: backend.needs, reverse=True)

    def sizes(self) -> Sizes:
        sizes = Sizes(self.rule)
        sizes.match("operand", self.rule.operands, self.shapes)
        return sizes

    @property
    def result_slots(self) -> list[Shape | None]:
        return self._flat_results[0]

    def pack(self, results: Sequence[Any]) -> Any:
        """From the results that are not None to what the op returns."""
        slots, tree = self._flat_results
        return tree.unflatten(spread(results, slots))

    @functools.cached_property
    def _flat_results(self) -> tuple[list[Shape | None], Any]:
        with self.context():
            leaves, tree = flatten(self.result_shapes(*self.shapes, **self.keywords))
        return [None if leaf is None else shape_of(leaf) for leaf in leaves], tree

    @functools.cached_property
    def unsplit(self) -> InputSharding:
        specs = tuple(((),) * len(dims.names) for dims in self.operands)
        return InputSharding(self.operands, specs, (), len(self.operands))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The settings of the call, for a pass that is traced after the caller's blocks have ended."""
        settings = dataclasses.replace(self.options, serving=self.hardware)
        with options.restored(settings), jax.default_matmul_precision(self.precision):
            yield
