"""The lines of a report. Sizes are for one device."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something that deserves attention."""

    kind: str  # kernels, fusion, fallback, unconfirmed, placement, gather, donation, memory or devices.
    problem: str
    fix: str


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One call of an op in the user's code."""

    op: str
    implementation: str
    reason: str
    fallback: bool
    module: str
    source: str
    shard_shapes: tuple[str, ...]
    tiling: str | None
    rejected: dict[str, str]  # Why each other backend lost.
    gathered: tuple[str, ...]
    notes: tuple[str, ...]
    confirmed: dict[str, bool]  # What the backend expects of the compiled program, and whether it is there.

    @property
    def is_ours(self) -> bool:
        """Whether a kernel runs, and not plain JAX that XLA compiles."""
        return self.implementation not in ("xla", "stock")


@dataclasses.dataclass(frozen=True)
class Callback:
    kind: str
    function: str
    count: int
    bytes_to_host: int
    bytes_to_device: int
    note: str


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    axes: tuple[str, ...]
    devices: int  # In each group.
    shape: str  # The larger of what goes in and what comes out.
    count: int  # Through the loops around it.
    exact: bool  # False if it is in a branch, or a loop of unknown length, which counts as one turn.
    bytes: int  # `shape`, `count` times.
    moves: str  # For an all-gather: weights, indices, a result, a kernel's own, or activations.
    source: str


@dataclasses.dataclass(frozen=True)
class Memory:
    device_bytes: int  # Arguments, results and temporaries, less what is donated.
    host_bytes: int
    argument_bytes: int
    result_bytes: int
    temporary_bytes: int
    donated_bytes: int
    limit_bytes: int | None


@dataclasses.dataclass(frozen=True)
class Span:
    """A stretch of the schedule, counted in instructions."""

    lane: str
    kind: str  # kernel, fallback, collective, callback, transfer or other.
    label: str
    start: int
    end: int


def readable(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
