"""Finds a Hugging Face model's files, in a folder or on the hub."""

import os
import re
from pathlib import Path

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


def file_in(folder: Path, name: str) -> Path:
    """The path of the file `name`, which may have been saved with capitals in its name."""
    if (folder / name).exists():
        return folder / name
    found = sorted(path for path in folder.iterdir() if path.name.lower() == name)
    if len(found) > 1:
        raise ValueError(f"{folder} holds both {found[0].name} and {found[1].name}. Remove one.")
    return found[0] if found else folder / name
