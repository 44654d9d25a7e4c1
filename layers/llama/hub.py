"""Finds a Hugging Face model's files, in a folder or on the hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

CONFIG = ("config.json",)
TOKENIZER = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(source: str | os.PathLike[str], patterns: tuple[str, ...]) -> Path:
    """Returns `source` if it is a folder. Otherwise downloads the hub model's files that match."""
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

    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(patterns)))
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


def read_json(path: Path) -> dict[str, Any]:
    try:
        # From bytes, `json` works out the encoding: UTF-8, -16 or -32, with or without a byte order mark.
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(
            f"Cannot read {path}: {error.strerror}. Name a Hugging Face model folder."
        ) from error
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Mend it, or fetch it again.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object. Mend it, or fetch it again.")
    return content
