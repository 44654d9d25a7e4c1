"""The options of `shunter train`, checked. Needs no JAX."""

import dataclasses
import difflib
import math
from collections.abc import Iterable, Mapping
from typing import Any

from shunter.launch.errors import UsageError

MESH_AXES = ("data", "fsdp", "context", "tensor")
PRECISIONS = ("f32", "bf16", "fp8")
OFFLOADS = ("optimizer", "activations")
NUMBERS = ("lr", "weight_decay", "clip")

_LARGEST = 2**31 - 1  # Steps and positions are int32 on the device.
_SMALLEST = {
    "steps": 1, "batch": 1, "seq": 1, "accumulate": 1, "keep": 1,
    "seed": 0, "warmup": 0, "save_every": 0, "eval_every": 0,
}  # fmt: skip
_CHOICES = {"mesh": MESH_AXES, "offload": OFFLOADS, "precision": PRECISIONS}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the flag of that name. The defaults suit `tiny`; `for_model` has the others'."""

    model: str = "tiny"
    data: tuple[str, ...] = ()
    text_field: str | None = None
    steps: int = 200
    batch: int = 16
    seq: int = 128
    accumulate: int = 1
    pack: bool = True
    seed: int = 0
    lr: float = 1e-3
    warmup: int | None = None
    weight_decay: float = 0.1
    clip: float = 1.0
    mesh: Mapping[str, int] = dataclasses.field(default_factory=lambda: {"fsdp": -1})
    precision: str | None = None  # None is f32 on a CPU, and bf16 elsewhere.
    offload: tuple[str, ...] = ()
    remat: bool = False
    stock: bool = False
    implementation: Mapping[str, str] = dataclasses.field(default_factory=dict)
    out: str | None = None
    save_every: int = 500
    keep: int = 3
    eval_every: int | None = None  # None evaluates after the last step alone, and 0 never.

    @classmethod
    def for_model(cls, model: str = "tiny", **given: Any) -> "Settings":
        if model == "tiny":
            defaults: dict[str, Any] = {}
        elif model in ("llama-1b", "llama-3b", "llama-8b"):
            defaults = {"steps": 1000, "batch": 8, "seq": 2048, "lr": 3e-4}
        else:
            defaults = {"batch": 8, "seq": 256, "lr": 1e-4}
        return cls(model=model, **(defaults | given))

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check(name, value, flag(name))
        if self.batch % self.accumulate:
            raise UsageError(
                f"--batch {self.batch} does not divide into --accumulate {self.accumulate} parts. "
                f"Use a multiple of {self.accumulate}, such as {self.batch + -self.batch % self.accumulate}."
            )
        ours = {
            "--precision fp8": self.precision == "fp8",
            "--implementation": self.implementation,
        }
        if self.stock and (clash := next((name for name in ours if ours[name]), None)):
            raise UsageError(
                f"--stock uses none of shunter's kernels, and {clash} needs them. Drop one of the two."
            )

    def evaluates_after(self, step: int) -> bool:
        every = self.steps if self.eval_every is None else self.eval_every
        return every > 0 and (step == self.steps or step % every == 0)

    def learning_rate(self, step: int) -> float:
        """A linear warm-up, then a cosine down to a tenth of `lr` at the last step. Steps count from 1."""
        warmup = min(self.steps // 10, 2000) if self.warmup is None else self.warmup
        if step <= warmup:
            return self.lr * step / warmup
        return self.lr * (
            0.55 + 0.45 * math.cos(math.pi * (step - warmup - 1) / max(self.steps - warmup - 1, 1))
        )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check(name: str, value: Any, where: str) -> None:
    """Refuses a value that the setting `name` cannot have, whatever the others are."""
    if value is None:
        return
    if name in _SMALLEST and not _SMALLEST[name] <= value <= _LARGEST:
        raise UsageError(f"{where} is {value}. Give a number from {_SMALLEST[name]} to {_LARGEST}.")
    if name in NUMBERS and not 0 <= value < math.inf:
        raise UsageError(f"{where} is {value}. Give a finite number that is not negative.")
    if name in _CHOICES:
        require_known(where, [value] if isinstance(value, str) else value, _CHOICES[name])


def require_known(where: str, names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name.lower(), known, n=1)
            fix = f"Did you mean {near[0]!r}?" if near else f"Choose from {', '.join(known)}."
            raise UsageError(f"{where}: {name!r} is not known. {fix}")


def parse_list(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def parse_pairs(where: str, text: str, example: str) -> dict[str, str]:
    """Parses `name=value,name=value`."""
    pairs: dict[str, str] = {}
    for item in parse_list(text):
        name, _, value = (part.strip() for part in item.partition("="))
        if not name or not value or name in pairs:
            problem = f"{name!r} is there twice" if name in pairs else f"{item!r} is not NAME=VALUE"
            raise UsageError(f"{where}: {problem}. Write it like {example}.")
        pairs[name] = value
    return pairs


def parse_mesh(text: str, where: str = "--mesh") -> dict[str, int]:
    example = "data=2,fsdp=-1"
    try:
        return {name: int(size) for name, size in parse_pairs(where, text, example).items()}
    except UsageError:
        raise
    except ValueError:
        raise UsageError(
            f"{where}: the sizes in {text!r} must be whole numbers. Write it like {example}."
        ) from None


def parse_implementation(text: str, where: str = "--implementation") -> dict[str, str]:
    return parse_pairs(where, text, "attention=cudnn,rms_norm=xla")
