"""What tracing leaves in a program for `explain` to find, and how a fallback is announced.

A record travels as a named scope, which XLA keeps in the metadata of each instruction. So a record is found
only if some of the work that it covers is still in the compiled program.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from shunter.runtime import options
from shunter.runtime.hardware import Hardware, default_hardware
from shunter.runtime.module_stack import running_module


class FallbackError(ValueError):
    """A backend that was named cannot serve, or something fell back under `options(strict=True)`."""


class FallbackWarning(UserWarning):
    """A kernel or a placement fell back on an accelerator."""


@dataclasses.dataclass(frozen=True)
class KernelCall:
    op: str
    implementation: str
    reason: str
    fallback: bool = False
    rejected: tuple[tuple[str, str], ...] = ()  # Each other backend, and why it lost.
    shard_shapes: tuple[str, ...] = ()
    tiling: str | None = None
    gathered: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    expects: tuple[tuple[str, str], ...] = ()
    own_collectives: bool = False
    choice: Any = dataclasses.field(default=None, repr=False, compare=False)  # For tuning to replay.
    signature: str = ""  # Tells apart calls that differ only in their static arguments.


@dataclasses.dataclass(frozen=True)
class Region:
    where: str
    name: str = ""
    reason: str | None = None  # Why it is not honoured, if tracing already knows.


@dataclasses.dataclass(frozen=True)
class Callback:
    kind: str
    function: str
    note: str = ""
    bytes_to_host: int = 0  # In one run, on one device.
    bytes_to_device: int = 0


@dataclasses.dataclass(frozen=True)
class Module:
    path: str


Record = KernelCall | Region | Callback | Module
HOST_MEMORY = "host memory"  # The `where` of an offload's `Region`.

_MARK = re.compile(r"shunter\.(?:site(\d+)|([0-9a-f]{12})(?:\.(\w+)\.(\w+))?)")
_records: dict[str, list[Record]] = {}
_numbers = itertools.count()
_warned: set[str] = set()

# By the id of its custom call, which stays when the partitioner replaces the instruction's name.
callbacks: dict[str | None, Callback] = {}


def mark(record: Record) -> contextlib.AbstractContextManager[Any]:
    """Attaches `record` to everything that is traced in the block."""
    digest = hashlib.sha256(repr(record).encode()).hexdigest()[:12]
    _records[digest] = [record]
    # The label is for people who read a profile, and for a process that never made this record.
    label = (record.op, record.implementation) if isinstance(record, KernelCall) else ()
    return jax.named_scope(".".join(["shunter", digest, *(re.sub(r"(?a)\W", "_", part) for part in label)]))


def mark_later(found: list[Record]) -> contextlib.AbstractContextManager[Any]:
    """Like `mark`, for records that the compiler's callbacks will add to `found`."""
    digest = f"{next(_numbers):012x}"
    _records[digest] = found
    return jax.named_scope(f"shunter.{digest}")


@contextlib.contextmanager
def call_site() -> Iterator[None]:
    """Tells this call apart from others with an equal record. Its backward pass shares the number."""
    path = running_module() if options.current().explaining else None
    with (
        module_scope(path) if path else contextlib.nullcontext(),
        jax.named_scope(f"shunter.site{next(_numbers)}"),
    ):
        yield


def records_in(op_name: str) -> list[Record]:
    """The records in an instruction's name, outermost first."""
    return [record for _, record in sited_records_in(op_name)]


def sited_records_in(op_name: str) -> Iterator[tuple[int, Record]]:
    """Each record, with the number of its call site. XLA joins the names of instructions that it merges."""
    site = -1
    for number, digest, op, implementation in _MARK.findall(op_name):
        if number:
            site = int(number)
        elif digest in _records:
            yield from ((site, record) for record in _records[digest])
        elif op:
            yield (
                site,
                KernelCall(op, implementation, "chosen by the process that compiled the program"),
            )


def module_scope(path: str) -> contextlib.AbstractContextManager[Any]:
    """Names the module that the block's ops belong to."""
    return mark(Module(path))


def report_fallback(message: str, hardware: Hardware | None = None, strict: bool | None = None) -> None:
    """Raises under `strict`; otherwise warns, on an accelerator and once for each message."""
    active = options.current()
    if active.strict if strict is None else strict:
        raise FallbackError(f"{message} This is an error under shunter.options(strict=True).")
    hardware = hardware or active.target or default_hardware()
    # A report for an absent target lists the fallback itself.
    if hardware.platform != "cpu" and active.target is None and message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)


@contextlib.contextmanager
def stock_path(op: str, reason: str) -> Iterator[None]:
    """Records that the block runs a stock Flax module in place of `op`."""
    report_fallback(f"{op} takes the stock path: {reason}.")
    with call_site(), mark(KernelCall(op, "stock", reason, fallback=True)):
        yield
