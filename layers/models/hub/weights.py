"""Reads and writes the model's parameters as Hugging Face safetensors."""

from __future__ import annotations

import contextlib
import functools
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from shunter.layers.models.hub import config as hub_config
from shunter.layers.models.hub import files as hub_files
from shunter.layers.models.hub import tokenizer as hub_tokenizer
from shunter.layers.models.hub.config import ModelConfig

_DRAFT = ".shunter-draft-"
_FILE_BYTES = 4 * 10**9  # Also the most that saving holds in host memory, but for one larger tensor.
_FLOATS = ("BF16", "F16", "F32", "F64")


class _Weight(NamedTuple):
    name: str  # In the checkpoint.
    parameter: nnx.Variable
    transposed: bool  # torch stores a kernel as [out, in].


def _weights(model: nnx.Module) -> Iterator[_Weight]:
    for path, parameter in nnx.iter_graph(model):
        if isinstance(parameter, nnx.Param):
            yield _named(".".join(map(str, path)), parameter)


def _named(path: str, parameter: nnx.Variable) -> _Weight:
    owner, _, leaf = path.rpartition(".")
    return _Weight(f"{'model.' * (owner != 'lm_head')}{owner}.weight", parameter, leaf == "kernel")


def _variables(model: nnx.Module) -> dict[str, Any]:
    """By every path that leads to one, so that a tied weight is there under each of its names."""
    found = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): variable
        for path, variable in found
        if not isinstance(variable, nnx.RngState | nnx.Intermediate | nnx.Cache)
    }


def _weights_to_save(model: nnx.Module, plain: nnx.Module) -> list[_Weight]:
    """`transformers` would drop a weight that it has no place for, and draw a missing one at random."""
    held, wanted = _variables(model), _variables(plain)
    problems = [f"it also has {path}" for path in held if path not in wanted]
    for path, like in wanted.items():
        if path not in held:
            problems.append(f"it lacks {path}")
        elif held[path].shape != like.shape:
            problems.append(f"{path} is {list(held[path].shape)}, and not {list(like.shape)}")
    if problems:
        raise ValueError(
            f"The model is not the Llama that its config describes: {problems[0]}. Merge added layers into "
            "the kernels and set model.config to match, or save it with shunter.Checkpoints."
        )
    return [_named(path, held[path]) for path in wanted]


def load(model: nnx.Module, config: ModelConfig, folder: Path, *, sharded: bool) -> None:
    """Fills an abstract model's parameters, after checking every name and shape.

    If `sharded`, each has a sharding already, and this process reads only its own shards.
    """
    weights = list(_weights(model))
    with contextlib.ExitStack() as stack:
        tensors = _open(folder, stack)
        _check(weights, tensors, folder, config.tied)
        for weight in weights:
            shape = weight.parameter.shape
            read = functools.partial(_read, tensors[weight.name], shape, weight.transposed)
            if sharded:
                value = jax.make_array_from_callback(shape, weight.parameter.get_value().sharding, read)
            else:
                value = jax.device_put(read((slice(None),) * len(shape)))
            weight.parameter.set_value(value)


def _open(folder: Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    """Returns each tensor of the checkpoint, unread, by name."""
    tensors = {}
    for file in hub_files.weight_files(folder):
        try:
            opened = stack.enter_context(safetensors.safe_open(folder / file, framework="numpy"))
        except (OSError, safetensors.SafetensorError) as error:
            raise ValueError(f"{folder / file} is missing or damaged ({error}). Fetch it again.") from error
        for name in opened.keys():  # noqa: SIM118 (it is not a mapping)
            # A checkpoint of the model without its head has no prefix.
            prefix = "" if name.startswith(("model.", "lm_head.")) else "model."
            tensors[prefix + name] = opened.get_slice(name)
    return tensors


def _check(weights: list[_Weight], tensors: dict[str, Any], folder: Path, tied: bool) -> None:
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    if tied and head in tensors:
        # A tied table may be stored under either name, or under both.
        stored = tensors.pop(head)
        if not _equal(tensors.setdefault(embedding, stored), stored):
            raise ValueError(
                f"{folder} has tie_word_embeddings=true, but {head} differs from {embedding}. "
                "Set it to false in config.json."
            )
    for weight in weights:
        if weight.name not in tensors:
            raise ValueError(
                f"{folder} lacks {weight.name}, which its config.json calls for. Fetch it again."
            )
        tensor = tensors[weight.name]
        wanted = list(weight.parameter.shape[:: -1 if weight.transposed else 1])
        if tensor.get_shape() != wanted:
            raise ValueError(
                f"{weight.name} in {folder} has shape {tensor.get_shape()}, and config.json calls for "
                f"{wanted}. Use the config.json that came with the weights."
            )
        if tensor.get_dtype() not in _FLOATS:
            raise ValueError(
                f"{weight.name} in {folder} is stored as {tensor.get_dtype()}, which is not supported. "
                "Choose a checkpoint that is not quantised."
            )
    known = {weight.name for weight in weights}
    # Old checkpoints store the RoPE frequencies, which follow from the config.
    if extra := sorted(name for name in tensors.keys() - known if not name.endswith("rotary_emb.inv_freq")):
        raise ValueError(
            f"{folder} holds {extra[0]}, for which its config.json has no place. "
            "Use the config.json that came with the weights."
        )


def _equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    rows, step = first.get_shape()[0], 4096
    blocks = (slice(start, min(start + step, rows)) for start in range(0, rows, step))
    return first.get_shape() == second.get_shape() and all(
        np.array_equal(first[b], second[b]) for b in blocks
    )


def _read(tensor: Any, shape: tuple[int, ...], transposed: bool, index: Any) -> np.ndarray:
    index = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True))
    return np.ascontiguousarray(tensor[index[::-1]].T if transposed else tensor[index], np.float32)


def save(
    model: nnx.Module, plain: nnx.Module, config: ModelConfig, folder: Path, tokenizer: Path | None
) -> None:
    """`plain` is the model as its config makes it, and may be abstract."""
    if folder.exists() and (
        not folder.is_dir() or any(not path.name.startswith(_DRAFT) for path in folder.iterdir())
    ):
        raise ValueError(f"{folder} already exists, and is not an empty folder. Remove it, or name another.")
    weights = _weights_to_save(model, plain)
    if not all(weight.parameter.get_value().is_fully_addressable for weight in weights):
        raise ValueError("The model is spread over several processes. Restore it in one, and save it there.")
    settings = hub_config.write(config, weights[0].parameter.dtype.name)
    with _drafted(folder.resolve()) as draft:
        if tokenizer is not None:
            settings |= hub_tokenizer.export(tokenizer, config, draft)
        _write_json(draft / "config.json", settings)
        _write_weights(weights, draft)


@contextlib.contextmanager
def _drafted(folder: Path) -> Iterator[Path]:
    """Gives a folder to write in, whose files move to `folder` once all are whole, and config.json last.

    The draft itself is not renamed: a folder that exists would lose its mode, and may be a mount point.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        dir=folder if folder.exists() else folder.parent, prefix=_DRAFT
    ) as draft:
        yield Path(draft)
        folder.mkdir(exist_ok=True)
        files = sorted(Path(draft).rglob("*"), key=lambda path: (path.name == "config.json", path))
        for path in files:
            target = folder / path.relative_to(draft)
            target.mkdir() if path.is_dir() else path.rename(target)


def _write_weights(weights: list[_Weight], folder: Path) -> None:
    groups: list[list[_Weight]] = []
    for weight in weights:
        if not groups or _bytes([*groups[-1], weight]) > _FILE_BYTES:
            groups.append([])
        groups[-1].append(weight)
    homes: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        file = hub_files.SINGLE if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
        tensors = {weight.name: _as_stored(weight) for weight in group}
        safetensors.numpy.save_file(tensors, folder / file, metadata={"format": "pt"})
        # safetensors makes a file that only its owner can read.
        shutil.copymode(folder / "config.json", folder / file)
        homes |= dict.fromkeys(tensors, file)
    if len(groups) > 1:
        _write_json(
            folder / hub_files.INDEX, {"metadata": {"total_size": _bytes(weights)}, "weight_map": homes}
        )


def _as_stored(weight: _Weight) -> np.ndarray:
    value = weight.parameter.get_value()
    # Through a temporary: an array keeps the host copy that NumPy asks it for.
    return np.ascontiguousarray(value.T if weight.transposed else value.copy())


def _bytes(weights: list[_Weight]) -> int:
    return sum(weight.parameter.get_value().nbytes for weight in weights)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
