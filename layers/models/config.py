"""The shape of a Llama-style model, and the presets."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, ClassVar

from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from shunter.layers.models import layout
from shunter.layers.models.hub import config as hub_config
from shunter.layers.models.hub import tokenizer as hub_tokenizer

_LLAMA_3 = {"vocab_size": 128256, "kv_heads": 8, "rope_theta": 500000.0, "max_length": 131072}
_PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "vocab_size": 256, "features": 128, "layers": 2, "heads": 4, "kv_heads": 2, "head_dim": 64,
        "hidden_features": 384, "tied": True,
    },
    "llama-1b": {
        **_LLAMA_3, "features": 2048, "layers": 16, "heads": 32, "head_dim": 64,
        "hidden_features": 8192, "tied": True, "rope_scaling": (32.0, 1.0, 4.0, 8192),
    },
    "llama-3b": {
        **_LLAMA_3, "features": 3072, "layers": 28, "heads": 24, "head_dim": 128,
        "hidden_features": 8192, "tied": True, "rope_scaling": (32.0, 1.0, 4.0, 8192),
    },
    "llama-8b": {
        **_LLAMA_3, "features": 4096, "layers": 32, "heads": 32, "head_dim": 128,
        "hidden_features": 14336, "tied": False, "rope_scaling": (8.0, 1.0, 4.0, 8192),
    },
}  # fmt: skip
_SIZES = ("vocab_size", "features", "layers", "heads", "kv_heads", "head_dim", "hidden_features")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The shape of a `Llama`. Every field is a JSON value.

    Attributes:
        tied: Whether the output head reuses the embedding table.
        rope_scaling: Llama 3's RoPE scaling: the factor, the low and high frequency factors, and the
            length that the model was first trained at.
        max_length: Recorded in exported checkpoints. It does not limit the model.
        other_eos_token_ids: What follows `eos_token_id` where a checkpoint lists several. They are only
            recorded, so that text generated from an export stops where it did before.
        pad_token_id: Recorded in exported checkpoints. It does not change the model.
    """

    PRESETS: ClassVar[tuple[str, ...]] = tuple(_PRESETS)

    vocab_size: int
    features: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden_features: int
    tied: bool = True
    epsilon: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: tuple[float, ...] | None = None
    max_length: int = 2048
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    other_eos_token_ids: tuple[int, ...] = ()
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        for name in _SIZES:
            size = getattr(self, name)
            if isinstance(size, bool) or not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} must be a positive integer, and is {size!r}.")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads}).")
        if self.head_dim % 2:
            raise ValueError(f"head_dim is {self.head_dim}, and RoPE needs an even size.")
        if self.other_eos_token_ids and self.eos_token_id is None:
            raise ValueError("There are other_eos_token_ids and no eos_token_id. Move the first one there.")
        if self.pad_token_id is not None and not 0 <= self.pad_token_id < self.vocab_size:
            raise ValueError(f"pad_token_id is {self.pad_token_id}, and must be a token of the vocabulary.")
        # JSON gives lists back, and the config has to be hashable.
        object.__setattr__(self, "other_eos_token_ids", tuple(self.other_eos_token_ids))
        if self.rope_scaling is not None:
            object.__setattr__(self, "rope_scaling", tuple(self.rope_scaling))

    @classmethod
    def preset(cls, name: str) -> LlamaConfig:
        """Returns one of `PRESETS`: a byte-level toy, or the shape of Llama 3.2 1B, 3.2 3B or 3.1 8B."""
        if name not in _PRESETS:
            raise ValueError(f"There is no preset {name!r}. Choose one of {', '.join(_PRESETS)}.")
        return cls(**_PRESETS[name])

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str]) -> LlamaConfig:
        """Reads the `config.json` of a Hugging Face folder or hub model. No weights are fetched.

        Raises:
            ValueError: The model cannot be found, or has an architecture or option that `Llama` lacks.
        """
        return hub_config.read(source, cls)

    def load_tokenizer(self, source: str | os.PathLike[str]) -> hub_tokenizer.HubTokenizer:
        """Loads this model's tokenizer from a Hugging Face folder or hub model, as `transformers` does.

        Raises:
            ValueError: There is no `tokenizer.json`, or a file of the tokenizer is damaged.
        """
        return hub_tokenizer.load(source, self)

    @property
    def parameter_count(self) -> int:
        tables = self.vocab_size * self.features * (1 if self.tied else 2)
        return tables + self.layers * (self._block_weights + 2 * self.features) + self.features

    def flops_per_token(self, length: int) -> int:
        """The matmul work of a forward and backward pass, in rows of `length` under a causal mask."""
        weights = self.layers * self._block_weights + self.vocab_size * self.features
        return 6 * weights + 6 * self.layers * self.heads * self.head_dim * length

    def sharding_rules(self, mesh: Mesh | AbstractMesh) -> dict[str, PartitionSpec]:
        """Rules for `shunter.shard`: heads, MLP and vocabulary over `tensor`, features over `fsdp`.

        Raises:
            ValueError: The `tensor` axis does not divide the heads.
        """
        return layout.parameter_rules(self, mesh)

    @property
    def _block_weights(self) -> int:
        return self.features * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.hidden_features)
