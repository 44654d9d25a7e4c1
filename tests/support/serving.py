"""What serves a function's calls, read from its trace, and parameters that hide no mistake."""

import jax

from shunter.runtime import records
from tests.support.numerics import normal


def kernel_calls(fn, *args):
    text = jax.jit(fn).lower(*args).as_text(debug_info=True)
    return {record for record in records.records_in(text) if isinstance(record, records.KernelCall)}


def ops_in(fn, *args):
    return {call.op for call in kernel_calls(fn, *args) if call.implementation != "stock"}


def stock_reasons(fn, *args):
    return " ".join(call.reason for call in kernel_calls(fn, *args) if call.implementation == "stock")


def drawn(shapes, scale=0.3):
    """Random arrays for a tree of shapes. A scale of one or a bias of zero could go unused unseen."""
    leaves, structure = jax.tree.flatten(shapes)
    return structure.unflatten(normal(i, leaf.shape, leaf.dtype, scale) for i, leaf in enumerate(leaves))
