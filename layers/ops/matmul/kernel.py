# A matmul for Hopper, in the CuTe DSL, whose epilogue runs beside the next tile's main loop.
#
# Tiling:   A block owns 128 x 256 results at a time, and walks the contraction 128 bytes at a step. The
#           columns are two panels of 128: neighbours in one matrix, or the same columns of two. Blocks
#           are persistent, and work in pairs that share the panels by multicast.
# Pipeline: One warp fills a ring of 4 stages by TMA. Two warpgroups run WGMMA (main_loops.py). They
#           put each tile into shared memory in 16 bits, half at a time, and go straight on. Three more warps
#           run the epilogue on each half, so the tensor cores wait for neither its arithmetic nor its memory
#           traffic.
#           Shared memory: 4 x (16 KiB + 32 KiB) + 34 KiB = 226 KiB.
# Limits:   16-bit or 8-bit operands, whose rows are multiples of 16 bytes. 8-bit ones are contiguous
#           along the contraction. TMA fills what overhangs with zeros, and the epilogue masks it.

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.utils import LayoutEnum, SmemAllocator, hopper_helpers

from shunter.layers.ops.matmul import gather, main_loops
from shunter.layers.ops.matmul.main_loops import HALF_ROW_BYTES, STAGES, WARPGROUP, slot
from shunter.layers.ops.matmul.schedule import PAIR, PANEL, ROWS, Schedule
from shunter.layers.ops.matmul.walk import Walk

EPILOGUE_WARPS = 3  # With a fourth, threads would start with too few registers for a WGMMA of 256 columns.
_REGISTERS = 504  # Of one thread from each of the three warpgroups.
_DIRECT_REGISTERS, _PROMOTING_REGISTERS = 184, 216
_STAGE_BYTES = (ROWS + 2 * PANEL) * 128


class Half(NamedTuple):
    """Half a tile: 128 rows of 128 numbers. With two right operands, 64 columns of each matmul."""

    address: Int32  # In shared memory.
    row: Int32  # With `column`, the place of its first element in the result.
    column: Int32
    part: Int32  # Which term or which split of the sum it is.
    thread: Int32  # Among the epilogue's.
    rows: Any = ROWS  # How many of them are this tile's to write.


class Epilogue:
    """What the epilogue's warps do with each half."""

    def begin(self, tensors: Any, attempt: Int32) -> tuple[Any, Any]:
        """Every thread runs this first. Returns whether to go on, and the `tensors` for the other two."""
        return True, tensors

    def prefetch(self, tensors: Any, half: Half) -> None:
        """Runs before the half is ready."""

    def finish(self, tensors: Any, half: Half) -> None:
        """Runs once it is."""
        raise NotImplementedError


def _partition(copier: Any, stages: cute.Tensor, sharers: int) -> tuple[Any, Any]:
    """This block's part of each stage, and of each tile of the matrix."""
    atom, matrix = copier
    tiles = cute.local_tile(matrix, (ROWS, cute.size(stages, mode=[1])), (None, None))
    part = cute.arch.block_idx()[0] % sharers if sharers > 1 else 0
    return cpasync.tma_partition(
        atom, part, cute.make_layout(sharers), cute.group_modes(stages, 0, 2), cute.group_modes(tiles, 0, 2)
    )


def _viewed(term: Any, walk: Walk, table: Any, split: Int32) -> tuple[Any, ...]:
    atoms, matrices = zip(*term, strict=True)
    return tuple(zip(atoms, walk.operands(table, split, matrices), strict=True))


def _left_loader(left: Any, stages: cute.Tensor, row: Int32, gathers: bool) -> Callable[..., None]:
    """What starts the copy of a step of this tile of rows into a stage."""
    if gathers:
        rows, first = gather.rows_of_lane(left[1], row), Int32(stages.iterator.toint())
        return lambda k, stage, full: gather.start_copy(
            left[0], rows, k, first + stage * gather.STAGE_BYTES, full
        )
    target, source = _partition(left, stages, 1)
    return lambda k, stage, full: cute.copy(
        left[0], source[None, row, k], target[None, stage], tma_bar_ptr=full
    )


@cute.jit
def _load_term(
    term: Any, ring: Any, row: Int32, column: Int32, start: Int32, count: Any, step: Int32, gathers: Constexpr
) -> Int32:
    left, rights = term[0], term[1:]
    lefts, panels, full, empty = ring
    load_left = _left_loader(left, lefts, row, gathers)
    first_to, first_from = _partition(rights[0], panels, PAIR)
    second_to, second_from = _partition(rights[-1], panels, PAIR)
    first, second = column, column
    if cutlass.const_expr(len(rights) == 1):
        first, second = 2 * column, 2 * column + 1
    for k in cutlass.range(start, start + count, unroll=1):
        stage, lap = slot(step)
        cute.arch.mbarrier_wait(empty + stage, lap ^ 1)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full + stage, _STAGE_BYTES - gathers * gather.STAGE_BYTES)
        shared = {"tma_bar_ptr": full + stage, "mcast_mask": cutlass.Int16(0b11)}
        cute.copy(rights[0][0], first_from[None, first, k], first_to[None, 2 * stage], **shared)
        cute.copy(rights[-1][0], second_from[None, second, k], second_to[None, 2 * stage + 1], **shared)
        load_left(k, stage, full + stage)
        step += 1
    return step


@cute.jit
def _load(terms: Any, table: Any, ring: Any, walk: Constexpr) -> None:
    step, empty = Int32(0), ring[-1]
    for tile in cutlass.range(cute.arch.block_idx()[0] // PAIR, walk.live_tiles(table), walk.pairs, unroll=1):
        row, column, split = walk.place(tile)
        start, steps = walk.span(table, split)
        for i in cutlass.range_constexpr(walk.terms):
            term = _viewed(terms[i], walk, table, split)
            step = _load_term(term, ring, row, column, start, steps, step, walk.gathers)
        if cutlass.const_expr(walk.tail_steps > 0):
            step = _load_term(terms[-1], ring, row, column, Int32(0), walk.tail_steps, step, False)
    # The other block signals this one's barriers, so this one must outlive its last signal.
    for _ in cutlass.range(STAGES, unroll=1):
        stage, lap = slot(step)
        cute.arch.mbarrier_wait(empty + stage, lap ^ 1)
        step += 1


@cute.jit
def _finish(
    epilogue: Constexpr,
    tensors: Any,
    table: Any,
    half: Int32,
    filled: Any,
    drained: Any,
    walk: Constexpr,
    width: Constexpr,
) -> None:
    thread = cute.arch.thread_idx()[0] % WARPGROUP
    for tile in cutlass.range(cute.arch.block_idx()[0] // PAIR, walk.live_tiles(table), walk.pairs, unroll=1):
        row, column, split = walk.place(tile)
        for index in cutlass.range(2 * walk.parts, unroll=1):
            place = Half(half, row * ROWS, (2 * column + index % 2) * width, split + index // 2, thread)
            epilogue.prefetch(tensors, place)
            cute.arch.mbarrier_wait(filled, index % 2)
            epilogue.finish(tensors, place)
            cute.arch.mbarrier_arrive(drained)


@cute.jit
def _run(
    terms: Any,
    table: Any,
    tensors: Any,
    mma: Any,
    layouts: Any,
    walk: Constexpr,
    epilogue: Constexpr,
    dtype: Constexpr,
) -> None:
    left_layout, right_layout, panel_layout = layouts
    memory = SmemAllocator()
    lefts = memory.allocate_tensor(mma.op.a_dtype, left_layout.outer, 1024, left_layout.inner)
    stages = memory.allocate_tensor(mma.op.b_dtype, right_layout.outer, 1024, right_layout.inner)
    panels = cute.make_tensor(stages.iterator, panel_layout.outer)
    half = Int32(memory.allocate(ROWS * HALF_ROW_BYTES, 16).toint())
    full = memory.allocate_array(cutlass.Int64, 2 * STAGES + 2)
    empty, filled, drained = full + STAGES, full + 2 * STAGES, full + 2 * STAGES + 1

    if cute.arch.thread_idx()[0] == 0:
        for stage in cutlass.range_constexpr(STAGES):
            cute.arch.mbarrier_init(full + stage, 1 + 32 * walk.gathers)
            cute.arch.mbarrier_init(empty + stage, PAIR * 8)  # Each multiplying warp of both blocks.
        cute.arch.mbarrier_init(filled, 2 * WARPGROUP)
        cute.arch.mbarrier_init(drained, 32 * EPILOGUE_WARPS)
    cute.arch.mbarrier_init_fence()
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()

    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    registers = _PROMOTING_REGISTERS if cutlass.const_expr(walk.promotes) else _DIRECT_REGISTERS
    barriers = full, empty, filled, drained
    if warp < 8:
        cute.arch.setmaxregister_increase(registers)
        if cutlass.const_expr(walk.promotes):
            main_loops.promoting(mma, (lefts, panels, half), barriers, table, walk, dtype)
        else:
            main_loops.direct(mma, (lefts, stages, half), barriers, table, walk, len(terms[0]) == 3, dtype)
    else:
        cute.arch.setmaxregister_decrease(_REGISTERS - 2 * registers)
        if warp < 8 + EPILOGUE_WARPS:
            _finish(epilogue, tensors, table, half, filled, drained, walk, PANEL // len(terms[0][1:]))
        else:
            _load(terms, table, (lefts, panels, full, empty), walk)


@cute.kernel
def _kernel(
    attempt: Int32,
    terms: Any,
    table: Any,
    tensors: Any,
    mma: cute.TiledMma,
    layouts: Any,
    walk: Constexpr,
    epilogue: Constexpr,
    dtype: Constexpr,
) -> None:
    wanted, prepared = epilogue.begin(tensors, attempt)
    if wanted:
        _run(terms, table, prepared, mma, layouts, walk, epilogue, dtype)


@cute.jit
def _launch(
    stream: Any, attempts: Constexpr, operands: Any, walk: Constexpr, epilogue: Constexpr, dtype: Constexpr
) -> None:
    for attempt in cutlass.range(attempts, unroll=1):
        _kernel(attempt, *operands, walk, epilogue, dtype).launch(
            grid=(walk.pairs * PAIR, 1, 1),
            block=(3 * WARPGROUP, 1, 1),
            cluster=(PAIR, 1, 1),
            min_blocks_per_mp=1,
            stream=stream,
        )


def transposed(matrix: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(matrix.iterator, cute.select(matrix.layout, [1, 0]))


def launch(
    stream: Any,
    terms: Sequence[Sequence[Any]],
    epilogue: Epilogue,
    tensors: tuple[Any, ...],
    dtype: Any,
    schedule: Schedule,
    attempts: int = 1,
    grouped: tuple[Callable[[Walk], Walk], cute.Tensor] | None = None,
    tail: Sequence[cute.Tensor] | None = None,
) -> None:
    """Each term is a left operand, `[rows, k]`, then one or two right ones, `[columns, k]`. Terms are alike.

    The epilogue gets `tensors`, and each term's or split's matmul rounded to `dtype`. The kernel is
    launched `attempts` times. `grouped` is what makes another walk of the usual one, and its table. `tail`
    is a term with a `k` of its own, which continues the sum of a single term that is not split or grouped.
    """
    left, *rights = terms[0]
    gathers = isinstance(left, gather.Gathered)
    left = left.matrix if gathers else left
    left_type, right_type = left.element_type, rights[0].element_type
    left_order, right_order = LayoutEnum.from_tensor(left), LayoutEnum.from_tensor(rights[0])
    depth = 1024 // left_type.width
    mma = hopper_helpers.make_trivial_tiled_mma(
        left_type,
        right_type,
        left_order.sm90_mma_major_mode(),
        right_order.sm90_mma_major_mode(),
        cutlass.Float32,
        (2, 1, 1),
        (ROWS // 2, PANEL if schedule.promotes else 2 * PANEL),
    )
    left_layout = hopper_helpers.make_smem_layout_a(left_order, (ROWS, 0, depth), left_type, STAGES)
    right_layout = hopper_helpers.make_smem_layout_b(right_order, (0, 2 * PANEL, depth), right_type, STAGES)
    panel_layout = hopper_helpers.make_smem_layout_b(right_order, (0, PANEL, depth), right_type, 2 * STAGES)

    single, shared = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileG2SMulticastOp()
    row_tiles = -(-left.shape[0] // (PAIR * ROWS))
    column_tiles = -(-rights[0].shape[0] * len(rights) // (2 * PANEL))
    # Zeros fill up an odd length, but not a group's, a tail's, or a lone step, whose tile has stride 0.
    at_once = 2 if schedule.promotes and not (grouped or tail) and left.shape[1] > depth else 1
    steps = -(-left.shape[1] // (depth * schedule.splits * at_once)) * at_once
    walk = Walk(
        row_tiles,
        column_tiles,
        min(schedule.band, row_tiles),
        schedule.splits,
        len(terms),
        steps,
        -(-tail[0].shape[1] // depth) if tail else 0,
        schedule.processors,
        gathers,
        schedule.promotes,
        at_once,
    )
    walk, table = (grouped[0](walk), grouped[1]) if grouped else (walk, None)

    def copiers(left: cute.Tensor, *rights: cute.Tensor) -> tuple[Any, ...]:
        panels = [cpasync.make_tiled_tma_atom(shared, x, panel_layout, (PANEL, depth), PAIR) for x in rights]
        first = left if gathers else cpasync.make_tiled_tma_atom(single, left, left_layout, (ROWS, depth))
        return tuple(map(tuple, [first, *panels]))

    operands = (
        tuple(copiers(*term) for term in (*terms, tail) if term),
        table,
        tensors,
        mma,
        (left_layout, right_layout, panel_layout),
    )
    _launch(stream, attempts, operands, walk, epilogue, dtype)
