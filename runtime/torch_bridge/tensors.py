"""Dtypes, and tensors made fit for XLA."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

_NAMES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)
TORCH_DTYPES: dict[np.dtype, Any] = {jnp.dtype(name): getattr(torch, name) for name in _NAMES}
_JAX_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def torch_dtype(dtype: Any, what: str) -> Any:
    if dtype not in TORCH_DTYPES:
        raise TypeError(f"{what} has the dtype {dtype}, which cannot be shared with torch. Cast it.")
    return TORCH_DTYPES[dtype]


def jax_dtype(dtype: Any, x64: bool, what: str) -> np.dtype:
    """Only int64, torch's dtype for every index, is narrowed, and its values are checked."""
    if dtype not in _JAX_DTYPES:
        raise TypeError(f"{what} has the dtype {dtype}, which cannot be shared with JAX. Cast it.")
    if not x64 and dtype in (torch.float64, torch.complex128, torch.uint64):
        raise TypeError(
            f"{what} has the dtype {dtype}, and JAX would halve its bits. Cast it, or turn on jax_enable_x64."
        )
    return np.dtype(np.int32) if dtype == torch.int64 and not x64 else _JAX_DTYPES[dtype]


def dense(tensor: Any, alignment: int) -> Any:
    """The tensor itself if XLA can read it where it lies, or else a copy."""
    if not (address := tensor.data_ptr()):
        raise TypeError(f"This {type(tensor).__name__} has no memory of its own. Pass its local tensor.")
    if tensor.is_contiguous() and not (address % alignment or tensor.is_conj() or tensor.is_neg()):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())
