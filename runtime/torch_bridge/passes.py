"""The two passes of a torch function, on the buffers that XLA hands to a callback."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

from shunter.runtime.host.calls import Execution
from shunter.runtime.host.results import check_structure
from shunter.runtime.memory import dlpack
from shunter.runtime.torch_bridge import narrowing
from shunter.runtime.torch_bridge.tapes import MOST_WAITING_PROGRAMS, Tape, Tapes
from shunter.runtime.torch_bridge.tensors import torch_dtype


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


class _Copy(torch.autograd.Function):
    """A copy at which gradients end, since XLA takes its buffer back. A leaf would hide `_run`'s check."""

    @staticmethod
    def forward(_: Any, tensor: Any, anchor: Any) -> Any:
        return tensor.clone()

    @staticmethod
    def backward(_: Any, *cotangents: Any) -> Any:
        return None, None


@dataclasses.dataclass(frozen=True, eq=False)
class Passes:
    """The torch function on flat buffers, for one kind of call."""

    fn: Callable[..., Any]
    name: str
    arguments: Any
    static: tuple[tuple[int, Any, type], ...]
    results: Any
    tapes: Tapes
    # Under a rule each shard has a tape, so a ticket has this many slots for each process, one a device.
    slots: int
    process: int

    @property
    def own_slots(self) -> slice:
        return slice(self.process * self.slots, (self.process + 1) * self.slots or 1)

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

    def _slot(self, ticket: Any, execution: Execution) -> Any:
        return _as_tensor(ticket)[self.own_slots][execution.device if self.slots else 0]

    def forward(
        self, outputs: Sequence[Any], *buffers: Any, stream: int | None, execution: Execution | None = None
    ) -> None:
        """One more output than there are results is a ticket, for the number of this call's tape."""
        count = self.results.num_leaves
        with _as_if_on_a_new_thread(outputs[0], stream):
            tensors = [_as_tensor(buffer) for buffer in buffers]
            if execution is None or len(outputs) == count:
                results = self._run(tensors)
            else:
                self.tapes.make_room(execution.device)
                with torch.enable_grad():
                    anchor = torch.empty(0, requires_grad=True)
                    tensors = [_Copy.apply(x, anchor) for x in tensors]
                    results = self._run(tensors)
                _as_tensor(outputs[-1]).zero_()
                self._slot(outputs[-1], execution).fill_(self.tapes.add(Tape(tensors, results, execution)))
            for number, (result, output) in enumerate(zip(results, outputs[:count], strict=True)):
                self._store(number, result, _as_tensor(output))

    def backward(
        self, outputs: Sequence[Any], *buffers: Any, stream: int | None, execution: Execution
    ) -> None:
        """It gets the arguments if there is a rule, a cotangent for each float result, and the ticket."""
        with _as_if_on_a_new_thread(outputs[0], stream):
            tape = self.tapes.use(int(self._slot(buffers[-1], execution)))
            if tape is None or (self.slots and not _is_split_alike(tape, execution)):
                raise RuntimeError(
                    f"The backward pass of {self.name} cannot find torch's graph of its forward pass. A used "
                    "graph goes at the function's next forward pass under a gradient, and an unused one "
                    f"after {MOST_WAITING_PROGRAMS} programs: pull back sooner, or in one jax.jit. On a mesh "
                    "both passes must be split alike: name the splits with shunter.options(axes=...). Or, if "
                    "the function has no state, give from_torch pure=True."
                )
            cotangents = buffers[len(tape.inputs) if self.slots else 0 : -1]
            _pull_back(outputs, tape.inputs, tape.outputs, cotangents, keep_graph=True)

    def backward_anew(self, outputs: Sequence[Any], *buffers: Any, stream: int | None) -> None:
        """Its operands are the arguments, then a cotangent for each float result."""
        count = self.arguments.num_leaves - len(self.static)
        with _as_if_on_a_new_thread(outputs[0], stream):
            tensors = [_as_tensor(buffer) for buffer in buffers[:count]]
            with torch.enable_grad():
                results = self._run([x.requires_grad_(_is_float(x)) for x in tensors])
            _pull_back(outputs, tensors, results, buffers[count:], keep_graph=False)


def _is_float(tensor: Any) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_split_alike(tape: Tape, execution: Execution) -> bool:
    """The dimensions that `vmap` adds come first, and the function does not see them."""
    return all(
        before[len(before) - x.ndim :] == now[len(now) - x.ndim :]
        for x, before, now in zip(tape.inputs, tape.made.specs, execution.specs, strict=False)
    )


def _pull_back(
    outputs: Sequence[Any], inputs: list[Any], results: list[Any], cotangents: Sequence[Any], keep_graph: bool
) -> None:
    moving = list(filter(_is_float, inputs))
    # torch's complex gradients are the conjugates of JAX's.
    pairs = [
        (x, _as_tensor(cotangent).conj())
        for x, cotangent in zip(filter(_is_float, results), cotangents, strict=True)
        if x.requires_grad
    ]
    gradients = [None] * len(moving)
    if pairs:
        with torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(
                [x for x, _ in pairs], moving, [ct for _, ct in pairs], keep_graph, allow_unused=True
            )
    for gradient, output in zip(gradients, map(_as_tensor, outputs), strict=True):
        output.zero_() if gradient is None else output.copy_(gradient.conj())
