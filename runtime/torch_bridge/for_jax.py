"""The JAX function that `from_torch` returns."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

from shunter.runtime import dlpack
from shunter.runtime.host.calls import fill
from shunter.runtime.host.results import check_structure, promised
from shunter.runtime.host.values import Shape, as_array
from shunter.runtime.kernel.stage import is_float, vary_alike
from shunter.runtime.torch_bridge import narrowing, randomness, trees
from shunter.runtime.torch_bridge.tensors import torch_dtype

Arrays = Sequence[jax.Array]


def _as_tensor(buffer: Any) -> Any:
    if 0 in buffer.shape:
        device = "cpu" if isinstance(buffer, np.ndarray) else f"cuda:{buffer.__dlpack_device__()[1]}"
        return torch.empty(buffer.shape, dtype=torch_dtype(buffer.dtype, "An array"), device=device)
    if isinstance(buffer, np.ndarray):
        return torch.from_dlpack(
            dlpack.capsule(buffer.ctypes.data, buffer.shape, buffer.dtype, (dlpack.CPU, 0), buffer)
        )
    return torch.from_dlpack(buffer.__dlpack__(stream=-1))


@contextlib.contextmanager
def _as_if_on_a_new_thread(buffer: Any, stream: int | None) -> Iterator[None]:
    """XLA may call on the user's own thread, and the modes that are set there must not matter."""
    kind = "cpu" if stream is None else "cuda"
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(kind, enabled=False):
        if stream is None:
            yield
            return
        device = torch.device("cuda", buffer.__dlpack_device__()[1])
        ours, theirs = torch.cuda.ExternalStream(stream, device), torch.cuda.current_stream(device)
        # The function may close over tensors, such as a module's weights, that torch works on between steps.
        ours.wait_stream(theirs)
        try:
            with torch.cuda.device(device), torch.cuda.stream(ours):
                yield
        finally:
            theirs.wait_stream(ours)


def _as_tuple(leaf: Any) -> Any:
    """To JAX, the named results of an op such as `torch.topk` are one leaf."""
    return tuple(leaf) if isinstance(leaf, tuple) else leaf


@dataclasses.dataclass(frozen=True, eq=False)
class _Passes:
    """The torch function on flat buffers, for one kind of call."""

    fn: Callable[..., Any]
    name: str
    arguments: Any
    static: tuple[tuple[int, Any, type], ...]
    results: Any

    def tree(self, arrays: Sequence[Any]) -> Any:
        leaves = list(arrays)
        for position, value, _ in self.static:
            leaves.insert(position, value)
        return self.arguments.unflatten(leaves)

    def _run(self, tensors: Sequence[Any]) -> list[Any]:
        versions = [tensor._version for tensor in tensors]
        args, kwargs = self.tree(tensors)
        leaves, structure = jax.tree.flatten(jax.tree.map(_as_tuple, self.fn(*args, **kwargs)))
        if versions != [tensor._version for tensor in tensors]:
            raise RuntimeError(
                f"{self.name} changed an argument in place, and XLA may still need it. Clone it first."
            )
        if len(leaves) != self.results.num_leaves or not all(isinstance(x, torch.Tensor) for x in leaves):
            raise TypeError(
                f"{self.name} must return tensors as in {self.results}, and returned {structure}."
            )
        check_structure(self.name, structure, self.results)
        return leaves

    def _store(self, number: int, tensor: Any, output: Any) -> None:
        if tensor.dtype == torch.int64 and output.dtype == torch.int32:
            tensor, fits = narrowing.narrow(tensor)
            narrowing.check(fits, f"Result {number} of {self.name}")
        if tensor.shape != output.shape or tensor.dtype != output.dtype:
            raise (ValueError if tensor.shape != output.shape else TypeError)(
                f"{self.name} returned {tensor.dtype}{tuple(tensor.shape)} as result {number}, and "
                f"result_shapes promises {output.dtype}{tuple(output.shape)}."
            )
        output.copy_(tensor)

    def forward(self, outputs: Sequence[Any], *buffers: Any, stream: int | None) -> None:
        with _as_if_on_a_new_thread(outputs[0], stream):
            results = self._run([_as_tensor(buffer) for buffer in buffers])
            for number, (result, output) in enumerate(zip(results, outputs, strict=True)):
                self._store(number, result, _as_tensor(output))

    def backward(self, outputs: Sequence[Any], *buffers: Any, stream: int | None) -> None:
        """Its operands are the arguments, then a cotangent for each float result."""
        count = self.arguments.num_leaves - len(self.static)
        with _as_if_on_a_new_thread(outputs[0], stream), torch.autograd.set_multithreading_enabled(False):
            tensors = [_as_tensor(buffer) for buffer in buffers]
            moving = [x.requires_grad_() for x in tensors[:count] if x.is_floating_point() or x.is_complex()]
            before = randomness.state(device := moving[0].device)
            with torch.enable_grad():
                results = [x for x in self._run(tensors[:count]) if x.is_floating_point() or x.is_complex()]
            # Another thread, such as a data loader's, may have been the one to draw.
            if randomness.state(device) != before and randomness.draws(
                lambda: self._run(tensors[:count]), device
            ):
                raise RuntimeError(
                    f"{self.name} draws random numbers, and the backward pass runs it again with others. "
                    "Pass the noise as an argument, or a seed for a torch.Generator of its own."
                )
            # torch's complex gradients are the conjugates of JAX's.
            pairs = [
                (x, ct.conj()) for x, ct in zip(results, tensors[count:], strict=True) if x.requires_grad
            ]
            gradients = [None] * len(moving)
            if pairs:
                gradients = torch.autograd.grad(
                    [x for x, _ in pairs], moving, [ct for _, ct in pairs], allow_unused=True
                )
            for gradient, output in zip(gradients, map(_as_tensor, outputs), strict=True):
                output.zero_() if gradient is None else output.copy_(gradient.conj())


def _backward_rule(rule: str | None, arrays: Arrays, results: Sequence[Shape]) -> str | None:
    if rule is None:
        return None
    operands, outputs = (side.split(",") for side in rule.split("->"))
    cotangents = [term for term, result in zip(outputs, results, strict=True) if is_float(result)]
    gradients = [term for term, array in zip(operands, arrays, strict=True) if is_float(array)]
    return f"{','.join(operands + cotangents)} -> {','.join(gradients)}"


def _like(gradient: jax.Array, array: jax.Array) -> jax.Array:
    sharding = jax.typeof(array).sharding
    return jax.reshard(gradient, sharding) if sharding.mesh.explicit_axes else gradient


def wrap(fn: Callable[..., Any], result_shapes: Any, rule: str | None, split: str) -> Callable[..., Any]:
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
    who = f"from_torch({name})"

    @functools.lru_cache(maxsize=64)
    def differentiable(
        arguments: Any, static: Any, structure: Any, results: tuple[Shape, ...]
    ) -> Callable[..., Arrays]:
        passes = _Passes(fn, name, arguments, static, structure)
        forward, backward = (
            _Named(f"{name}{end}", f) for end, f in (("", passes.forward), (".backward", passes.backward))
        )

        def run(*arrays: jax.Array) -> Arrays:
            return fill(forward, list(results), *arrays, on_device=True, rule=rule, split=split)

        def pull_back(arrays: Arrays, cotangents: Arrays) -> tuple[Any, ...]:
            floats = [x for x, result in zip(cotangents, results, strict=True) if is_float(result)]
            shapes, both = list(filter(is_float, arrays)), _backward_rule(rule, arrays, results)
            gradients = iter(fill(backward, shapes, *arrays, *floats, on_device=True, rule=both, split=split))
            return tuple(_like(next(gradients), x) if is_float(x) else None for x in arrays)

        function = jax.custom_vjp(run)
        function.defvjp(lambda *arrays: (run(*arrays), arrays), pull_back)
        return function

    def bridged(*args: Any, **kwargs: Any) -> Any:
        leaves, arguments = trees.flatten((args, kwargs))
        is_array = [isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves]
        arrays = [as_array(leaf, who) for leaf, array in zip(leaves, is_array, strict=True) if array]
        static: Any = tuple((i, leaf, type(leaf)) for i, leaf in enumerate(leaves) if not is_array[i])
        shapes = result_shapes
        if callable(shapes):
            given = iter(Shape(x.shape, x.dtype) for x in arrays)
            args, kwargs = jax.tree.unflatten(
                arguments, [next(given) if a else x for x, a in zip(leaves, is_array, strict=True)]
            )
            shapes = shapes(*args, **kwargs)
        structure, results = promised(shapes, who)
        for x in list[Any]([*arrays, *results]):
            torch_dtype(x.dtype, f"An array of {who}")
        return structure.unflatten(differentiable(arguments, static, structure, results)(*vary_alike(arrays)))

    bridged.__name__ = bridged.__qualname__ = name
    return bridged


class _Named:
    """Gives a pass the name that `explain` and errors show."""

    def __init__(self, name: str, function: Callable[..., None]) -> None:
        self.__qualname__, self._function = name, function

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._function(*args, **kwargs)
