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

# Parameters by their dotted paths, which are also their names in a checkpoint.
type Parameters = dict[str, Any]

_SPREAD = 0.02  # That of `shunter.Llama`'s own initializer.


@dataclasses.dataclass(frozen=True)
class ModelSource:
    name: str
    config: "shunter.LlamaConfig"
    pretrained: bool = False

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

    def first_parameters(self, abstract: Parameters, mesh: Mesh, seed: int) -> Parameters:
        """Loads or draws the parameters, shard by shard. They are the same on every mesh."""
        if self.pretrained:
            with as_usage_errors():
                return parameters_of(shunter.Llama.from_pretrained(self.name, mesh=mesh))
        return {
            path: _draw(np.array([seed, zlib.crc32(path.encode())], np.uint32), like.shape, like.sharding)
            for path, like in abstract.items()
        }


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


def parameters_of(model: nnx.Module) -> Parameters:
    return {".".join(map(str, path)): leaf.get_value() for path, leaf in nnx.to_flat_state(nnx.state(model))}


def with_parameters(model: nnx.Module, parameters: Parameters) -> Any:
    """Returns a copy of `model`, which may be abstract, that holds `parameters`."""
    graph, state = nnx.split(model)
    flat = [
        (path, leaf.replace(parameters[".".join(map(str, path))])) for path, leaf in nnx.to_flat_state(state)
    ]
    return nnx.merge(graph, nnx.from_flat_state(flat))
