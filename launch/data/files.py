"""Which files `--data` names, what kind each is, and how to open it."""

import contextlib
import fnmatch
import glob
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from shunter.launch.errors import UsageError

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".npy": "npy",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_ERROR_PAGES = (b"<!doctype html", b"<html", b"<?xml")
_ABOUT_THE_FOLDER = ("readme", "license", "licence", "dataset_info", "dataset_infos")
# What `datasets`, `transformers`, Orbax and our launcher write beside data or a model.
_BOOKKEEPING = re.compile(
    r"(state|config|dataset_dict|tokenizer|(tokenizer|generation|adapter)_config|special_tokens_map|added_tokens"
    r"|vocab|.*\.index)\.json|merges\.txt|dummy_data\.zip|commit_success\.txt|rank-\d+\.log"
)
_OF_A_RUN = ("run.json", "lock", "metrics.jsonl", "checkpoints", "tensorboard", "tokenizer")
_SIGNATURES = {b"PAR1\x15": "parquet", b"\x93NUMPY": "npy"}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, or an Office or .npz file",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ\x00": "compressed with xz",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
    b"version https://git-lfs": "a Git LFS pointer, and its content was never fetched",
}


def suffix(path: Path) -> str:
    """The extension in lower case, less that of the compression."""
    plain = path.with_suffix("") if is_named_compressed(path) else path
    return plain.suffix.lower()


def is_named_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSED


def kind(path: Path, head: bytes) -> str:
    """A value of `KINDS`, for a file whose content starts with `head`."""
    for signature, name in _SIGNATURES.items():
        if head.startswith(signature):
            return name
    for signature, what in _OTHER_FORMATS.items():
        if head.startswith(signature):
            raise UsageError(
                f"{path} is {what}. Give text, JSON, CSV, Parquet or .npy; gzip and zstd are read."
            )
    looks_like_json = re.match(rb'[\xef\xbb\xbf\xff\xfe]*\s*\{\s*"', head.replace(b"\0", b""))
    if looks_like_json and ".jsonl.txt" in path.name.lower():  # As Notepad and some browsers save it.
        return "json"
    return KINDS.get(suffix(path), "json" if looks_like_json else "text")


def is_of_a_run(path: Path) -> bool:
    """Whether the trainer wrote this file or folder."""
    return path.name.removesuffix(".partial") in _OF_A_RUN and path.with_name("run.json").is_file()


def _is_bookkeeping(path: Path) -> bool:
    name = path.name.lower()
    # Spark and Hadoop start theirs with an underscore, and pyarrow leaves those out.
    about = name.split(".")[0] in _ABOUT_THE_FOLDER and not path.is_dir()
    return name.startswith("_") or about or bool(_BOOKKEEPING.fullmatch(name)) or is_of_a_run(path)


def find(
    patterns: Sequence[str], say: Callable[[str], None], unwanted: Callable[[Path], bool] = _is_bookkeeping
) -> list[Path]:
    """Returns the files in the order named, each once. Those of a folder or a glob are sorted.

    An `unwanted` file or folder is left out, unless a pattern spells out its name.
    """
    found: dict[Path, Path] = {}
    repeated: list[Path] = []
    for pattern in patterns:
        for path in _matches(pattern, say, unwanted):
            for file in _inside(path, say, unwanted) if path.is_dir() else [path]:
                if not file.is_file():
                    raise UsageError(
                        f"--data {file} is a pipe, a device or a broken link. Write the data to a file first."
                    )
                if file.resolve() in found:
                    repeated.append(file)
                found.setdefault(file.resolve(), file)
    if repeated:
        say(f"data: named more than once, and read once: {_few(repeated)}")
    return list(found.values())


def _matches(pattern: str, say: Callable[[str], None], unwanted: Callable[[Path], bool]) -> list[Path]:
    expanded = os.path.expanduser(pattern)
    # A name that exists is never a glob: brackets are common in real names.
    if os.path.lexists(expanded):
        return [Path(expanded)]
    if matches := sorted(glob.glob(expanded, recursive=True)):
        # Such a glob has matched the files in each folder too.
        reaches_every_file = Path(expanded).name == "**" or Path(expanded).parts[-2:] == ("**", "*")
        if reaches_every_file and not expanded.endswith("/"):
            matches = [match for match in matches if not os.path.isdir(match)] or matches
        spelled = [part for part in Path(expanded).parts if part[0] not in "*?["]

        def is_left_out(path: Path) -> bool:
            return any(
                unwanted(step) and not any(fnmatch.fnmatchcase(step.name, part) for part in spelled)
                for step in (path, *path.parents)
            )

        left = {path for path in map(Path, matches) if is_left_out(path)}
        if len(left) == len(matches):
            raise UsageError(
                f"--data {pattern} matches only {_few(left)}, which is not data. Name it singly."
            )
        if left:
            say(f"data: left out {len(left)} of the matches of {pattern}, as not data: {_few(left)}")
        return [path for path in map(Path, matches) if path not in left]
    problem = "matches no file" if set(pattern) & set("*?[") else "does not exist"
    raise UsageError(
        f"--data {pattern} {problem}. Give a file, a folder or a glob; the folder is {Path.cwd()}."
    )


def _inside(folder: Path, say: Callable[[str], None], unwanted: Callable[[Path], bool]) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"Cannot list {error.filename}: {error.strerror}. Mend it, or name the files.")

    taken: list[Path] = []
    left: list[Path] = []
    seen: set[Path] = set()
    for parent, folders, names in folder.walk(on_error=refuse, follow_symlinks=True):
        if parent.resolve() in seen:  # A link that leads back up.
            folders.clear()
            continue
        seen.add(parent.resolve())
        visible = [parent / name for name in sorted(folders) if not name.startswith(".")]
        left += filter(unwanted, visible)
        folders[:] = [path.name for path in visible if not unwanted(path)]
        for path in (parent / name for name in names if not name.startswith(".")):
            is_data = suffix(path) in KINDS and path.name.lower().split(".")[0] not in _ABOUT_THE_FOLDER
            (taken if is_data and not unwanted(path) else left).append(path)
    # Beside other data, a table is more often a list of the files than more of them.
    if any(KINDS[suffix(path)] != "csv" for path in taken):
        left += [path for path in taken if KINDS[suffix(path)] == "csv"]
        taken = [path for path in taken if KINDS[suffix(path)] != "csv"]
    if not taken:
        raise UsageError(
            f"--data {folder} holds no {', '.join(KINDS)} file. Name other text files singly, or by a glob."
        )
    if left:
        say(f"data: left out {len(left)} of the files in {folder}, as not data: {_few(left)}")
    return sorted(taken)


def _few(paths: Collection[Path]) -> str:
    return ", ".join([path.name for path in sorted(paths)[:5]] + ["..."] * (len(paths) > 5))


class _Zstd(io.RawIOBase):
    """Reads zstd frames. The library's own reader takes a truncated file for a shorter one."""

    def __init__(self, source: IO[bytes]) -> None:
        try:
            import zstandard  # Here, so that the trainer starts in a GPU image that lacks it.
        except ImportError:
            raise UsageError(f"{source.name} is zstd, which needs: pip install zstandard.") from None
        self._source = source
        # The largest window takes the files of `zstd --long=31`, in which big corpora are published.
        self._library, self._damage = zstandard.ZstdDecompressor(max_window_size=1 << 31), zstandard.ZstdError
        self._frame: Any = None
        self._input = b""
        self._output = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            # Small reads bound the memory, since a frame's output comes all at once.
            compressed, self._input = self._input or self._source.read(4096), b""
            if not compressed:
                if self._frame is not None:
                    raise EOFError("it ends in the middle of a frame")
                return 0
            self._frame = self._frame or self._library.decompressobj()
            try:
                self._output = memoryview(self._frame.decompress(compressed))
            except self._damage as error:
                raise zlib.error(error) from error
            if self._frame.eof:
                self._input, self._frame = self._frame.unused_data, None
        count = min(len(buffer), len(self._output))
        buffer[:count], self._output = self._output[:count], self._output[count:]
        return count


@contextlib.contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Turns what goes wrong in reading `path` into a message that names it."""
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from None
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror or error}. Mend it, or leave it out."
        ) from None


def decompressed(file: io.BufferedReader) -> Any:
    """Returns a stream that can peek: the file, through gzip or zstd if its first bytes say so."""
    magic = file.peek(4)[:4]
    if magic[:2] == b"\x1f\x8b":
        return gzip.GzipFile(fileobj=file)
    if magic in (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"):  # pzstd starts with a skippable frame.
        return io.BufferedReader(_Zstd(file))
    # Otherwise it may be good: a browser unpacks some files, and keeps their names.
    start = file.peek(64).lstrip().lower()
    if is_named_compressed(Path(file.name)) and (not magic or start.startswith(_ERROR_PAGES)):
        found = "a web page" if magic else "empty"
        raise UsageError(f"{file.name} should be compressed, and is {found}. Download it again.")
    return file
