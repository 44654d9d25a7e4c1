# What the two multiplying warpgroups of the matmul in kernel.py do. Each takes 64 of a tile's rows.
#
# Direct:    One WGMMA spans both panels, and the tensor cores keep the running sum. At a tile's end it is
#            rounded to 16 bits. Half goes into shared memory, and half waits in registers until that is free.
# Promoting: In FP8 the tensor cores keep about 14 bits of a running sum, and round toward zero, which shrinks
#            a sum over many tokens by percents. Here they sum a step or two of one panel at a time, and
#            the warpgroup adds that to a float32 total while the other warpgroup multiplies.

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from shunter.layers.ops.cute import words
from shunter.layers.ops.matmul import gather
from shunter.layers.ops.matmul.schedule import PAIR, PANEL, ROWS

STAGES, WARPGROUP = 4, 128
HALF_ROW_BYTES = 2 * PANEL + 16  # The padding spreads a column of a half over all the banks.
_OF_A_PANEL = 64  # Numbers that a thread holds: 8 of every 16 columns.


def slot(step: Int32) -> tuple[Int32, Int32]:
    """The stage of the ring that a step uses, and the parity of its lap."""
    return step & (STAGES - 1), (step >> 2) & 1


def _own_parts(mma: Any, lefts: Any, rights: Any, half: Int32) -> tuple[Any, Any, Int32]:
    """This warpgroup's operands in each stage, and this thread's address in the half."""
    thread = cute.arch.thread_idx()[0]
    share = mma.get_slice(cute.arch.make_warp_uniform(thread // WARPGROUP) * WARPGROUP)
    return (
        mma.make_fragment_A(share.partition_A(lefts)),
        mma.make_fragment_B(share.partition_B(rights)),
        half + (thread // 32 * 16 + thread % 16) * HALF_ROW_BYTES + thread % 32 // 16 * 16,
    )


def _multiply_stage(mma: Any, total: cute.Tensor, left: Any, right: Any, accumulate: Any) -> None:
    atom = cute.make_mma_atom(mma.op)
    warpgroup.fence()
    for k in range(cute.size(left, mode=[2])):
        atom.set(warpgroup.Field.ACCUMULATE, k > 0 or accumulate)
        cute.gemm(atom, total, left[None, None, k], right[None, None, k], total)
    warpgroup.commit_group()


def _round_half(total: cute.Tensor, index: int, paired: bool, dtype: Any) -> list[Int32]:
    starts = (32 * index, 64 + 32 * index) if paired else (64 * index, 64 * index + 32)
    return words.pack([total[start + i] for start in starts for i in range(32)], dtype)


def _hand_over(packed: Any, index: int, target: Int32, filled: Any, drained: Any) -> None:
    cute.arch.mbarrier_wait(drained, index ^ 1)
    for group in range(PANEL // 16):
        words.store_matrices(target + 32 * group, [packed[4 * group + i] for i in range(4)])
    cute.arch.mbarrier_arrive(filled)


@cute.jit
def _release(empty: Any, step: Int32) -> None:
    lane = cute.arch.lane_idx()
    if lane < PAIR:
        cute.arch.mbarrier_arrive(empty + slot(step)[0], lane)


@cute.jit
def direct(
    mma: Any, buffers: Any, barriers: Any, table: Any, walk: Constexpr, paired: Constexpr, dtype: Constexpr
) -> None:
    full, empty, filled, drained = barriers
    left, right, target = _own_parts(mma, *buffers)
    total = cute.make_rmem_tensor(mma.partition_shape_C((ROWS, 2 * PANEL)), Float32)
    kept = cute.make_rmem_tensor(32, Int32)

    step, turns, first_steps = Int32(0), walk.turns(table), walk.steps_in(table, 0)
    for turn in cutlass.range(turns, unroll=1):
        steps = walk.steps_in(table, turn)
        for k in cutlass.range(steps, unroll=1):
            stage, lap = slot(step)
            cute.arch.mbarrier_wait(full + stage, lap)
            if cutlass.const_expr(walk.gathers):
                gather.before_reading()
            _multiply_stage(mma, total, left[None, None, None, stage], right[None, None, None, stage], k > 0)
            warpgroup.wait_group(1)
            if k > 0:
                _release(empty, step - 1)
            if (k == steps // 2) & (step >= first_steps):
                _hand_over(kept, 1, target, filled, drained)
            step += 1
        warpgroup.wait_group(0)
        _release(empty, step - 1)
        _hand_over(_round_half(total, 0, paired, dtype), 0, target, filled, drained)
        second = _round_half(total, 1, paired, dtype)
        for i in cutlass.range_constexpr(32):
            kept[i] = second[i]
    _hand_over(kept, 1, target, filled, drained)


def _promote(total: cute.Tensor, panel: int, partial: cute.Tensor, first: bool) -> None:
    for i in range(_OF_A_PANEL):
        at = panel * _OF_A_PANEL + i
        # A plain copy would have ptxas merge the two, and spill.
        total[at] = partial[i] + (0.0 if first else total[at])


@cute.jit
def _promoted_steps(
    mma: Any,
    parts: Any,
    sums: Any,
    barriers: Any,
    step: Int32,
    count: Constexpr,
    first: Constexpr,
    dtype: Constexpr,
) -> None:
    (left, right, target), (partial, total), (full, empty, filled, drained) = parts, sums, barriers
    for panel in cutlass.range_constexpr(2):
        for k in cutlass.range_constexpr(count):
            stage, lap = slot(step + k)
            if cutlass.const_expr(panel == 0):
                cute.arch.mbarrier_wait(full + stage, lap)
            columns = right[None, None, None, 2 * stage + panel]
            _multiply_stage(mma, partial, left[None, None, None, stage], columns, k > 0)
        # The last tile's second half leaves as late as it can, since the epilogue is busy with the first.
        if cutlass.const_expr(first and panel == 1):  # noqa: SIM102
            if step > 0:
                _hand_over(_round_half(total, 1, False, dtype), 1, target, filled, drained)
        if cutlass.const_expr(panel == 1):
            for k in cutlass.range_constexpr(count):
                warpgroup.wait_group(count - 1 - k)
                _release(empty, step + k)
        else:
            warpgroup.wait_group(0)
        _promote(total, panel, partial, first)


@cute.jit
def promoting(mma: Any, buffers: Any, barriers: Any, table: Any, walk: Constexpr, dtype: Constexpr) -> None:
    """`mma` is one panel wide. There is one right operand, and the left one is not gathered."""
    parts = _own_parts(mma, *buffers)
    partial = cute.make_rmem_tensor(mma.partition_shape_C((ROWS, PANEL)), Float32)
    total = cute.make_rmem_tensor(2 * _OF_A_PANEL, Float32)

    step, count = Int32(0), walk.steps_at_once
    for turn in cutlass.range(walk.turns(table), unroll=1):
        steps = walk.steps_in(table, turn)
        # Apart from the loop, in which any branch would make ptxas copy the total at each step.
        _promoted_steps(mma, parts, (partial, total), barriers, step, count, True, dtype)
        for k in cutlass.range(count, steps, count, unroll=1):
            _promoted_steps(mma, parts, (partial, total), barriers, step + k, count, False, dtype)
        step += steps
        _hand_over(_round_half(total, 0, False, dtype), 0, parts[2], *barriers[2:])
    _hand_over(_round_half(total, 1, False, dtype), 1, parts[2], *barriers[2:])
