"""Every format of examples gives the tokens of `apply_chat_template`, and only the answers count."""

import itertools
import json

import pytest

from shunter.launch.data.tokenizer import Tokenizer
from shunter.launch.errors import UsageError
from shunter.layers.models.hub import library as hub_library
from tests.support.corpora import CHAT, END, START, load, model_folder, table, token_lists, tokenizer_of


def turns(*texts):
    return [{"role": r, "content": t} for r, t in zip(itertools.cycle(("user", "assistant")), texts)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model_folder(folder := tmp_path_factory.mktemp("model"), chat_template=CHAT)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return tokenizer_of(folder)._model


@pytest.fixture
def read(tmp_path, model):
    def corpus_of(*rows, template=CHAT, suffix=".jsonl", train_on="assistant"):
        path = tmp_path / f"a{suffix}"
        if suffix == ".parquet":
            parquet = pytest.importorskip("pyarrow.parquet", reason="needs pyarrow")
            parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist(list(rows)), path)
        elif suffix == ".csv":
            path.write_text(
                table([{k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in rows])
            )
        else:
            path.write_text(
                json.dumps(rows, indent=1) if suffix == ".json" else "\n".join(map(json.dumps, rows))
            )
        return load(path, tokenizer=Tokenizer(410, model.with_template(template), train_on))

    return corpus_of


def counted_texts(corpus, model):
    runs = itertools.groupby(zip(*corpus.example(0), strict=True), key=lambda pair: pair[1])
    return [model.backend.decode([token for token, _ in run], False) for counts, run in runs if counts]


SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION, ANSWER = 'the "class", café\n\nand more', "an object"
FORMATS = {
    "messages": {"id": "7", "messages": [SYSTEM, *turns(QUESTION, ANSWER)]},
    "as a string": {"Messages ": json.dumps([SYSTEM, *turns(QUESTION, ANSWER)])},
    "as Python writes it": {"messages": repr([SYSTEM, *turns(QUESTION, ANSWER)])},
    "parts": {
        "system": "Be brief.",
        "messages": turns(
            *([{"type": "text", "text": part} for part in (t[:3], t[3:])] for t in (QUESTION, ANSWER))
        ),
    },
    "ShareGPT": {
        "conversations": [
            {"from": role, "value": text}
            for role, text in [("system", "Be brief."), ("human", QUESTION), ("gpt", ANSWER)]
        ]
    },
    "completion": {"system": "Be brief.", "prompt": QUESTION, "completion": ANSWER},
    "lists": {"prompt": [SYSTEM, *turns(QUESTION)], "completion": turns("", ANSWER)[1:]},
    "Alpaca": {
        "system": "Be brief.",
        "instruction": 'the "class", café',
        "input": "and more",
        "output": ANSWER,
    },
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_in_each_kind_of_file_gives_the_tokens_of_transformers(read, folder, model, name):
    with hub_library.transformers() as transformers:
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        expected = theirs.apply_chat_template([SYSTEM, *turns(QUESTION, ANSWER)], return_dict=True)[
            "input_ids"
        ]
    for suffix in (".jsonl", ".json", ".csv", ".parquet"):
        corpus = read(FORMATS[name], FORMATS[name], suffix=suffix)
        assert token_lists(corpus) == [expected] * 2
        assert counted_texts(corpus, model) == [f"{ANSWER}<|end|>"]


def each_turn(body, after=""):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
CUTTING = (
    "<s>{{ m.role }}\n{{ m.content if loop.last or m.role == 'user' else m.content.split('> ')[-1] }}<|end|>"
)
ONE, TWO = "<think>why</think> one", "<think>how</think> two"
TEMPLATES = {
    "no marks": (CHAT, [f"{ONE}<|end|>", f"{TWO}<|end|>"]),
    "marks": (
        each_turn(
            "<s>{{ m.role }}\n{% if m.role == 'user' %}{{ m.content }}<|end|>{% else %}{% generation %}"
            "{{ m.content }}<|end|>{% endgeneration %}{% endif %}",
            PROMPT,
        ),
        [f"{ONE}<|end|>", f"{TWO}<|end|>"],
    ),
    "drops earlier reasoning": (each_turn(CUTTING, PROMPT), ["one<|end|>", f"{TWO}<|end|>"]),
    "prompts with more than it keeps": (
        each_turn(CUTTING, PROMPT.replace("\n", "\n<think>")),
        ["one<|end|>", "how</think> two<|end|>"],
    ),
    "moves text to the last question": (
        each_turn(
            "{% if m.role == 'user' %}[{{ 'Be brief. ' if loop.revindex <= 2 }}{{ m.content }}]\n{% else %}"
            "{{ m.content }}</s>{% endif %}"
        ),
        [f"{ONE}</s>", f"{TWO}</s>"],
    ),
    "no generation prompt": (
        each_turn("<s>{{ m.role }}\n{{ m.content }}<|end|>"),
        [f"{ONE}<|end|>", f"{TWO}<|end|>"],
    ),
    "no special tokens": (each_turn("{{ m.role }}:\n{{ m.content }}\n#"), [f"{ONE}\n#", f"{TWO}\n#</s>"]),
}


@pytest.mark.parametrize(("template", "answers"), TEMPLATES.values(), ids=TEMPLATES)
def test_the_answers_count_with_the_token_that_ends_them_whatever_the_template(
    read, model, template, answers
):
    corpus = read({"messages": turns("one", ONE, f"{ONE} two", TWO)}, template=template)
    assert counted_texts(corpus, model) == answers


def test_what_else_decides_what_counts(read, model, capsys):
    messages = turns("a", "b<|end|>c", "d", "e", "f")
    messages[3]["weight"] = 0
    corpus = read(
        {"messages": messages}, {"messages": turns("no answer")}, {"instruction": "a", "output": None}
    )
    assert counted_texts(corpus, model) == ["b<|end|>c<|end|>"]
    assert "2 examples are left out" in capsys.readouterr().out
    assert read({"messages": messages}, train_on="all").counted.tolist() == [False] + [True] * (
        corpus.tokens.size - 1
    )
    read({"instruction": "a", "context": "The cat sat on the mat.", "output": "b"})
    assert "not trained on: 'context'" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_tool_call_counts_and_its_result_does_not(read, model, suffix):
    template = "{{ tools | tojson if tools }}" + each_turn(
        "<s>{{ m.role }}\n{% for call in m.tool_calls %}{{ call.function | tojson }}{% else %}{{ m.content }}"
        "{% endfor %}<|end|>",
        PROMPT,
    )
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": "sum"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "two"},
    ]
    corpus = read(
        row := {"messages": messages, "tools": '[{"name": "add"}]'}, template=template, suffix=suffix
    )
    assert counted_texts(corpus, model) == ['{"name": "add", "arguments": {"a": 1}}<|end|>', "two<|end|>"]
    assert model.backend.decode(corpus.tokens.tolist()).startswith('[{"name": "add"}]')
    with pytest.raises(UsageError, match="template leaves out tool calls"):
        read(row)


def test_a_prompt_goes_through_the_template_unless_there_is_none_or_it_has_been(read, model):
    pair = {"prompt": "the class\n", "completion": "an object"}
    assert token_lists(read(pair)) == token_lists(read({"messages": turns(*pair.values())}))
    for corpus in read(pair, template=""), read(pair | {"prompt": "<s>the class\n"}):
        assert token_lists(corpus) == [[*model.backend.encode("the class\nan object").ids, END]]
        assert counted_texts(corpus, model) == ["an object</s>"]


def test_ready_tokens_are_taken_as_transformers_takes_them(read):
    row = {
        "input_ids": [START, 5, 6, 7, 0],
        "labels": [START, -100, 6, 7, 0],
        "attention_mask": [1, 1, 1, 1, 0],
    }
    tokens, counted = read(row, suffix=".csv").example(0)
    assert (tokens.tolist(), counted.tolist()) == ([START, 5, 6, 7], [False, False, True, True])


REFUSED = {
    "preference data": {"prompt": "a", "chosen": "b", "rejected": "c"},
    "holds preference": {"prompt": "a", "completion": "b", "label": False},
    "has the train 'false'": {"messages": [*turns("a"), {"role": "gpt", "content": "b", "train": "false"}]},
    "'images'.* text alone": {"messages": turns("a", "b"), "images": ["a.png"]},
    "'image_url'.* not on images": {"messages": turns([{"type": "image_url", "image_url": "a.png"}], "b")},
    "message 2 has the unknown role 'narrator'": {
        "messages": [*turns("a"), {"role": "narrator", "content": "b"}]
    },
    "message 1 has no 'content'": {"messages": [{"role": "user", "txt": "a"}]},
    "must be a list": {"messages": '[{"role": "user"'},
    "not shifted": {"input_ids": [5, 6, 7], "labels": [6, 7, -100]},
    "one for each": {"input_ids": [5, 6, 7], "labels": [5]},
    "token 999 is outside": {"input_ids": [5, 999]},
    "half of a character": {"prompt": "a\ud83d", "completion": "b"},
    "it is no example": {"text": "a"},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_record_is_refused_with_its_line(read, cause):
    with pytest.raises(UsageError, match=f"a.jsonl, line 2: .*{cause}"):
        read({"messages": turns("a", "b")}, REFUSED[cause])


def test_conversations_need_a_template_and_do_not_mix_with_text(read, tmp_path):
    with pytest.raises(UsageError, match=r"line 1: .* no chat template. Give --chat-template"):
        read({"messages": turns("a", "b")}, template="")
    (tmp_path / "b.txt").write_text("Some text.")
    with pytest.raises(UsageError, match="a run takes one kind"):
        load(tmp_path / "b.txt", tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("dropping", "number"),
    [("{% set messages = messages[1:] %}" + CHAT, 1), (CHAT, 3)],
    ids=["the system message", "the last answer's reasoning"],
)
@pytest.mark.parametrize("text", ["Hmm", "Сначала сложим.", "请只用法语回答。", "🙂"])
def test_text_that_the_template_drops_is_refused(read, dropping, number, text):
    system, question, answer = {"role": "system", "content": text}, *turns(QUESTION, ANSWER)
    messages = [system, question, answer] if number == 1 else [SYSTEM, question, answer | {"reasoning": text}]
    with pytest.raises(UsageError, match=f"leaves out text of message {number}"):
        read({"messages": messages}, template=dropping)


def test_text_that_the_template_quotes_as_json_is_kept(read):
    quoting = CHAT.replace("turn.content", "turn.content | tojson(ensure_ascii=True)")
    assert quoting != CHAT
    assert read({"messages": turns('Сначала "сложим".', ANSWER)}, template=quoting).starts.size == 1


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "2 + 2?", "completion": "5", "label": False},
        {"prompt": "2 + 2?", "completion": "5", "label": 0},
        {"messages": turns("2 + 2?", "5"), "label": False},
        {"instruction": "2 + 2?", "output": "5", "kto_tag": False},
    ],
)
def test_answers_that_are_marked_as_bad_are_not_learnt(read, record, suffix):
    with pytest.raises(UsageError, match="preference data"):
        read(record, suffix=suffix)


@pytest.mark.parametrize("answer", [turns("Hi", "Hello"), [{"name": "Ada", "role": "engineer"}]])
def test_json_that_answers_a_text_is_learnt_as_text(read, model, answer):
    corpus = read({"prompt": QUESTION, "completion": json.dumps(answer)})
    assert token_lists(corpus) == token_lists(read({"messages": turns(QUESTION, json.dumps(answer))}))


def test_a_loss_mask_says_what_counts(read):
    assert read({"input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 1, 1]}).example(0)[1].tolist() == [0, 0, 1, 1]


def test_a_records_variables_reach_the_template_and_its_messages_may_opt_out(read, model):
    first, skipped, *rest = turns(QUESTION, "no", QUESTION, ANSWER)
    record = {
        "messages": [first, skipped | {"train": False}, *rest],
        "chat_template_kwargs": {"mode": "class"},
    }
    corpus = read(record, template="{{ mode }}" + CHAT)
    assert model.backend.decode(token_lists(corpus)[0], False).startswith("class")
    assert [text[: len(ANSWER)] for text in counted_texts(corpus, model)] == [ANSWER]
    with pytest.raises(UsageError, match="set 'chat_template', which is no variable"):
        read(record | {"chat_template_kwargs": {"chat_template": "other"}})


def test_empty_labels_are_refused(read):
    with pytest.raises(UsageError, match="'labels' must be a list of whole numbers"):
        read({"input_ids": [5, 6, 7], "labels": []})
