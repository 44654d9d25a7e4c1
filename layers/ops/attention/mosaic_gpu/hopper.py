"""Building blocks of the attention kernels: layouts, rings of buffers and warpgroup roles."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shunter.runtime.options import current, hardware

Ref = Any

WARPGROUP_ROWS = 64  # The rows of one WGMMA.
PANEL = 64  # The 16-bit elements in one 128-byte swizzled row.
STRIP = 8  # The fewest columns of a tile that give each thread some.
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)


def interpreted() -> bool:
    """`options(interpret=True)` leaves a call on a GPU, present or not, as it is."""
    return current().interpret and hardware().platform == "cpu"


def panel(columns: int) -> int:
    """The width of the widest swizzled rows that make up these columns: 64, 32 or 16."""
    return math.gcd(columns, PANEL)


def swizzled(shape: tuple[int, ...], dtype: Any, width: int | None = None) -> Any:
    """16-bit shared memory in the layout that TMA and WGMMA both read. A WGMMA's operands share a `width`."""
    width = width or panel(shape[-1])
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def rows_of(ref: Ref, batch: Any, start: Any, head: Any, like: Ref) -> Ref:
    """A tile of `[batch, length, heads, size]`. TMA reads zeros past the array's ends, and writes nothing."""
    rows, columns = like.shape[-2:]
    return ref.at[batch, pl.ds(start, rows), head, pl.ds(0, columns)]


def store(*tiles: tuple[jax.Array, Ref, Ref], batch: Any, row: Any, head: Any) -> None:
    """Starts to write a warpgroup's tiles, each given as its values, a staging buffer and its array.

    Float32 is too large to stage, and goes straight to an array that must be padded to whole tiles.
    """
    if tiles[0][2].dtype == jnp.float32:
        for values, _, target in tiles:
            rows_of(target, batch, row, head, values)[...] = values
        return
    for values, staging, _ in tiles:
        staging[...] = values.astype(staging.dtype)
    plgpu.commit_smem()
    for _, staging, target in tiles:
        plgpu.copy_smem_to_gmem(staging, rows_of(target, batch, row, head, staging))


def filled(shape: tuple[int, ...], value: float) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), MATRIX if len(shape) == 2 else PER_ROW)


def along_rows(per_row: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, shape, [0]), MATRIX)


def along_columns(per_column: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_column, shape, [1]), MATRIX)


def load_vector(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


class Consumer(NamedTuple):
    """One consumer warpgroup, with the three instructions that the interpreter needs spelt otherwise."""

    number: jax.Array
    interpreter_scratch: Ref | None

    def resume(self, accumulator: Ref, value: jax.Array) -> Callable[[], jax.Array]:
        """Starts a fresh accumulator at `value`. Returns a function that awaits all WGMMAs and reads it."""
        if self.interpreter_scratch is not None:
            return lambda: value + accumulator[...]
        accumulator[...] = value
        return lambda: accumulator[...]

    def multiply(self, accumulator: Ref, registers: jax.Array, right: Ref) -> None:
        """A WGMMA whose left operand is in registers."""
        left = registers
        if self.interpreter_scratch is not None:
            left = self.interpreter_scratch.at[self.number, :, pl.ds(0, registers.shape[1])]
            left[...] = registers
            plgpu.commit_smem()
        plgpu.wgmma(accumulator, left, right)

    def add_to_global(self, source: Ref, target: Ref) -> None:
        if self.interpreter_scratch is not None:
            target[...] += source[...].reshape(target.shape)
        else:
            plgpu.copy_smem_to_gmem(source.reshape(target.shape), target, reduction_op="add")


class Ring(NamedTuple):
    """The barriers of a ring of buffers that the producer fills and every consumer reads."""

    filled: Ref
    free: Ref

    @classmethod
    def of(cls, stages: int, *, copies: int, consumers: int) -> "Ring":
        return cls(
            plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        )

    @property
    def stages(self) -> int:
        return self.free.shape[0]

    def after(self, slot: jax.Array) -> jax.Array:
        if self.stages == 1:
            return jnp.int32(0)
        return lax.select(slot == self.stages - 1, jnp.int32(0), slot + 1)

    def fill(self, slot: jax.Array | int, *copies: tuple[Ref, Ref]) -> None:
        plgpu.barrier_wait(self.free.at[slot])
        for source, buffers in copies:
            plgpu.copy_gmem_to_smem(source, buffers.at[slot], self.filled.at[slot])

    def wait(self, slot: jax.Array | int) -> None:
        plgpu.barrier_wait(self.filled.at[slot])

    def release(self, slot: jax.Array | int) -> None:
        plgpu.barrier_arrive(self.free.at[slot])

    def release_all(self) -> None:
        for slot in range(self.stages):
            self.release(slot)

    def drain(self) -> None:
        for slot in range(self.stages):
            plgpu.barrier_wait(self.free.at[slot])


def launch(
    name: str,
    produce: Callable[..., None],
    consume: Callable[..., None],
    *,
    blocks: int,
    consumers: int,
    dtype: Any,
    out_type: tuple[Any, ...],
    scratch: dict[str, Any],
) -> Callable[..., Any]:
    """A persistent kernel: one warpgroup runs `produce`, and gives its registers to those that `consume`."""
    producer_registers, consumer_registers = {1: (None, None), 2: (24, 240), 3: (32, 160)}[consumers]

    def body(*refs: Any, interpreter_scratch: Ref | None, **shared: Any) -> None:
        warpgroup = lax.axis_index("warpgroup")

        def producer() -> None:
            if producer_registers:
                plgpu.set_max_registers(producer_registers, action="decrease")
            produce(*refs, **shared)

        def consumer() -> None:
            if consumer_registers:
                plgpu.set_max_registers(consumer_registers, action="increase")
            consume(Consumer(warpgroup, interpreter_scratch), *refs, **shared)

        lax.cond(warpgroup < consumers, consumer, producer)

    spare: Any = plgpu.SMEM((consumers, WARPGROUP_ROWS, 256), dtype) if interpreted() else None
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types={**scratch, "interpreter_scratch": spare},
        grid=(blocks,),
        grid_names=("block",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )
