"""A model's config.json, as people save it and as they break it."""

import dataclasses
import json
import random

import pytest

from shunter import LlamaConfig
from shunter.layers.models.hub import config as hub_config
from shunter.layers.models.hub import files as hub_files

SETTINGS = {
    "_name_or_path": "modèle",
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "vocab_size": 100,
    "rope_theta": 500000,
    "rope_scaling": None,
    "pad_token_id": 0,
    "eos_token_id": [7, 8],
}
EXPECTED = LlamaConfig(
    vocab_size=100, features=64, layers=2, heads=4, kv_heads=2, head_dim=16, hidden_features=96,
    tied=False, epsilon=1e-6, rope_theta=500000.0, eos_token_id=7, other_eos_token_ids=(8,),
    pad_token_id=0,
)  # fmt: skip
TEXT = json.dumps(SETTINGS, indent=1, ensure_ascii=False)
LLAMA_3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}


def read(folder, content, name="config.json"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return LlamaConfig.from_pretrained(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r\n\r\n"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, line_end):
    folder = tmp_path / "mon modèle"
    folder.mkdir()
    assert read(folder, f"\n{TEXT}\n".replace("\n", line_end).encode(encoding), "config.JSON") == EXPECTED


@pytest.mark.parametrize(
    "harmless",
    [
        {"use_sliding_window": False},
        {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 2},
        {"is_causal": True, "moe_intermediate_size": 8, "attention_out_bias": False},
        {"torch_dtype": "auto", "hidden_size": 64.0},
        {
            "use_cache": "true",
            "pretraining_tp": 1.0,
            "mlp_bias": 0,
            "id2label": ["a"],
        },
    ],
    ids=str,
)
def test_settings_that_change_nothing_are_accepted(tmp_path, harmless):
    assert read(tmp_path, json.dumps(SETTINGS | harmless)) == EXPECTED


@pytest.mark.parametrize("sizes", [{"hidden_size": 30, "head_dim": 16}, {"hidden_size": 66}], ids=str)
def test_the_heads_need_not_divide_the_features(tmp_path, sizes):
    config = read(tmp_path, json.dumps(SETTINGS | sizes))
    assert config == dataclasses.replace(EXPECTED, features=sizes["hidden_size"])


def test_both_spellings_of_the_rotary_settings_are_read(tmp_path):
    old = SETTINGS | {"rope_scaling": LLAMA_3 | {"rope_type": "llama3"}}
    new = {name: value for name, value in SETTINGS.items() if not name.startswith("rope")}
    new["rope_parameters"] = old["rope_scaling"] | {"rope_theta": 5e5}
    for settings in (old, new):
        assert read(tmp_path, json.dumps(settings)) == dataclasses.replace(
            EXPECTED, rope_scaling=(8, 1, 4, 64)
        )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('"rms_norm_esp": 1e-5', "no setting 'rms_norm_esp'. Did you mean 'rms_norm_eps'"),
        ('"Tie_Word_Embeddings": true', "Did you mean 'tie_word_embeddings'"),
        ('"rope_parameters": {"rope_typ": "llama3"}', "Did you mean 'rope_type'"),
        ('"hidden_size": 128', "hidden_size is given twice, as 64 and as 128"),
        ('"tie_word_embeddings": "false"', "must be true or false"),
        ('"head_dim": "16"', "head_dim must be a positive integer"),
        ('"rms_norm_eps": NaN', "rms_norm_eps must be a positive number"),
        ('"bos_token_id": "<s>"', "bos_token_id must be an integer"),
        ("'mlp_bias': False", "not valid JSON"),
        ('"attention_dropout": 0.1', "attention_dropout=0.1 is not supported. Set it to 0"),
        ('"hidden_act": "mish"', "hidden_act='mish' is not supported"),
        ('"sliding_window": 4096', "sliding_window=4096 is not supported"),
        ('"use_sliding_window": true, "sliding_window": 8', "sliding_window=8 is not supported"),
        ('"is_causal": false', "is_causal=False is not supported"),
        ('"transformers_weights": "other.safetensors"', "transformers_weights='other.safetensors' is not"),
        ('"rope_parameters": {"full_attention": {"rope_theta": 9}}', "must be one JSON object of settings"),
        ('"quantization_config": {"bits": 4}', "quantization_config is not supported"),
        ('"rope_parameters": {"rope_type": "dynamic"}', "rope_type='dynamic' is not supported"),
        ('"rope_parameters": {"rope_type": "llama3", "factor": 8}', "lacks low_freq_factor"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, line, message):
    number = TEXT.count("\n") + 1
    with pytest.raises(ValueError, match=rf"config\.json, line {number}: .*{message}"):
        read(tmp_path, f"{TEXT[:-2]},\n{line}\n}}".replace("\n", "\r\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252"), "line 2: it is not UTF-8 text"),
        (TEXT.replace("LlamaFor", "Qwen2For"), "line 3: the architecture Qwen2ForCausalLM"),
        (json.dumps(SETTINGS | {"num_key_value_heads": 3}), "must be a multiple of kv_heads"),
        ("", "line 1: it is not valid JSON"),
        ("[" * 100_000, "must hold a JSON object"),
    ],
    ids=["encoding", "architecture", "heads", "empty", "nested"],
)
def test_a_file_that_cannot_be_used_is_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        read(tmp_path, content)


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(hub_files.LARGEST + 1)
    with pytest.raises(ValueError, match="limit of 64 MiB"):
        LlamaConfig.from_pretrained(tmp_path)


def test_a_missing_folder_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(ValueError, match="There is no folder"):
        LlamaConfig.from_pretrained(str(tmp_path / "absent"))


def test_any_value_of_any_setting_is_read_or_refused_by_name(tmp_path):
    draw = random.Random(0)
    names = list(hub_config.write(EXPECTED, "float32"))
    values = [None, True, 0, -1, 2, 2.5, 1e400, 10**400, "", "x", [], [[]], ["x"], {}, {"type": []}]
    for _ in range(300):
        try:
            config = read(tmp_path, json.dumps(SETTINGS | {draw.choice(names): draw.choice(values)}))
        except ValueError as error:
            assert "config.json" in str(error) and "\n" not in str(error)
        else:
            assert read(tmp_path, json.dumps(hub_config.write(config, "float32"))) == config


@pytest.mark.parametrize(
    ("name", "published"),
    [("llama-1b", 1_235_814_400), ("llama-3b", 3_212_749_824), ("llama-8b", 8_030_261_248)],
)
def test_the_presets_have_the_published_sizes(name, published):
    assert LlamaConfig.preset(name).parameter_count == published
