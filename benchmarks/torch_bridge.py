"""`to_torch`, against `as_torch_kernel`, the same ops from JAX, and torch's own. Needs about 20 GiB."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.experimental.pallas import mosaic_gpu as plgpu

from benchmarks.harness import Row, check, race
from shunter import ops, to_torch

TOKENS, FEATURES, VOCABULARY = 16384, 2048, 128256


class _Queued:
    """Lets `race` wait for torch's work as it does for JAX's."""

    def __init__(self, *_: Any) -> None:
        pass

    def block_until_ready(self) -> None:
        torch.cuda.synchronize()


def _arrays(*tensors: Any) -> list[jax.Array]:
    return [jax.dlpack.from_dlpack(tensor.detach()) for tensor in tensors]


def _tiny_kernel() -> Iterator[Row]:
    def add(x: Any, y: Any, out: Any) -> None:
        out[...] = x[...] + y[...]

    kernel = plgpu.kernel(add, out_type=jax.ShapeDtypeStruct((128,), jnp.float32))
    x, y = torch.randn(2, 128, device="cuda")
    ours, peer = to_torch(kernel), plgpu.as_torch_kernel(kernel)
    check(_arrays(ours(x, y)), _arrays(peer(x, y)), 0)
    times = race({"ours": lambda: _Queued(ours(x, y)), "peer": lambda: _Queued(peer(x, y))})
    name = "A tiny Mosaic kernel from torch"
    yield Row(
        name, times["ours"] * 1e3, times["peer"] * 1e3, "as_torch_kernel", unit="µs", target=1.5, at_most=True
    )


def _both_passes(fn: Callable[..., Any], moving: list[Any], cotangent: Any) -> list[Any]:
    result = fn(*moving)
    return [result, *torch.autograd.grad(result, moving, cotangent)]


def _from_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    def both(cotangent: jax.Array, *moving: jax.Array) -> list[jax.Array]:
        result, pull_back = jax.vjp(fn, *moving)
        return [result, *pull_back(cotangent)]

    return jax.jit(both)


def _milliseconds_to_queue(call: Callable[[], Any], count: int = 8) -> float:
    """The count is too low to meet XLA's limit on programs in flight."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) * 1e3 / count


def _attention() -> Iterator[Row]:
    made = (torch.randn(4, 4096, heads, 64, device="cuda", dtype=torch.bfloat16) for heads in (32, 32, 8, 8))
    cotangent, *moving = made
    attend = functools.partial(ops.attention, is_causal=True)
    ours = functools.partial(_both_passes, to_torch(attend), [x.requires_grad_() for x in moving], cotangent)
    peer = functools.partial(_from_jax(attend), *_arrays(cotangent, *moving))
    check(_arrays(*ours()), peer(), 1e-2)
    # The two run the same kernels, so the turns must be long enough for the GPU's clock to settle.
    times = race({"ours": lambda: _Queued(ours()), "peer": peer}, rounds=7, milliseconds=500)
    yield Row(
        "Attention from torch, both passes", times["ours"], times["peer"], "JAX", target=1.05, at_most=True,
        note=f"the host takes {_milliseconds_to_queue(ours):.2f} ms to queue a call",
    )  # fmt: skip


def _peak_gib(step: Callable[[], Any]) -> float:
    """What torch allocates at most during a step, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def _loss() -> Iterator[Row]:
    hidden = torch.randn(TOKENS, FEATURES, device="cuda", dtype=torch.bfloat16)
    table = torch.randn(VOCABULARY, FEATURES, device="cuda", dtype=torch.bfloat16) * 0.02
    labels, one = torch.randint(VOCABULARY, (TOKENS,), device="cuda"), torch.ones((), device="cuda")
    moving, bridged = [hidden.requires_grad_(), table.requires_grad_()], to_torch(ops.linear_cross_entropy)
    (jax_labels,) = _arrays(labels.int())

    def eager_loss(hidden: Any, table: Any) -> Any:
        return torch.nn.functional.cross_entropy(torch.nn.functional.linear(hidden, table), labels).float()

    ours = functools.partial(_both_passes, lambda *args: bridged(*args, labels), moving, one)
    eager = functools.partial(_both_passes, eager_loss, moving, one)
    args = _arrays(one, *moving)
    compiled = _from_jax(lambda *args: ops.linear_cross_entropy(*args, jax_labels)).lower(*args).compile()
    check(_arrays(*ours()), compiled(*args), 1e-2)
    check(_arrays(*ours()), _arrays(*eager()), 5e-2)
    contenders = {
        "ours": lambda: _Queued(ours()),
        "jax": lambda: compiled(*args),
        "eager": lambda: _Queued(eager()),
    }
    times = race(contenders, rounds=3, milliseconds=130)
    name = "Head and loss from torch, both passes"
    yield Row(f"{name}, against JAX", times["ours"], times["jax"], "JAX", target=1.05, at_most=True)
    yield Row(name, times["ours"], times["eager"], "torch, eager", target=1.15)

    # torch counts the results and the residuals. XLA adds the scratch of the two programs, one at a time.
    forward = jax.jit(lambda *args: jax.vjp(lambda *args: ops.linear_cross_entropy(*args, jax_labels), *args))
    backward = jax.jit(lambda pull_back, cotangent: pull_back(cotangent))
    programs: Any = forward.lower(*args[1:]), backward.lower(forward.eval_shape(*args[1:])[1], args[0])
    scratch = max(program.compile().memory_analysis().temp_size_in_bytes for program in programs) / 2**30
    note = f"{scratch:.2f} GiB of ours is XLA's scratch"
    yield Row(
        f"{name}, memory",
        _peak_gib(ours) + scratch,
        _peak_gib(eager),
        "torch, eager",
        unit="GiB",
        target=4,
        note=note,
    )


def run() -> Iterator[Row]:
    yield from _attention()
    yield from _loss()
    yield from _tiny_kernel()
