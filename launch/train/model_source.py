"""What `--model` names: a preset, or a Hugging Face model in a folder or on the hub."""

import dataclasses
import functools
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

import shunter
from shunter.launch.errors import UsageError, as_usage_errors
from shunter.launch.train.option_kinds import require_known
from shunter.launch.train.state import Weights, name_of, paths_in

_SPREAD = 0.02  # That of `shunter.Llama`'s own initializer.


@dataclasses.dataclass(frozen=True)
class ModelSource:
    name: str
    config: "shunter.LlamaConfig"
    pretrained: bool = False
    trainable: nnx.filterlib.Filter = nnx.Param  # The other variables are frozen.

    @classmethod
    def find(cls, name: str) -> "ModelSource":
        """Reads the model's shape, and no weights."""
        if name in shunter.LlamaConfig.PRESETS:
            return cls(name, shunter.LlamaConfig.preset(name))
        folder = Path(name).expanduser()
        if "/" not in name and not folder.exists():
            require_known(
                "--model is no folder or hub id, and as a preset", [name], shunter.LlamaConfig.PRESETS
            )
        name = str(folder.resolve()) if folder.is_dir() else name
        with as_usage_errors():
            return cls(name, shunter.LlamaConfig.from_pretrained(name), pretrained=True)

    def tokenizer(self) -> Any:
        """None if the model reads bytes: a preset, or what was exported from one."""
        if not self.pretrained:
            return None
        with as_usage_errors():
            folder = shunter.Llama.locate(self.name)
            if (folder / "tokenizer.json").exists():
                return self.config.load_tokenizer(self.name)
        has_another_tokenizer = any(
            file.name.lower().startswith(("tokenizer", "vocab.")) for file in folder.iterdir()
        )
        if has_another_tokenizer or (self.config.vocab_size != 256 and self.config.eos_token_id is not None):
            raise UsageError(
                f"{self.name} has no tokenizer.json, and its text cannot be read as bytes. Write one with "
                "transformers: AutoTokenizer.from_pretrained(model).save_pretrained(folder)."
            )
        return None

    def files(self) -> list[Path]:
        """Those of a model in a folder of the user's."""
        if not (self.pretrained and Path(self.name).is_dir()):
            return []
        return sorted(path for path in Path(self.name).iterdir() if path.is_file())

    def first_weights(self, like: Weights, mesh: Mesh, seed: int) -> Weights:
        """Loads or draws the weights in `like`, shard by shard. They are the same on every mesh."""
        if self.pretrained and like:
            with as_usage_errors():
                model = shunter.Llama.from_pretrained(self.name, mesh=mesh)
            return nnx.to_pure_dict(nnx.state(model, paths_in(like)))

        def draw(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.Array:
            key = np.array([seed, zlib.crc32(name_of(path).encode())], np.uint32)
            return _draw(key, leaf.shape, leaf.sharding)

        return jax.tree.map_with_path(draw, like)


# One small program for each shape. The constructor under `jit` would compile each parameter's anew.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(key: jax.Array, shape: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    if len(shape) == 1:
        values = jnp.ones(shape, jnp.float32)
    else:
        values = _SPREAD * jax.random.normal(
            jax.random.wrap_key_data(key, impl="threefry2x32"), shape, jnp.float32
        )
    return jax.lax.with_sharding_constraint(values, sharding)
