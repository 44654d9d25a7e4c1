"""Runs compiled JAX functions on tensors, on the CPU or on a GPU.

On a GPU, torch owns every tensor. XLA reads its arguments where they lie, and writes its results into
tensors that torch has just made and that are donated to it. XLA's stream waits for torch's, and then torch's
for XLA's. To torch's allocator the call is thus one more kernel on the current stream.
"""

import collections
import ctypes
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from shunter.runtime import private_api
from shunter.runtime.host.calls import fill
from shunter.runtime.memory import dlpack
from shunter.runtime.torch_bridge import bare_kernel
from shunter.runtime.torch_bridge.tensors import TORCH_DTYPES, dense

Shapes = Sequence[jax.ShapeDtypeStruct]
Runner = Callable[[Sequence[Any]], list[Any]]
Writer = Callable[[list[int], list[int]], None]  # From the addresses of the inputs and of the outputs.

_DEFAULT_STREAM = 0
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
    sharding = jax.sharding.make_single_device_sharding(device)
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


class Gpu:
    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver

            self.device = next(d for d in jax.local_devices(backend="cuda") if d.local_hardware_id == index)
        except (ImportError, RuntimeError, StopIteration) as error:
            raise RuntimeError(
                f"A tensor is on cuda:{index}, and JAX cannot use that GPU. Install JAX's CUDA packages "
                "with pip install 'shunter[cuda]', and check JAX_PLATFORMS."
            ) from error
        self._driver, self._index, self._torch_device = driver, index, torch.device("cuda", index)
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
        _checked(driver.cuCtxPushCurrent(self._context))
        self._event = _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        _checked(driver.cuCtxPopCurrent())
        self._stream = self._find_stream()
        self._lock = threading.Lock()
        # torch hands out the same addresses again and again, and a lookup costs far less than an import.
        self._views: dict[tuple[int, int], jax.Array] = {}
        self._kinds: dict[jax.ShapeDtypeStruct, int] = collections.defaultdict(itertools.count().__next__)
        self._warn_if_jax_holds_the_gpu()

    def _find_stream(self) -> int:
        found: list[int] = []
        with jax.default_device(self.device), private_api.no_mesh():
            one = np.zeros(1, np.float32)
            fill(lambda _, __, stream: found.append(stream), one, one, on_device=True).block_until_ready()
        return found[0]

    def _warn_if_jax_holds_the_gpu(self) -> None:
        stats = self.device.memory_stats() or {}
        idle = stats.get("pool_bytes", 0) - stats.get("peak_bytes_in_use", 0)
        if idle > torch.cuda.get_device_properties(self._index).total_memory / 2:
            warnings.warn(
                f"JAX has set aside {idle / 2**30:.0f} GiB of cuda:{self._index}, which torch cannot use. "
                "Call shunter.to_torch before any JAX work, or set XLA_PYTHON_CLIENT_PREALLOCATE=false.",
                stacklevel=2,
            )

    def _make_wait(self, waiting: int, awaited: int) -> None:
        with self._lock:
            _checked(self._driver.cuEventRecord(self._event, awaited))
            _checked(self._driver.cuStreamWaitEvent(waiting, self._event, 0))

    def _in_order(self, stream: int, launch: Callable[..., Any], *args: Any) -> Any:
        """Puts what `launch` queues on `stream` between the current stream's work so far and its next."""
        driver, current = self._driver, torch._C._cuda_getCurrentRawStream(self._index)
        _checked(driver.cuCtxPushCurrent(self._context))  # The default stream is the current context's.
        try:
            if current and _checked(driver.cuStreamIsCapturing(current)):
                raise RuntimeError("A CUDA graph cannot hold a call of shunter.to_torch. Make it outside.")
            if current == stream:
                return launch(*args)
            self._make_wait(stream, current)
            try:
                return launch(*args)
            finally:
                self._make_wait(current, stream)
        finally:
            _checked(driver.cuCtxPopCurrent())

    def _import(self, address: int, shape: jax.ShapeDtypeStruct) -> jax.Array:
        if len(self._views) >= _MOST_VIEWS:
            self._views.clear()
        return _Memory(address, shape, (dlpack.CUDA, self._index)).as_array()

    def compile(self, function: Callable[..., Any], inputs: Shapes, outputs: Shapes) -> Runner:
        @functools.wraps(function)
        def into(*arrays: jax.Array) -> Any:
            return function(*arrays[: len(inputs)])

        shapes = _placed([*inputs, *outputs], self.device)
        lowered = jax.jit(into, donate_argnums=range(len(inputs), len(shapes)), keep_unused=True).lower(
            *shapes
        )
        # JAX's own launcher for torch knows nothing of a second GPU.
        kernel = bare_kernel.find(lowered) if self._index == 0 else None
        write = self._through_xla(lowered.compile(), shapes) if kernel is None else self._directly(kernel)
        made, device = [(shape.shape, TORCH_DTYPES[shape.dtype]) for shape in outputs], self._torch_device

        def run(tensors: Sequence[Any]) -> list[Any]:
            tensors = [dense(tensor, 256) for tensor in tensors]
            results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in made]
            write([tensor.data_ptr() for tensor in tensors], [tensor.data_ptr() for tensor in results])
            return results

        return run

    def _directly(self, kernel: bare_kernel.BareKernel) -> Writer:
        launch = self._in_order(_DEFAULT_STREAM, private_api.mosaic_launcher, kernel.module)
        pointers = ctypes.c_void_p * (len(kernel.operands) + len(kernel.results))

        def write(inputs: list[int], outputs: list[int]) -> None:
            buffers = pointers(*[inputs[i] for i in kernel.operands], *[outputs[i] for i in kernel.results])
            self._in_order(_DEFAULT_STREAM, launch, buffers, self._torch_device)

        return write

    def _through_xla(self, compiled: Callable[..., Any], shapes: Shapes) -> Writer:
        views, kinds = self._views, [(self._kinds[shape], shape) for shape in shapes]

        def launch(arrays: list[jax.Array], outputs: list[int]) -> Any:
            written = compiled(*arrays)
            # Asking also waits for the launch, and raises if that failed.
            if [array.unsafe_buffer_pointer() for array in written] != outputs:
                raise RuntimeError("XLA did not write its results into the tensors that it was given.")
            return written

        def write(inputs: list[int], outputs: list[int]) -> None:
            arrays, keys = [], []
            for address, (kind, shape) in zip(inputs, kinds, strict=False):
                if (view := views.get((address, kind))) is None:
                    view = views[address, kind] = self._import(address, shape)
                arrays.append(view)
            for address, (kind, shape) in zip(outputs, kinds[len(inputs) :], strict=True):
                keys.append(key := (address, kind))
                arrays.append(
                    self._import(address, shape) if (view := views.pop(key, None)) is None else view
                )
            views.update(zip(keys, self._in_order(self._stream, launch, arrays, outputs), strict=True))

        return write


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise RuntimeError(f"A CUDA call failed with {reply[0].name}.")
    return reply[-1]


@functools.cache
def runner_for(device: Any) -> Cpu | Gpu:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"shunter.to_torch takes tensors on the CPU or a CUDA GPU, and these are on {device}."
        )
    return Cpu() if device.type == "cpu" else Gpu(device.index)
