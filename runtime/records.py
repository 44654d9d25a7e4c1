"""What tracing leaves in a program for `explain` to find, and how a fallback is announced.

A record travels as a named scope, which XLA keeps in the metadata of each instruction. So a record is found
only if some of the work that it covers is still in the compiled program.

The tables here are weak. A record lives while a traced or lowered program has its scope. XLA's executable
keeps only the scope's text, so the latest scopes are also kept for executables that outlive their functions.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import re
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.mlir import ir

from shunter.runtime import options
from shunter.runtime.hardware import Hardware, default_hardware
from shunter.runtime.intercept.stack import running_module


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


@dataclasses.dataclass(frozen=True)
class Fusion:
    """A computation that `fuse` recognised. If it is not fused, `reason` says why and what to change."""

    op: str
    source: str
    fused: bool
    reason: str


@dataclasses.dataclass(frozen=True)
class Fusions:
    """One call of a fused function."""

    rows: tuple[Fusion, ...]
    advice: str
    call: int


Record = KernelCall | Region | Callback | Module | Fusions
HOST_MEMORY = "host memory"  # The `where` of an offload's `Region`.


class Scope(str):
    """A scope's name, which keeps its records alive. JAX stores this very object in each equation."""

    records: list[Record]


_MARK = re.compile(r"shunter\.(?:site(\d+)|[0-9a-f]{12}(?:\.(\w+)\.(\w+))?)")
_LATEST = 4096
_scopes: weakref.WeakValueDictionary[str, Scope] = weakref.WeakValueDictionary()
_numbers = itertools.count()

# By the id of its custom call, which stays when the partitioner replaces the instruction's name.
callbacks: weakref.WeakValueDictionary[str | None, Callback] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=_LATEST)
def _scope(name: str) -> Scope:
    return _scopes.setdefault(name, Scope(name))


def mark(record: Record) -> contextlib.AbstractContextManager[Any]:
    """Attaches `record` to everything that is traced in the block."""
    digest = hashlib.sha256(repr(record).encode()).hexdigest()[:12]
    # The label is for people who read a profile, and for a process that never made this record.
    label = (record.op, record.implementation) if isinstance(record, KernelCall) else ()
    scope = _scope(".".join(["shunter", digest, *(re.sub(r"(?a)\W", "_", part) for part in label)]))
    scope.records = [record]
    # What a lowering rule traces is dropped at once, but the lowered program keeps its MLIR context.
    if (lowering := ir.Context.current) is not None:
        vars(lowering).setdefault("shunter_scopes", set()).add(scope)
    return jax.named_scope(scope)


def empty_scope() -> Scope:
    """For records that the compiler's callbacks will add. Those keep it alive, and the program keeps them."""
    name = f"shunter.{next(_numbers):012x}"
    scope = _scopes[name] = Scope(name)
    scope.records = []
    return scope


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
    for match in _MARK.finditer(op_name):
        number, op, backend = match.groups()
        if number:
            site = int(number)
        elif scope := _scopes.get(match[0]):
            yield from ((site, record) for record in scope.records)
        elif op:
            yield site, KernelCall(op, backend, "chosen by the process that compiled the program")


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
    if hardware.platform != "cpu" and active.target is None:
        _warn_once(message)


@functools.lru_cache(maxsize=_LATEST)
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=3)


@contextlib.contextmanager
def stock_path(op: str, reason: str) -> Iterator[None]:
    """Records that the block runs a stock Flax module in place of `op`."""
    report_fallback(f"{op} takes the stock path: {reason}.")
    with call_site(), mark(KernelCall(op, "stock", reason, fallback=True)):
        yield
