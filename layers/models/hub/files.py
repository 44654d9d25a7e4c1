"""Finds and reads a Hugging Face model's files, in a folder or on the hub."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Any

CONFIG = ("config.json",)
TOKENIZER = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.*.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
SINGLE, INDEX = WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
LARGEST = 64 << 20  # Bytes. The index of a checkpoint with a hundred thousand tensors has ten million.

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(source: str | os.PathLike[str], patterns: tuple[str, ...]) -> Path:
    """Returns `source` if it is a folder. Otherwise downloads the hub model's files that match.

    With the index of a checkpoint come the shards that it names.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise ValueError(f"{folder} is a file. Name the folder that holds config.json and the weights.")
    # A mistyped path must not become a request to the hub.
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise ValueError(
            f"There is no folder {folder}. Name a model's folder, or a hub id such as owner/name."
        )
    folder = _download(source, patterns)
    if INDEX in patterns and (folder / INDEX).exists():
        # The folder is named after its commit, so the shards are of the same one as the index.
        _download(source, tuple(map(glob.escape, weight_files(folder))), revision=folder.name)
    return folder


def _download(source: str, patterns: tuple[str, ...], revision: str | None = None) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(
            huggingface_hub.snapshot_download(source, revision=revision, allow_patterns=list(patterns))
        )
    except errors.GatedRepoError as error:
        raise ValueError(
            f"{source} is gated. Accept its licence on the Hugging Face hub, then run `hf auth login`."
        ) from error
    except Exception as error:  # The hub client lets through the errors of whichever HTTP library it uses.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"{source} is not a folder, and could not be fetched from the Hugging Face hub ({cause}). "
            "Check the name and the connection."
        ) from error


def file_in(folder: Path, name: str) -> Path:
    """The path of the file `name`, which may have been saved with capitals in its name."""
    if (folder / name).exists():
        return folder / name
    found = sorted(path for path in folder.iterdir() if path.name.lower() == name)
    if len(found) > 1:
        raise ValueError(f"{folder} holds both {found[0].name} and {found[1].name}. Remove one.")
    return found[0] if found else folder / name


def weight_files(folder: Path) -> list[str]:
    """The names of the checkpoint's safetensors files."""
    if (single := file_in(folder, SINGLE)).exists():
        return [single.name]
    if not (index := file_in(folder, INDEX)).exists():
        raise ValueError(
            f"{folder} has neither {SINGLE} nor {INDEX}. Only safetensors are read: convert other "
            "formats by loading them in `transformers` and calling save_pretrained."
        )
    homes = parse(index, read_text(index)).get("weight_map")
    if not homes or not isinstance(homes, dict):
        raise ValueError(f"{index} has no weight_map. Fetch it again.")
    names = sorted(set(map(str, homes.values())))
    if outside := [name for name in names if Path(name).name != name]:
        raise ValueError(f"{index} names {outside[0]!r}, which is outside its folder. Fetch it again.")
    return names


def read_text(path: Path, largest: float = LARGEST) -> str:
    """The text of a file in UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        if path.stat().st_size > largest:
            raise ValueError(f"{path} is larger than the limit of {largest / 2**20:g} MiB. Fetch it again.")
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Name a Hugging Face model folder.") from None
    except UnicodeDecodeError as error:
        line = line_after(error.object[: error.start].decode(error.encoding, "replace"))
        raise ValueError(
            f"{path}, line {line}: it is not {error.encoding.upper()} text. Save the file as UTF-8."
        ) from None


def parse(path: Path, text: str, **options: Any) -> dict[str, Any]:
    """The JSON object in `text`, the content of `path`."""
    try:
        content = json.loads(text, **options)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {line_after(text[: error.pos])}: it is not valid JSON ({error.msg}). "
            "Mend it, or fetch it again."
        ) from None
    except RecursionError:
        content = None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object of settings. Mend it, or fetch it again.")
    return content


def line_after(text: str) -> int:
    return len(re.findall("\r\n?|\n", text)) + 1
