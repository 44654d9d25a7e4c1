"""Device code for kernels that stream the rows of a matrix: vector loads, stores and sums along a row.

Importing this file imports the CuTe DSL.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int64, cute

WARP = 32


def vector_width(tensor: cute.Tensor, columns: int) -> int:
    """The most elements, 16 bytes at best, that every row of `columns` can be read in."""
    return math.gcd(columns, 128 // tensor.element_type.width)


def vector(tensor: cute.Tensor, row: Any, column: Any, width: int) -> cute.Tensor:
    """Views `width` elements of a row-major tensor. `column` and the row's length are multiples of `width`.

    The address is worked out in 64 bits: indexing a tensor uses 32, and wraps past 2**31 elements.
    """
    size = tensor.element_type.width // 8
    address = tensor.iterator.toint() + (Int64(row) * tensor.shape[-1] + Int64(column)) * size
    # JAX's buffers arrive in the generic address space, whose loads might alias shared memory.
    space = cute.AddressSpace.gmem if tensor.memspace == cute.AddressSpace.generic else tensor.memspace
    pointer = cute.make_ptr(tensor.element_type, address, space, assumed_align=min(width * size, 16))
    return cute.make_tensor(pointer, cute.make_layout(width))


def load(source: cute.Tensor) -> cute.TensorSSA:
    registers = cute.make_rmem_tensor(source.shape, source.element_type)
    cute.autovec_copy(source, registers)
    return registers.load()


@cute.jit
def store(value: cute.TensorSSA, target: cute.Tensor, when: Any = True) -> None:
    """Rounds `value` to the target's dtype and writes it, if `when` holds."""
    registers = cute.make_rmem_tensor(target.shape, target.element_type)
    registers.store(value.to(target.element_type))
    if when:
        cute.autovec_copy(registers, target)


def total(values: Sequence[cute.TensorSSA]) -> Float32:
    """Sums every element of one thread's vectors."""
    return Float32(sum(values[1:], values[0]).reduce(cute.ReductionOp.ADD, 0.0, 0))


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How `lanes` neighbouring threads, a power of two, share a row.

    At each step they cover `lanes * width` consecutive columns, a vector each. The last step may overhang.
    """

    columns: int
    width: int
    lanes: int

    @property
    def steps(self) -> int:
        return -(-self.columns // (self.lanes * self.width))

    def column(self, lane: Any, step: int) -> Any:
        return (step * self.lanes + lane) * self.width

    def inside(self, lane: Any, step: int) -> Any:
        """Whether the lane has a vector at this step: a plain `True` where every lane has."""
        return self.column(self.lanes - 1, step) < self.columns or self.column(lane, step) < self.columns

    def at(self, tensor: cute.Tensor, row: Any, lane: Any, step: int) -> cute.Tensor:
        """The lane's vector. One that overhangs gets the row's last, so that loads need no branch."""
        column = self.column(lane, step)
        if self.inside(lane, step) is not True:
            column = cutlass.min(column, self.columns - self.width)
        return vector(tensor, row, column, self.width)

    def read(self, tensor: cute.Tensor, row: Any, lane: Any) -> list[cute.TensorSSA]:
        """The lane's share of a row, in float32."""
        return [load(self.at(tensor, row, lane, step)).to(Float32) for step in range(self.steps)]

    def write(
        self, values: Sequence[cute.TensorSSA], tensor: cute.Tensor, row: Any, lane: Any, when: Any = True
    ) -> None:
        for step, value in enumerate(values):
            store(value, self.at(tensor, row, lane, step), self.inside(lane, step) & when)

    def total(self, values: Sequence[cute.TensorSSA], lane: Any) -> Float32:
        """Sums the lane's share of a row, leaving out what overhangs."""
        inside = self.inside(lane, self.steps - 1)
        if inside is True:
            return total(values)
        last = Float32(cutlass.select_(inside, total(values[-1:]), Float32(0.0)))
        return last + total(values[:-1]) if self.steps > 1 else last


def across_lanes(
    values: Sequence[Float32], lanes: int, threads: int, combine: Callable[..., Any] = operator.add
) -> list[Float32]:
    """Reduces each value over a row's lanes, in a fixed order, and gives every lane the results.

    All `threads` of the block must call it. Each call site has its own shared memory, so a loop needs a
    barrier between one turn's call and the next.
    """
    values = [cute.arch.warp_reduction(value, combine, threads_in_group=min(lanes, WARP)) for value in values]
    if lanes <= WARP:
        return values
    layout = cute.make_layout((threads // WARP, len(values)))
    scratch = cute.make_tensor(cute.arch.alloc_smem(Float32, cute.size(layout)), layout)
    thread, warps = cute.arch.thread_idx()[0], lanes // WARP
    for index, value in enumerate(values):
        scratch[thread // WARP, index] = value  # The whole warp writes one value to one address.
    cute.arch.sync_threads()
    warp = thread // lanes * warps + thread % warps
    return [
        cute.arch.warp_reduction(scratch[warp, index], combine, threads_in_group=warps)
        for index in range(len(values))
    ]
