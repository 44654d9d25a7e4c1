"""Parses the text of a compiled XLA program, as far as a report needs it."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(?:, (.*))?$")
_SHAPE_PART = re.compile(r"(\w+)\[([^\]]*)\](\{[^}]*\})?|[()]")
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str
    dims: tuple[int, ...]
    on_host: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8 * (self.dtype == "pred")) // 8

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("f", "bf", "c"))


@functools.lru_cache(maxsize=4096)
def parse_shape(text: str) -> Any:
    """An `Array`, or nested tuples of them."""
    open_tuples: list[list[Any]] = [[]]
    for part in _SHAPE_PART.finditer(text):
        if part[0] == "(":
            open_tuples.append([])
        elif part[0] == ")":
            closed = tuple(open_tuples.pop())
            open_tuples[-1].append(closed)
        else:
            dims = tuple(map(int, re.findall(r"\d+", part[2])))
            open_tuples[-1].append(Array(part[1], dims, "S(5)" in (part[3] or "")))
    return open_tuples[0][0]


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    shape: Any
    opcode: str
    arguments: str  # What stands between its parentheses.
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.\-]+)", self.arguments)

    def find(self, pattern: str) -> str | None:
        """The first group of `pattern` in the attributes."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else None

    def callee(self, attribute: str) -> str | None:
        return self.find(rf"\b{attribute}=%?([\w.\-]+)")

    @functools.cached_property
    def op_name(self) -> str:
        return re.sub(r"\\(['\"\\])", r"\1", self.find(r'op_name="((?:[^"\\]|\\.)*)"') or "")

    @property
    def target(self) -> str:
        return (self.find(r'custom_call_target="([^"]*)"') or "") if "custom-call" in self.opcode else ""


@dataclasses.dataclass
class Computation:
    instructions: dict[str, Instruction] = dataclasses.field(default_factory=dict)
    root: str = ""


class Module:
    def __init__(self, text: str) -> None:
        self.header, _, body = text.partition("\n")
        self.computations: dict[str, Computation] = {}
        self._tables: dict[str, dict[int, str]] = {name: {} for name in _TABLES}
        current, table = Computation(), None
        for line in body.split("\n"):
            if line.startswith(" "):
                if found := _INSTRUCTION.match(line):
                    root, name, shape, opcode, arguments, attributes = found.groups("")
                    current.instructions[name] = Instruction(
                        name, parse_shape(shape), opcode, arguments, attributes
                    )
                    current.root = name if root else current.root
            elif header := _HEADER.match(line):
                current = self.computations[header[2]] = Computation()
                if header[1]:
                    self.entry = current
            elif table is not None and line[:1].isdigit():
                number, _, row = line.partition(" ")
                table[int(number)] = row
            else:
                table = self._tables.get(line)

    @property
    def donated(self) -> set[int]:
        """The numbers of the parameters whose buffers the program may reuse."""
        before_layouts = self.header.partition("entry_computation_layout")[0]
        return set(map(int, re.findall(r"\((\d+), \{", before_layouts)))

    def stack(self, instruction: Instruction) -> Iterator[tuple[PurePath, int]]:
        """The file and line of each call that led to the instruction, the innermost first."""
        frames, frame = self._tables["StackFrames"], int(instruction.find(r"stack_frame_id=(\d+)") or 0)
        while frame in frames:
            location, parent = map(int, re.findall(r"=(\d+)", frames[frame]))
            file, _, line, *_ = map(int, re.findall(r"=(\d+)", self._tables["FileLocations"][location]))
            yield PurePath(self._tables["FileNames"][file].strip('"')), line
            frame = min(parent, frame) - 1  # XLA prints a parent's number plus one.


def device_groups(instruction: Instruction) -> list[list[int]] | None:
    """The devices that take part in a collective together. None stands for all of them."""
    if listed := instruction.find(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,{} ]*\})\}"):
        return [list(map(int, re.findall(r"\d+", group))) for group in re.findall(r"\{[^}]*\}", listed)]
    if iota := re.search(
        r"replica_groups=\[\d+,(\d+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)", instruction.attributes
    ):
        return _numbered(iota[2]).reshape(-1, int(iota[1])).tolist()
    named = re.search(
        r"replica_groups=mesh\[([^\]]*)\](?:, device_ids=\((.*?)\))? \{([^}]*)\}", instruction.attributes
    )
    return _groups_on_mesh(*named.groups("")) if named else None


def _numbered(text: str) -> np.ndarray:
    """Reads `[2,4]T(1,0)`, a transposed count, or a plain list of numbers."""
    sizes, _, order = (list(map(int, re.findall(r"\d+", part))) for part in text.partition("T"))
    if not text.startswith("["):
        return np.array(sizes)
    return np.arange(math.prod(sizes)).reshape(sizes).transpose(order or range(len(sizes)))


def _groups_on_mesh(mesh: str, devices: str, over: str) -> list[list[int]]:
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", mesh)}
    ids = _numbered(devices).ravel() if devices else np.arange(math.prod(sizes.values()))
    places = dict(zip(sizes, np.indices(tuple(sizes.values())).reshape(len(sizes), -1), strict=True))
    # Devices share a group if they differ only along these axes. `'x':(2)4` is a part of the axis x.
    for name, before, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", over):
        size = int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * size)
        places[name] = places[name] - places[name] // stride % size * stride
    groups: dict[tuple[int, ...], list[int]] = {}
    for device, *place in zip(ids.tolist(), *places.values(), strict=True):
        groups.setdefault(tuple(place), []).append(device)
    return list(groups.values())
