"""Runs compiled JAX functions on tensors, on the CPU or on a card.

On a card, torch owns every tensor. XLA reads its arguments where they lie, and writes its results into
tensors that torch has just made and that are donated to it. XLA's stream waits for torch's, and then torch's
for XLA's. To torch's allocator the call is thus one more kernel on the current stream.
"""

import collections
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from shunter.runtime import dlpack, private_api
from shunter.runtime.host.calls import fill
from shunter.runtime.torch_bridge.tensors import TORCH_DTYPES, dense

Shapes = Sequence[jax.ShapeDtypeStruct]
Runner = Callable[[Sequence[Any]], list[Any]]

_MOST_VIEWS = 4096


class _Memory:
    def __init__(self, address: int, shape: jax.ShapeDtypeStruct, device: tuple[int, int]) -> None:
        self._address, self._shape, self._device = address, shape, device

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **_: Any) -> Any:
        return dlpack.capsule(self._address, self._shape.shape, self._shape.dtype, self._device)

    def as_array(self) -> jax.Array:
        """It does not keep the memory alive."""
        with jax.enable_x64(True):
            return jax.dlpack.from_dlpack(self)


def _placed(shapes: Shapes, device: Any) -> list[jax.ShapeDtypeStruct]:
    sharding = jax.sharding.SingleDeviceSharding(device)
    return [jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding) for shape in shapes]


class Cpu:
    def __init__(self) -> None:
        self.device = jax.local_devices(backend="cpu")[0]

    def compile(self, function: Callable[..., Any], inputs: Shapes, outputs: Shapes) -> Runner:
        compiled = jax.jit(function).lower(*_placed(inputs, self.device)).compile()

        def run(tensors: Sequence[Any]) -> list[Any]:
            tensors = [dense(tensor, 64) for tensor in tensors]
            memories = (
                _Memory(t.data_ptr(), shape, (dlpack.CPU, 0))
                for t, shape in zip(tensors, inputs, strict=True)
            )
            # The caller may change or free its tensors as soon as this returns.
            results = jax.block_until_ready(compiled(*(memory.as_array() for memory in memories)))
            return [torch.from_dlpack(result) for result in results]

        return run


class Card:
    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver

            self.device = next(d for d in jax.local_devices(backend="cuda") if d.local_hardware_id == index)
        except (ImportError, RuntimeError, StopIteration) as error:
            raise RuntimeError(
                f"A tensor is on cuda:{index}, and JAX cannot use that card. Install JAX's CUDA packages "
                "with pip install 'shunter[cuda]', and check JAX_PLATFORMS."
            ) from error
        self._driver, self._index, self._torch_device = driver, index, torch.device("cuda", index)
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
        _checked(driver.cuCtxPushCurrent(self._context))
        self._event = _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        _checked(driver.cuCtxPopCurrent())
        self._stream = driver.CUstream(self._find_stream())
        self._lock = threading.Lock()
        # torch hands out the same addresses again and again, and a lookup costs far less than an import.
        self._views: dict[tuple[int, int], jax.Array] = {}
        self._kinds: dict[jax.ShapeDtypeStruct, int] = collections.defaultdict(itertools.count().__next__)
        self._warn_if_jax_holds_the_card()

    def _find_stream(self) -> int:
        found: list[int] = []
        with jax.default_device(self.device), private_api.no_mesh():
            one = np.zeros(1, np.float32)
            fill(lambda _, __, stream: found.append(stream), one, one, on_device=True).block_until_ready()
        return found[0]

    def _warn_if_jax_holds_the_card(self) -> None:
        stats = self.device.memory_stats() or {}
        idle = stats.get("pool_bytes", 0) - stats.get("peak_bytes_in_use", 0)
        if idle > torch.cuda.get_device_properties(self._index).total_memory / 2:
            warnings.warn(
                f"JAX has set aside {idle / 2**30:.0f} GiB of cuda:{self._index}, which torch cannot use. "
                "Call shunter.to_torch before any JAX work, or set XLA_PYTHON_CLIENT_PREALLOCATE=false.",
                stacklevel=2,
            )

    def _make_wait(self, waiting: Any, awaited: Any) -> None:
        with self._lock:
            _checked(self._driver.cuEventRecord(self._event, awaited))
            _checked(self._driver.cuStreamWaitEvent(waiting, self._event, 0))

    def _in_order(
        self, compiled: Callable[..., Any], arrays: Sequence[jax.Array], addresses: list[int]
    ) -> Any:
        """Launches the program between the work before it on torch's current stream and the work after."""
        driver = self._driver
        stream = driver.CUstream(torch._C._cuda_getCurrentRawStream(self._index))
        _checked(driver.cuCtxPushCurrent(self._context))  # The default stream is the current context's.
        try:
            if _checked(driver.cuStreamIsCapturing(stream)):
                raise RuntimeError("A CUDA graph cannot hold a call of shunter.to_torch. Make it outside.")
            self._make_wait(self._stream, stream)
            try:
                written = compiled(*arrays)
                # Asking also waits for the launch, and raises if that failed.
                if [array.unsafe_buffer_pointer() for array in written] != addresses:
                    raise RuntimeError("XLA did not write its results into the tensors that it was given.")
                return written
            finally:
                self._make_wait(stream, self._stream)
        finally:
            _checked(driver.cuCtxPopCurrent())

    def _import(self, address: int, shape: jax.ShapeDtypeStruct) -> jax.Array:
        if len(self._views) >= _MOST_VIEWS:
            self._views.clear()
        return _Memory(address, shape, (dlpack.CUDA, self._index)).as_array()

    def compile(self, function: Callable[..., Any], inputs: Shapes, outputs: Shapes) -> Runner:
        count, views, device = len(inputs), self._views, self._torch_device

        @functools.wraps(function)
        def into(*arrays: jax.Array) -> Any:
            return function(*arrays[:count])

        shapes = _placed([*inputs, *outputs], self.device)
        jitted = jax.jit(into, donate_argnums=range(count, len(shapes)), keep_unused=True)
        compiled = jitted.lower(*shapes).compile()
        kinds = [(self._kinds[shape], shape) for shape in shapes]
        input_kinds, output_kinds = kinds[:count], kinds[count:]
        made = [(shape.shape, TORCH_DTYPES[shape.dtype]) for shape in outputs]

        def run(tensors: Sequence[Any]) -> list[Any]:
            tensors = [dense(tensor, 256) for tensor in tensors]
            results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in made]
            arrays, keys = [], []
            for tensor, (kind, shape) in zip(tensors, input_kinds, strict=True):
                if (view := views.get(key := (tensor.data_ptr(), kind))) is None:
                    view = views[key] = self._import(key[0], shape)
                arrays.append(view)
            for tensor, (kind, shape) in zip(results, output_kinds, strict=True):
                keys.append(key := (tensor.data_ptr(), kind))
                arrays.append(self._import(key[0], shape) if (view := views.pop(key, None)) is None else view)
            written = self._in_order(compiled, arrays, [address for address, _ in keys])
            views.update(zip(keys, written, strict=True))
            return results

        return run


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise RuntimeError(f"A CUDA call failed with {reply[0].name}.")
    return reply[-1]


@functools.cache
def runner_for(device: Any) -> Cpu | Card:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"shunter.to_torch takes tensors on the CPU or a CUDA card, and these are on {device}."
        )
    return Cpu() if device.type == "cpu" else Card(device.index)
