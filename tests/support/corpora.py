"""What the tests of the data pipeline share."""

import csv
import dataclasses
import io
import json
import random
from pydoc_data.topics import topics

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import shunter
from shunter.launch.console import Console
from shunter.launch.data import corpus
from shunter.launch.data.tokenizer import Tokenizer

START, END, TURN, PAD = 0, 1, 400, 401
CHATML = "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}<|end|>{{ '\\n' }}{% endfor %}"
CHAT = CHATML + "{% if add_generation_prompt %}<s>assistant\n{% endif %}"

# Line separators that are no line ends, a character outside the basic plane, and what JSON must escape.
_WORDS = [
    "the",
    "train",
    "café",
    "Зуга",
    "卷铬",
    "👩‍🔬",
    "a\u2028b",
    "x\x85y",
    '"q"',
    "b\\s",
    "\t",
    "\n",
    "\n\n",
    "7",
]


def random_text(seed, words):
    return " ".join(["start", *random.Random(seed).choices(_WORDS, k=words), "end"])


def json_lines(documents, field="text"):
    return "".join(json.dumps({field: document}, ensure_ascii=False) + "\n" for document in documents)


def table(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def load(*paths, tokenizer=None, field=None, **options):
    return corpus.load(
        [str(path) for path in paths], tokenizer or Tokenizer(256), field, Console(), **options
    )


def tokenizer_of(folder, vocab_size=410, **token_ids):
    config = dataclasses.replace(shunter.LlamaConfig.preset("tiny"), vocab_size=vocab_size, **token_ids)
    return Tokenizer(vocab_size, config.load_tokenizer(folder))


def token_lists(loaded):
    return [part.tolist() for part in np.split(np.asarray(loaded.tokens), loaded.starts[1:])]


def texts(*paths, **options):
    return [bytes(tokens).decode() for tokens in token_lists(load(*paths, **options))]


def trained_tokenizer(folder, style="bytes", size=400):
    """As Llama 3's is built, or, with marks for spaces, as Llama 2's."""
    library = tokenizers.Tokenizer(models.BPE())
    if style == "bytes":
        library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        library.decoder = decoders.ByteLevel()
    else:
        library.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=["<s>", "</s>"], show_progress=False)
    library.train_from_iterator([topics["specialnames"], random_text(0, 500)], trainer)
    if style != "bytes":
        library.pre_tokenizer = None
        library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    library.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    folder.mkdir(exist_ok=True)
    library.enable_truncation(8)  # As a tokenizer that was saved after use may have.
    library.save(str(folder / "tokenizer.json"))
    library.no_truncation()
    return library


def model_folder(folder, **settings):
    """A model without weights. Its tokenizer has `TURN` and `PAD` in tokenizer_config.json alone."""
    library = trained_tokenizer(folder)
    added = {TURN: "<|end|>", PAD: "<pad>"}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "added_tokens_decoder": {token: {"content": text, "special": True} for token, text in added.items()},
    } | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 410}))
    return library
