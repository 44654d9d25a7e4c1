"""How the product in matmul/kernel.py shares out its work. This file imports without the CuTe DSL."""

import dataclasses

ROWS, PANEL = 128, 128  # A block's tile is this many rows of two panels of columns.
PAIR = 2  # Blocks that share their panels.
PROCESSORS = 132  # Of an H100 SXM or an H200. A card with fewer runs the last blocks late, but right.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Tiles are walked in bands of `band` pairs of rows. Each contraction is cut into `pieces`.

    One block takes a tile's pieces in turn, unless they are `apart`: then each is a tile of its own.
    """

    band: int = 8
    pieces: int = 1
    apart: bool = False
