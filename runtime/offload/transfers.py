"""Moves rows of an array in host memory to the device, and back.

XLA moves a whole array with the GPU's copy engines, but a slice with a kernel. That fills the GPU, so a
fetch and a send cannot overlap. Rows that lie together therefore take the native copy, on a stream each way.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.compute_on import compute_on
from jax.extend import core
from jax.interpreters import batching, mlir

from shunter.runtime.host import library
from shunter.runtime.memory.spaces import DEVICE, HOST, moved

_FETCH_STREAM, _SEND_STREAM = "gpu_stream:1", "gpu_stream:2"


def fetched(array: Any, axis: int, start: int, size: int) -> Any:
    move = (
        functools.partial(_fetch_p.bind, array)
        if _is_native(array, axis)
        else functools.partial(_fetch, array)
    )
    return move(axis=axis, start=start, size=size)


def sent(array: Any, rows: Any, axis: int, start: int) -> Any:
    """Returns `array` with `rows` written into it, in place."""
    return (_send_p.bind if _is_native(array, axis) else _send)(array, rows, axis=axis, start=start)


def _is_native(array: Any, axis: int) -> bool:
    """Whether the rows lie together, in whole bytes, on one device."""
    mesh = jax.typeof(array).sharding.mesh
    is_local = all(size == 1 or name in mesh.manual_axes for name, size in mesh.shape.items())
    return is_local and math.prod(array.shape[:axis]) == 1 and jax.dtypes.itemsize_bits(array.dtype) >= 8


def _fetch(array: Any, *, axis: int, start: int, size: int) -> Any:
    return moved(jax.lax.dynamic_slice_in_dim(array, start, size, axis), DEVICE)


def _send(array: Any, rows: Any, *, axis: int, start: int) -> Any:
    return jax.lax.dynamic_update_slice_in_dim(array, moved(rows, HOST), start, axis)


def _fetched_type(array: Any, *, axis: int, start: int, size: int) -> Any:
    return array.update(shape=(*array.shape[:axis], size, *array.shape[axis + 1 :]), memory_space=DEVICE)


def _row_bytes(array: Any, axis: int) -> np.int64:
    return np.int64(math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize)


def _fetch_natively(array: Any, *, axis: int, start: int, size: int) -> Any:
    row = _row_bytes(array, axis)
    copy = jax.ffi.ffi_call(
        "shunter_copy", _fetched_type(jax.typeof(array), axis=axis, start=start, size=size)
    )
    return _on_stream(_FETCH_STREAM, DEVICE, copy, start * row, np.int64(0), size * row)(array)


def _send_natively(array: Any, rows: Any, *, axis: int, start: int) -> Any:
    row = _row_bytes(array, axis)
    copy = jax.ffi.ffi_call("shunter_copy", jax.typeof(array), input_output_aliases={1: 0})
    return _on_stream(_SEND_STREAM, HOST, copy, np.int64(0), start * row, rows.shape[axis] * row)(rows, array)


def _on_stream(stream: str, space: Any, copy: Callable[..., Any], *numbers: np.int64) -> Callable[..., Any]:
    library.load()
    attributes = dict(zip(("from_offset", "to_offset", "bytes"), numbers, strict=True))
    return compute_on(functools.partial(copy, **attributes), compute_type=stream, out_memory_spaces=space)


def _primitive(name: str, result_type: Any, plain: Any, native: Any) -> core.Primitive:
    def batched(arrays: Any, dims: Any, **params: Any) -> Any:
        return jax.vmap(functools.partial(plain, **params), tuple(dims))(*arrays), 0

    primitive = core.Primitive(name)
    primitive.def_impl(plain)
    primitive.def_abstract_eval(result_type)
    batching.primitive_batchers[primitive] = batched
    mlir.register_lowering(primitive, mlir.lower_fun(plain, multiple_results=False))
    mlir.register_lowering(primitive, mlir.lower_fun(native, multiple_results=False), "cuda")
    return primitive


_fetch_p = _primitive("shunter_fetch", _fetched_type, _fetch, _fetch_natively)
_send_p = _primitive("shunter_send", lambda array, rows, **_: array, _send, _send_natively)
