"""How the matmul in matmul/kernel.py shares out its work. This file imports without the CuTe DSL."""

import dataclasses

from shunter.runtime.hardware import multiprocessors

ROWS, PANEL = 128, 128  # A block's tile is this many rows of two panels of columns.
PAIR = 2  # Blocks that share their panels.


@dataclasses.dataclass(frozen=True)
class Schedule:
    band: int = 8  # Tiles are walked in bands of this many pairs of rows.
    splits: int = 1  # Split-K, for a single term: each split of the contraction is a tile of its own.
    promotes: bool = False  # Whether the sum is added to a float32 total every step or two.
    processors: int = dataclasses.field(default_factory=multiprocessors)


def pair_tiles(rows: int, columns: int) -> int:
    return -(-rows // (PAIR * ROWS)) * -(-columns // (2 * PANEL))


def waves(tiles: int) -> int:
    return -(-tiles // (multiprocessors() // PAIR))


def occupancy(rows: int, columns: int) -> float:
    """The share of the GPU's work that is useful. cuBLAS has smaller tiles for where this is low."""
    return rows * columns / max(waves(pair_tiles(rows, columns)) * multiprocessors() * ROWS * 2 * PANEL, 1)
