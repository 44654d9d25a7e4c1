"""What `--model` names: a preset, a config.json, or a Hugging Face model in a folder or on the hub."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

import shunter
from shunter.launch.errors import UsageError, as_usage_errors
from shunter.launch.train.option_kinds import require_known
from shunter.launch.train.state import Weights, name_of


@dataclasses.dataclass(frozen=True)
class ModelSource:
    name: str
    config: "shunter.DecoderConfig"
    pretrained: bool = False
    trainable: nnx.filterlib.Filter = nnx.Param  # The other variables are frozen.

    @classmethod
    def find(cls, name: str) -> "ModelSource":
        """Reads the model's shape, and no weights."""
        if name in shunter.DecoderConfig.PRESETS:
            return cls(name, shunter.DecoderConfig.preset(name))
        path = Path(name).expanduser()
        is_config = path.suffix.lower() == ".json" and not path.is_dir()
        if "/" not in name and not path.exists() and not is_config:
            require_known(
                "--model is no folder or hub id, and as a preset", [name], shunter.DecoderConfig.PRESETS
            )
        name = (
            str(path.parent.resolve() / path.name if is_config else path.resolve()) if path.exists() else name
        )
        with as_usage_errors():
            return cls(name, shunter.DecoderConfig.from_pretrained(name), pretrained=not is_config)

    def differences(self, record: dict[str, Any]) -> list[str]:
        """How the model that a run.json has recorded is not this one."""
        # Format 1 has neither, and its runs have never depended on them.
        unrecorded = {name: getattr(self.config, name) for name in ("pad_token_id", "initializer_range")}
        old = shunter.DecoderConfig(**unrecorded | record["config"])
        names = [field.name for field in dataclasses.fields(old) if field.compare]
        pairs = ((name, getattr(old, name), getattr(self.config, name)) for name in names)
        return [f"its {name} was {was} and is now {now}" for name, was, now in pairs if was != now]

    def tokenizer(self) -> Any:
        """None if the model reads bytes: a preset, a config.json alone, or what was exported from those."""
        with as_usage_errors():
            if not self.pretrained:
                beside = [path for path in self.files() if path.name == "tokenizer.json"]
                return self.config.load_tokenizer(beside[0].parent) if beside else None
            folder = shunter.Decoder.locate(self.name)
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
        """Those of a model in a folder of the user's, or a config.json and the tokenizer.json beside it."""
        if not (path := Path(self.name)).is_absolute():
            return []
        found = path.iterdir() if path.is_dir() else [path, path.with_name("tokenizer.json")]
        return sorted(path for path in found if path.is_file())

    def first_weights(
        self, like: Weights, seed: int, convert: Callable[[str, jax.Array], Any] = lambda _, array: array
    ) -> Weights:
        """Loads or draws the weights in `like`, shard by shard. They are the same on every mesh.

        `convert` gets each one's name and array at once, and returns what to keep of it.
        """
        if self.pretrained and like:
            with as_usage_errors():
                return shunter.Decoder.read_weights(self.name, like, convert)

        def draw(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.Array:
            name = name_of(path)
            return convert(name, drawn(name, leaf, seed, *self.config.first_values(name)))

        return jax.tree.map_with_path(draw, like)


def drawn(name: str, like: jax.ShapeDtypeStruct, seed: int, mean: float, spread: float) -> jax.Array:
    key = np.array([seed, zlib.crc32(name.encode())], np.uint32)
    return _draw(key, like.shape, like.sharding, mean, spread)


# One small program for each shape. The constructor under `jit` would compile each parameter's anew.
@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _draw(
    key: jax.Array, shape: tuple[int, ...], sharding: NamedSharding, mean: float, spread: float
) -> jax.Array:
    values = jnp.full(shape, mean, jnp.float32)
    if spread:
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        values += spread * jax.random.normal(key, shape, jnp.float32)
    return jax.lax.with_sharding_constraint(values, sharding)
