"""The memory that `plan` and the trainer estimate, against the compiler's for an H100. Needs no GPU.

It needs the extras `gpu-compiler` and `cutlass`. Each family has the widths of one of its published models.
"""

import dataclasses
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Row
from shunter.launch.plan import search
from shunter.launch.plan.costs import Costs
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.settings import Settings
from shunter.runtime.explain.targets import Target

PLATFORMS = ("cpu", "gpu")

_LAYERS = 6
_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"


def _shape(*sizes: int, **others: Any) -> dict[str, Any]:
    return dict(zip(_KEYS, sizes, strict=True)) | others


FAMILIES = {
    "llama": _shape(128256, 4096, 14336, 32, 8),
    "mistral": _shape(32768, 4096, 14336, 32, 8),
    "qwen2": _shape(151936, 1536, 8960, 12, 2, tie_word_embeddings=True),
    "qwen3": _shape(151936, 2048, 6144, 16, 8, head_dim=128, tie_word_embeddings=True),
    "gemma2": _shape(256000, 2304, 9216, 8, 4, head_dim=256),
    "gemma3_text": _shape(262144, 1152, 6912, 4, 1, head_dim=256, sliding_window=512),
    "phi3": _shape(32064, 3072, 8192, 32, 32),
    "olmo2": _shape(100352, 2048, 8192, 16, 16),
    "smollm3": _shape(128256, 2048, 11008, 16, 4),
    "granite": _shape(49152, 2048, 8192, 32, 8),
    "mixtral": _shape(32000, 4096, 14336, 32, 8, num_local_experts=8, num_experts_per_tok=2),
    "qwen3_moe": _shape(
        151936,
        2048,
        6144,
        32,
        4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "olmoe": _shape(50304, 2048, 1024, 16, 16, num_experts=64, num_experts_per_tok=8),
    "gpt_oss": _shape(201088, 2880, 2880, 64, 8, head_dim=64, num_local_experts=32, num_experts_per_tok=4),
}
# Each on the family `llama`.
WAYS: dict[str, dict[str, Any]] = {
    "--precision fp8": {"precision": "fp8"},
    "--accumulate 4": {"accumulate": 4},
    "--accumulate 2 --precision fp8": {"accumulate": 2, "precision": "fp8"},
    "--remat": {"remat": True},
    "--recompute blocks=2,norms=4": {"recompute": {"blocks": 2, "norms": 4}},
    "--accumulate 4 --offload optimizer": {"accumulate": 4, "offload": ("optimizer",)},
    "--offload optimizer,activations": {"offload": ("optimizer", "activations")},
    "--mesh fsdp=4": {"mesh": {"fsdp": 4}},
    "--mesh fsdp=2,tensor=2": {"mesh": {"fsdp": 2, "tensor": 2}},
    "--mesh data=2,context=2": {"mesh": {"data": 2, "context": 2}},
    "--lora 16": {"lora": 16},
    "--lora 16 --precision fp8 --remat": {"lora": 16, "precision": "fp8", "remat": True},
}


def source_of(family: str, layers: int = _LAYERS) -> ModelSource:
    with tempfile.TemporaryDirectory() as folder:
        config = FAMILIES[family] | {"model_type": family, "num_hidden_layers": layers}
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        return ModelSource.find(str(path))


def measure(name: str, source: ModelSource, settings: Settings, chip: str = "h100") -> Row:
    target = Target(chip, math.prod(settings.mesh.values()))
    estimate = Costs(source.config, settings, target).device_bytes() / 2**30
    compiled = search.compiled(source, settings, target).device_bytes / 2**30
    return Row(
        name, max(estimate, compiled), min(estimate, compiled), "the smaller", unit="GiB", target=1.1,
        at_most=True, note=f"estimated {estimate:.2f}, compiled {compiled:.2f}",
    )  # fmt: skip


def run() -> Iterator[Row]:
    base = Settings(batch=4, seq=4096, precision="bf16", mesh={"fsdp": 1})
    for family in FAMILIES:
        source = source_of(family)
        yield measure(family, source, base)
        if source.config.experts:
            yield measure(f"{family} on an A100", source, base, "a100")
    for flags, given in WAYS.items():
        yield measure(f"llama {flags}", source_of("llama"), dataclasses.replace(base, **given))
