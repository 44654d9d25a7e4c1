"""A model's tokenizer, chat templates and end tokens, as `transformers` reads them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shunter.layers.models.hub import files as hub_files
from shunter.layers.models.hub import library as hub_library

_GENERATION, _SETTINGS = "generation_config.json", "tokenizer_config.json"
_SAMPLE = (
    " It's  DON'T\tfooBar(x):\r\n\n    return 1234567.5 + __a/b  # café e\u0301 \ufb01 Зуг 你好。👩‍🔬 \n"
)


class _File(NamedTuple):
    content: bytes
    mode: int


@dataclasses.dataclass(frozen=True)
class HubTokenizer:
    """What `DecoderConfig.load_tokenizer` returns.

    Attributes:
        backend: The `tokenizers.Tokenizer` that `transformers` builds from all of the files.
        end_tokens: The tokens at which generation stops. The first is the one to end a document with.
    """

    backend: Any
    end_tokens: tuple[int, ...]
    start_token: int | None
    pad_tokens: tuple[int, ...]  # The tokenizer's and the config's, which may differ.
    template: str | None  # The default chat template.
    reader: str  # The class and version that read the files, since the tokens can depend on them.
    _wrapper: Any
    _files: dict[str, _File]
    _corrections: dict[str, Any]  # To tokenizer_config.json, without which `AutoTokenizer` misreads text.

    @property
    def names(self) -> list[str]:
        """Of the files."""
        return list(self._files)

    @property
    def digest(self) -> str:
        """Of the files."""
        parts = [[name, hashlib.sha256(file.content).hexdigest()] for name, file in self._files.items()]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def read(self, name: str) -> str:
        """The text of one of the files."""
        return self._files[name].content.decode()

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """A conversation as text, through `apply_chat_template`."""
        with self.renderer() as render:
            return render(messages, **options)

    @contextlib.contextmanager
    def renderer(self) -> Iterator[Callable[..., str]]:
        """Gives a `render` that is far quicker to call many times."""

        def render(messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
            # Some models have a template of their own for tools.
            options = {"chat_template": None if options.get("tools") else self.template} | options
            try:
                return self._wrapper.apply_chat_template(messages, tokenize=False, **options)
            except Exception as error:
                raise ValueError(f"The model's chat template fails ({hub_library.cause(error)}).") from None

        with hub_library.transformers():
            yield render

    def with_template(self, template: str) -> HubTokenizer:
        """With `template` in place of all its chat templates, in its files too."""
        files = {name: file for name, file in self._files.items() if "chat_template" not in name}
        files["chat_template.jinja"] = files["tokenizer.json"]._replace(content=template.encode())
        if "chat_template" in json.loads(_settings(files).content):
            files[_SETTINGS] = _edited(files[_SETTINGS], chat_template=template)
        wrapper = copy.copy(self._wrapper)
        wrapper.chat_template = template
        return dataclasses.replace(self, template=template, _wrapper=wrapper, _files=files)

    def stopping_at(self, tokens: Sequence[int]) -> HubTokenizer:
        """With files that make generation stop at `tokens` too."""
        if (ends := tuple(dict.fromkeys((*self.end_tokens, *tokens)))) == self.end_tokens:
            return self
        generation = self._files.get(_GENERATION, self._files["tokenizer.json"]._replace(content=b"{}"))
        files = self._files | {_GENERATION: _edited(generation, eos_token_id=list(ends))}
        return dataclasses.replace(self, end_tokens=ends, _files=files)

    def save(self, folder: Path) -> None:
        """Copies into `folder` those of the files that it lacks."""
        _write({name: file for name, file in self._files.items() if not (folder / name).exists()}, folder)


def load(source: str | os.PathLike[str], config: Any) -> HubTokenizer:
    folder = hub_files.locate(source, hub_files.CONFIG + hub_files.TOKENIZER)
    files = _read(folder)
    if "tokenizer.json" not in files:
        raise ValueError(
            f"{source} has no tokenizer.json. Write one with transformers: "
            "AutoTokenizer.from_pretrained(model).save_pretrained(folder)."
        )
    with hub_library.transformers() as library, tempfile.TemporaryDirectory() as clean:
        _write(files, Path(clean))
        try:
            wrapper, corrections = _as_its_file_says(library, clean, config.family)
            backend = wrapper.backend_tokenizer
        except Exception as error:
            raise ValueError(
                f"{folder / 'tokenizer.json'} is not a tokenizer that transformers can load, with the files "
                f"beside it ({hub_library.cause(error)}). Copy or download them again."
            ) from None
        # A tokenizer that was saved after use keeps these settings, and would cut documents short.
        backend.no_truncation()
        backend.no_padding()
        template = wrapper.chat_template
        if isinstance(template, dict):
            template = template.get("default", next(iter(template.values()), None))
        return HubTokenizer(
            backend,
            _end_tokens(config, wrapper, _generation(files)),
            wrapper.bos_token_id,
            tuple(pad for pad in (wrapper.pad_token_id, config.pad_token_id) if pad is not None),
            template,
            f"{type(wrapper).__name__} of transformers {library.__version__}",
            wrapper,
            files,
            corrections,
        )


def _as_its_file_says(library: Any, folder: str, family: str) -> tuple[Any, dict[str, Any]]:
    """Version 5 takes only the vocabulary from tokenizer.json, and the rest from the class that is named.

    Llama's class beside a byte-level vocabulary, as DeepSeek has it, then drops all white space.
    """
    options = {"trust_remote_code": False, "local_files_only": True}
    named = library.AutoTokenizer.from_pretrained(folder, config=library.CONFIG_MAPPING[family](), **options)
    if type(named) is library.PreTrainedTokenizerFast:
        return named, {}
    plain = library.PreTrainedTokenizerFast.from_pretrained(folder, **options)
    if _splits_alike(named, plain):
        # The class still knows the special tokens, but no sample shows that it is right on every text.
        for part in ("normalizer", "pre_tokenizer", "model"):
            setattr(named.backend_tokenizer, part, getattr(plain.backend_tokenizer, part))
        return named, {}
    defaults = {
        role: token
        for role in ("bos_token", "eos_token", "pad_token", "unk_token")
        if not getattr(plain, role) and (token := getattr(named, role)) in plain.get_added_vocab()
    }
    plain.add_special_tokens(defaults)
    return plain, defaults | {"tokenizer_class": "PreTrainedTokenizerFast"}


def _splits_alike(named: Any, plain: Any) -> bool:
    text = _SAMPLE + "".join(f"{token}word " for token in list(plain.get_added_vocab())[:1])
    try:
        return named.tokenize(text) == plain.tokenize(text)
    except Exception:  # `tokenizers` raises no narrower class, as for an unknown token that is not there.
        return False


def export(source: Path, config: Any, folder: Path) -> dict[str, Any]:
    """Copies the tokenizer, so that generation stops where documents ended. Returns the config's changes."""
    files = _read(source)
    if not files:
        raise ValueError(f"{source} holds no tokenizer. Name a folder with a tokenizer.json.")
    changes: dict[str, Any] = {}
    tokenizer = load(source, config) if "tokenizer.json" in files else None
    if tokenizer and tokenizer._corrections:
        files[_SETTINGS] = _edited(_settings(files), **tokenizer._corrections)
    if tokenizer and (ends := tokenizer.end_tokens):
        if ends[0] not in (configured := (config.eos_token_id, *config.other_eos_token_ids)):
            # The model may have learnt to end with one of those too.
            special = tokenizer.backend.get_added_tokens_decoder()
            stops = [*ends, *(end for end in configured if end in special and end not in ends)]
            changes["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        generation = _generation(files)
        if _GENERATION in files and ends[0] not in _listed(generation.get("eos_token_id")):
            files[_GENERATION] = _edited(files[_GENERATION], eos_token_id=list(ends))
    _write(files, folder)
    return changes


def _end_tokens(config: Any, wrapper: Any, generation: dict[str, Any]) -> tuple[int, ...]:
    """Three files name end tokens, and tools that change one often leave the others stale."""
    configured = _listed([config.eos_token_id, *config.other_eos_token_ids])
    stops, own = _listed(generation.get("eos_token_id")), wrapper.eos_token_id
    configured, stops = (
        [end for end in ends if 0 <= end < config.vocab_size] for ends in (configured, stops)
    )
    if own is not None and own < config.vocab_size:
        stops = stops or (configured if own in configured else [])
        # A piece of a word is no end token, whichever file says so.
        stops = [end for end in stops if end in wrapper.added_tokens_decoder or end == own] or [own]
    stops = stops or configured
    return tuple(dict.fromkeys(end for end in (*configured[:1], own, *stops) if end in stops))


def _listed(ids: Any) -> list[int]:
    return [one for one in (ids if isinstance(ids, list) else [ids]) if isinstance(one, int)]


def _generation(files: dict[str, _File]) -> dict[str, Any]:
    return json.loads(files[_GENERATION].content) if _GENERATION in files else {}


def _settings(files: dict[str, _File]) -> _File:
    return files.get(_SETTINGS, _File(b"{}", next(iter(files.values())).mode))


def _edited(file: _File, **settings: Any) -> _File:
    return file._replace(content=json.dumps(json.loads(file.content) | settings, indent=2).encode())


def _read(folder: Path) -> dict[str, _File]:
    """The tokenizer's files by name. Text is in UTF-8 with no byte-order mark, as `transformers` needs it."""
    files = {}
    for path in sorted(path for pattern in hub_files.TOKENIZER for path in folder.glob(pattern)):
        if path.suffix == ".model":
            content = path.read_bytes()
        else:
            content = (text := hub_files.read_text(path, math.inf)).encode()
            if path.suffix == ".json":
                hub_files.parse(path, text)
        files[path.relative_to(folder).as_posix()] = _File(content, path.stat().st_mode)
    # Old checkpoints name the class in config.json, which does not travel with these files.
    if files and (config := hub_files.file_in(folder, "config.json")).exists():
        name = hub_files.parse(config, hub_files.read_text(config)).get("tokenizer_class")
        if name and "tokenizer_class" not in json.loads((settings := _settings(files)).content):
            files[_SETTINGS] = _edited(settings, tokenizer_class=name)
    return files


def _write(files: dict[str, _File], folder: Path) -> None:
    for name, file in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch(file.mode & 0o066 | 0o600)  # No more readable than its source.
        path.write_bytes(file.content)
