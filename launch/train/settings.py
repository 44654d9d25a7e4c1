"""The options of `shunter train`. Needs no JAX.

A field of `Settings` is all there is to an option. Its flag, its key in a config file, its check and what
resuming does with it follow from the field.
"""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from shunter.launch.errors import UsageError
from shunter.launch.train.option_kinds import Kind, integer, names, number, paths, switch, table, text
from shunter.runtime.sharding.axes import MESH_AXES

OFFLOADS = ("optimizer", "activations")
SAVINGS = ("accumulate", "remat", "recompute", "offload")  # The options that trade time for memory.
TINY_PRESETS = ("tiny", "tiny-moe")
LARGE_PRESETS = (
    "llama-1b", "llama-3b", "llama-8b", "qwen3-0.6b", "qwen3-1.7b", "qwen3-8b", "qwen3-moe-3b",
    "qwen3-30b-a3b",
)  # fmt: skip

# What becomes of an option when a run resumes. All but "reset" keep the run's value if they are left out.
#   free:     it may change, and the change is printed.
#   fixed:    it decides which rows a step gets or what is trained, so a change is refused.
#   content:  it may change, if what it names has the same content.
#   reset:    it only says how a step is computed, or where, and so belongs to one start.
type OnResume = Literal["free", "fixed", "content", "reset"]


class Option(NamedTuple):
    kind: Kind
    help: str
    on_resume: OnResume


def _option(default: Any, kind: Kind, help: str, on_resume: OnResume = "free") -> Any:
    """A field of `Settings`. In `help`, `{}` stands for the default."""
    option = Option(kind, help.format(default), on_resume)
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata={"option": option})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the flag of that name. The defaults suit `tiny`; `for_model` has the others'."""

    model: str = _option(
        "tiny",
        text("NAME"),
        "A hub id or a folder. For random weights: a config.json, {} (the default), "
        f"{', '.join(TINY_PRESETS[1:] + LARGE_PRESETS)}.",
        "content",
    )
    data: tuple[str, ...] = _option(
        (),
        paths(),
        "Text, JSON, CSV, Parquet or .npy: a file, a folder or a glob. May be repeated.",
        "content",
    )
    text_field: str | None = _option(
        None, text("NAME"), "The field that holds the text, if unusual.", "content"
    )
    train_on: str = _option(
        "assistant",
        text("assistant|all", ("assistant", "all")),
        "Which tokens of an example count; by default its answers.",
        "fixed",
    )
    chat_template: str | None = _option(
        None, text("FILE"), "A Jinja chat template, in place of the model's.", "content"
    )
    eval_data: tuple[str, ...] = _option(
        (), paths(), "Data for the held-out loss, in place of a part of --data. May be repeated."
    )
    epochs: float | None = _option(None, number(), "Passes over the data; by default 3 for a checkpoint.")
    steps: int = _option(200, integer(least=1), "Optimizer steps in the whole run, in place of --epochs.")
    batch: int = _option(16, integer(least=1), "Sequences in a step, over all devices.", "fixed")
    seq: int = _option(128, integer(least=1), "Tokens in a sequence; for examples, what they need.", "fixed")
    accumulate: int = _option(
        1, integer(least=1), "Gradient accumulation: N microbatches; by default as few as fit.", "reset"
    )
    pack: bool = _option(True, switch(), "--no-pack takes a row for one document.", "fixed")
    seed: int = _option(0, integer(least=0), "Decides the first weights and the order of rows.", "fixed")
    lora: int = _option(0, integer(least=0), "Train only LoRA adapters of this rank.", "fixed")
    lora_alpha: float | None = _option(None, number(), "By default twice the rank.", "fixed")
    lora_targets: tuple[str, ...] = _option(
        (), names("GLOB,..."), "Such as q_proj,v_proj; by default every projection.", "fixed"
    )
    lr: float = _option(1e-3, number(), "The peak learning rate.")
    warmup: int | None = _option(None, integer(least=0), "Warm-up steps; by default a tenth, up to 2000.")
    weight_decay: float = _option(0.1, number(), "AdamW's, on matrices; by default {}.")
    clip: float = _option(1.0, number(), "The largest gradient norm; by default {:g}. 0 is none.")
    mesh: Mapping[str, int] = _option(
        {"fsdp": -1},
        table("AXIS=N,...", of=int, example={"data": 2, "fsdp": -1}, keys=list(MESH_AXES)),
        "Sizes of data, fsdp, expert, tensor, context and pipeline; by default fsdp=-1.",
        "reset",
    )
    precision: str | None = _option(
        None, text("f32|bf16|fp8", ("f32", "bf16", "fp8")), "By default bf16, or f32 on a CPU."
    )
    offload: tuple[str, ...] = _option(
        (),
        names(",".join(OFFLOADS), OFFLOADS),
        "What to keep in host memory; by default what must be.",
        "reset",
    )
    remat: bool = _option(False, switch(), "Recompute every block; by default only what must be.", "reset")
    recompute: Mapping[str, int] = _option(
        {},
        table("blocks=N,norms=N", of=int, example={"blocks": 4, "norms": 28}, keys=("blocks", "norms")),
        "Less than --remat: recompute the first N blocks, and only the norms of the next N.",
        "reset",
    )
    stock: bool = _option(False, switch(), "Train the same model in plain Flax.", "reset")
    implementation: Mapping[str, str] = _option(
        {},
        table("OP=BACKEND,...", of=str, example={"attention": "cudnn", "rms_norm": "xla"}),
        "The backends that must serve.",
        "reset",
    )
    out: str | None = _option(None, text("DIR"), "The run folder. Give it again to resume.", "reset")
    save_every: int = _option(500, integer(least=0), "Steps between checkpoints; {}. 0 saves nothing.")
    keep: int = _option(3, integer(least=1), "Checkpoints to keep; by default {}.")
    eval_every: int | None = _option(
        None, integer(least=0), "Steps between held-out losses; by default an epoch. 0 is never."
    )

    @classmethod
    def for_model(cls, model: str = "tiny", **given: Any) -> "Settings":
        if model in TINY_PRESETS:
            defaults: dict[str, Any] = {}
        elif model in LARGE_PRESETS or model.lower().endswith(".json"):  # From random weights.
            defaults = {"steps": 1000, "batch": 8, "seq": 2048, "lr": 3e-4}
        else:
            defaults = {"batch": 8, "seq": 256, "lr": 1e-4} | ({} if "steps" in given else {"epochs": 3})
        return cls(model=model, **(defaults | given))

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                OPTIONS[name].kind.read(value, flag(name))
        if not self.lora and (self.lora_targets or self.lora_alpha is not None):
            raise UsageError("--lora-alpha and --lora-targets need a rank. Give one, such as --lora 16.")
        if self.epochs == 0:
            raise UsageError("--epochs is 0. Give a number above 0.")
        if self.batch % self.accumulate:
            raise UsageError(
                f"--batch {self.batch} does not divide into --accumulate {self.accumulate} parts. "
                f"Use a multiple of {self.accumulate}, such as {self.batch + -self.batch % self.accumulate}."
            )
        if any(count < 0 for count in self.recompute.values()):
            raise UsageError("--recompute counts blocks. Give numbers that are not negative.")
        if self.recompute and self._recomputes_all:
            other = "--remat" if self.remat else "--offload activations"
            raise UsageError(
                f"{other} recomputes every block, and --recompute only some. Drop one of the two."
            )
        if self.stock and (self.precision == "fp8" or self.implementation):
            clash = "--precision fp8" if self.precision == "fp8" else "--implementation"
            raise UsageError(
                f"--stock uses none of shunter's kernels, and {clash} needs them. Drop one of the two."
            )

    @property
    def _recomputes_all(self) -> bool:
        return self.remat or "activations" in self.offload

    def recomputed(self, layers: int) -> tuple[int, int]:
        """How many of a model's first blocks are recomputed whole, and how many after them in their norms."""
        blocks = layers if self._recomputes_all else min(self.recompute.get("blocks", 0), layers)
        return blocks, 0 if self.stock else min(self.recompute.get("norms", 0), layers - blocks)

    @property
    def hoists(self) -> bool:
        """Whether weights are cast or quantized once for all microbatches. That is for when there is room."""
        return not (self.lora or self.recompute or self._recomputes_all)

    @property
    def saving_flags(self) -> list[str]:
        """The options in `SAVINGS`, as one would type them."""
        recompute = ",".join(f"{name}={count}" for name, count in self.recompute.items())
        return [
            *["--accumulate", str(self.accumulate)] * (self.accumulate > 1),
            *["--remat"] * self.remat,
            *["--recompute", recompute] * bool(recompute),
            *["--offload", ",".join(self.offload)] * bool(self.offload),
        ]

    def with_epochs_of(self, steps_in_epoch: float) -> "Settings":
        """With the `steps` that `epochs` asks for."""
        if self.epochs is None:
            return self
        return dataclasses.replace(self, steps=math.ceil(min(self.epochs * steps_in_epoch, 2**31)))

    def evaluates_after(self, step: int, steps_in_epoch: float) -> bool:
        every = steps_in_epoch if self.eval_every is None else self.eval_every
        return every > 0 and (step == self.steps or step // every > (step - 1) // every)

    def learning_rate(self, step: int) -> float:
        """A linear warm-up, then a cosine down to a tenth of `lr` at the last step. Steps count from 1."""
        warmup = min(self.steps // 10, 2000) if self.warmup is None else self.warmup
        if step <= warmup:
            return self.lr * step / warmup
        return self.lr * (
            0.55 + 0.45 * math.cos(math.pi * (step - warmup - 1) / max(self.steps - warmup - 1, 1))
        )


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in dataclasses.fields(Settings)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def alpha(rank: int, given: float | None) -> float:
    return 2.0 * rank if given is None else given


def left_open(given: Mapping[str, Any]) -> frozenset[str]:
    """The settings that are not `given`, and whose defaults depend on the model, the data or the devices."""
    recomputing = {"remat", "recompute"}  # Either one says how much is recomputed.
    return frozenset({"seq", "lr", *SAVINGS} - {*given} - (recomputing if recomputing & {*given} else set()))
