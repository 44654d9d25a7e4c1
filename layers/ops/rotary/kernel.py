# Rotary embedding for Hopper, in the CuTe DSL. The backward pass is the same turn, the other way.
#
# Tiling:   A thread turns up to 8 pairs of one head: two 16-byte loads and two stores. Neighbouring threads
#           share a token, so its cosines and sines come from the L1 cache.
# Limits:   Heads whose half is no multiple of 16 bytes take narrower loads.

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int64, cute

from shunter.layers.ops.cute_rows import load, store, vector, vector_width

_THREADS = 256


@cute.kernel
def _rotate(
    x: cute.Tensor,
    cos: cute.Tensor,
    sin: cute.Tensor,
    out: cute.Tensor,
    width: Constexpr,
    interleaved: Constexpr,
    sign: Constexpr,
) -> None:
    tokens, half = cos.shape
    per_token, per_head = x.shape[1] // (2 * width), half // width
    index = Int64(cute.arch.block_idx()[0]) * _THREADS + cute.arch.thread_idx()[0]
    token, within = index // per_token, cutlass.Int32(index % per_token)
    head, pair = within // per_head * (2 * half), within % per_head * width
    columns = (head + pair, head + half + pair)
    if cutlass.const_expr(interleaved):
        columns = (head + 2 * pair, head + 2 * pair + width)

    if token < tokens:
        # The two vectors end to end, and a view of them as first and second members of the pairs.
        values = cute.make_rmem_tensor((width, 2), Float32)
        members = values
        if cutlass.const_expr(interleaved):
            members = cute.make_tensor(values.iterator, cute.make_layout((width, 2), stride=(2, 1)))
        for part in cutlass.range_constexpr(2):
            values[None, part].store(load(vector(x, token, columns[part], width)).to(Float32))
        cosine = load(vector(cos, token, pair, width)).to(Float32)
        sine = load(vector(sin, token, pair, width)).to(Float32) * sign
        first, second = members[None, 0].load(), members[None, 1].load()
        members[None, 0].store(first * cosine - second * sine)
        members[None, 1].store(second * cosine + first * sine)
        for part in cutlass.range_constexpr(2):
            store(values[None, part].load(), vector(out, token, columns[part], width))


@cute.jit
def rotate(
    stream: Any,
    x: cute.Tensor,
    cos: cute.Tensor,
    sin: cute.Tensor,
    out: cute.Tensor,
    *,
    interleaved: Constexpr,
    sign: Constexpr,
) -> None:
    """`x` and `out` are `[tokens, heads * dim]`, and `cos` and `sin` are `[tokens, dim / 2]`."""
    width = vector_width(x, cos.shape[1])
    blocks = -(-x.shape[0] * x.shape[1] // (2 * width * _THREADS))
    _rotate(x, cos, sin, out, width, interleaved, sign).launch(
        grid=(blocks, 1, 1), block=(_THREADS, 1, 1), stream=stream
    )
