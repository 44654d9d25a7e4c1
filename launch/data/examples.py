"""The formats of fine-tuning data, which are told apart by their fields."""

import ast
import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

from shunter.launch.errors import UsageError

type Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_CHATS = ("messages", "conversations", "conversation")
_VERDICTS = ("label", "kto_tag")  # Whether the answer is a good one.
_SWITCHES = ("weight", "train", "loss")  # Whether a message counts.
_MASKS = ("attention_mask", "completion_mask", "assistant_masks", "loss_mask")
_VARIABLES = "chat_template_kwargs"
_IGNORED = -100


@dataclasses.dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # As `transformers` takes them.
    tools: list[Any] | None
    answers: list[int]  # Which of the messages count.
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For the chat template.


@dataclasses.dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclasses.dataclass(frozen=True)
class Tokens:
    ids: list[int]
    counted: list[bool]


@dataclasses.dataclass(frozen=True)
class Example:
    where: str
    content: Conversation | Completion | Tokens


class _Bad(Exception):
    """Something is wrong with a record. `read` adds where it is."""


def format_of(where: str, record: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The fields that make `record` an example, or None if it is a document of text."""
    filled = {name.strip().lower(): value for name, value in record.items() if not _is_empty(value)}
    names = {name.strip().lower() for name in record}
    if {"chosen", "rejected"} <= {*filled}:
        raise UsageError(
            f"{where}: it holds preference data, and shunter does no preference tuning. To train on the "
            "better answers, write them as 'prompt' and 'completion'."
        )
    formats = [
        *((name,) for name in _CHATS),
        ("input_ids", "labels"),
        ("prompt", "completion"),
        ("instruction", "output"),
        *[("input_ids",)] * ("text" not in names),
    ]
    # A table that joins several formats has the columns of all.
    found = next((each for known in (filled, names) for each in formats if {*each} <= {*known}), None)
    if found and found[0] in _CHATS and "text" in filled:  # It may only be a conversation's id or size.
        found = found if str(filled.get(found[0])).lstrip().startswith(("[", "{")) else None
    if found and (media := next((name for name in _MEDIA if name in filled), None)):
        raise UsageError(
            f"{where}: it has {media!r}, and shunter trains on text alone, not on images or sound."
        )
    for name in _VERDICTS if found else ():
        if str(filled.get(name)).strip().lower() in ("true", "false", "0", "1", "0.0", "1.0"):
            raise UsageError(
                f"{where}: it holds preference data, whose {name!r} marks an answer as good or bad, and "
                "shunter does no preference tuning. Keep the answers to train on, and drop that field."
            )
    return found


def read(where: str, record: Mapping[str, Any], fields: tuple[str, ...]) -> Example:
    """`fields` are from `format_of`."""
    kept: list[Any] = [[]] * (
        fields[0] == "input_ids"
    )  # Empty labels are not absent ones, which count every token.
    record = {name.strip().lower(): x for name, x in record.items() if x in kept or not _is_empty(x)}
    try:
        return Example(where, _READERS.get(fields[0], _chat)(record))
    except _Bad as error:
        raise UsageError(f"{where}: {error}") from None


def _is_empty(value: Any) -> bool:
    return value is None or value == "" or value == []


def _chat(record: dict[str, Any]) -> Conversation:
    name = next((name for name in _CHATS if name in record), _CHATS[0])
    return _conversation(record, _list(record, name))


def _completion(record: dict[str, Any]) -> Conversation | Completion:
    prompt, completion = _maybe_messages(record.get("prompt", "")), record.get("completion", "")
    if isinstance(prompt, list):  # The answer to a text is a text, even if it looks like messages.
        completion = _maybe_messages(completion)
    if (
        isinstance(prompt, list)
        or isinstance(completion, list)
        or {"system", "tools", _VARIABLES} & {*record}
    ):
        asked, answered = (
            part if isinstance(part, list) else [{"role": role, "content": part}]
            for role, part in (("user", prompt), ("assistant", completion))
        )
        return _conversation(record, asked + answered, last=len(answered))
    return Completion(_text(prompt, "'prompt'"), _text(completion, "'completion'"))


def _alpaca(record: dict[str, Any]) -> Conversation:
    question = [_text(record[name], repr(name)) for name in ("instruction", "input") if name in record]
    pairs = [*_list(record, "history"), ["\n\n".join(question), _text(record.get("output"), "'output'")]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise _Bad("'history' must be a list of [question, answer] pairs.")
    turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
    return _conversation(record, [{"role": role, "content": content} for role, content in turns])


def _tokens(record: dict[str, Any]) -> Tokens:
    ids = _list(record, "input_ids")
    columns = {"input_ids": ids, "labels": _list(record, "labels") if "labels" in record else ids}
    columns |= {name: _list(record, name) if name in record else [1] * len(ids) for name in _MASKS}
    for name, values in columns.items():
        if len(values) != len(ids) or not all(isinstance(value, int) for value in values):
            raise _Bad(f"{name!r} must be a list of whole numbers, one for each of the 'input_ids'.")
    rows = [row for row in zip(*columns.values(), strict=True) if row[2]]
    if any(label not in (token, _IGNORED) for token, label, *_ in rows):
        raise _Bad(
            "'labels' differ from 'input_ids'. Each must be its own token, or -100 where it does not count: "
            "as in transformers, they are not shifted."
        )
    return Tokens([row[0] for row in rows], [label != _IGNORED and all(rest) for _, label, *rest in rows])


_READERS: dict[str, Callable[[dict[str, Any]], Conversation | Completion | Tokens]] = {
    "prompt": _completion,
    "instruction": _alpaca,
    "input_ids": _tokens,
}
# What each format reads, by its first field.
USED = {
    **{name: {name, "system", "tools", _VARIABLES} for name in _CHATS},
    "prompt": {"prompt", "completion", "system", "tools", _VARIABLES},
    "instruction": {"instruction", "input", "output", "history", "system", "tools", _VARIABLES},
    "input_ids": {"input_ids", "labels", *_MASKS},
}
FIELDS = frozenset(_MEDIA).union(_VERDICTS, *USED.values())


def _conversation(record: dict[str, Any], turns: list[Any], last: int | None = None) -> Conversation:
    """Only the assistant's messages count, and of those only the ones among the `last`."""
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    if "system" in record and messages:
        system = {"role": "system", "content": _text(record["system"], "'system'")}
        if messages[0]["role"] != "system":
            messages.insert(0, system)
        elif messages[0] != system:
            raise _Bad("it has both a 'system' field and another system message. Keep one.")
    first = 0 if last is None else len(messages) - last
    answers = [
        number
        for number, message in enumerate(messages)
        if all([message.pop(name, 1) for name in _SWITCHES])  # noqa: C419
        if message["role"] == "assistant" and number >= first
        if message["content"] or "tool_calls" in message  # An empty one would teach it to say nothing.
    ]
    variables = _parsed(record.get(_VARIABLES, {}))
    if not isinstance(variables, dict):
        raise _Bad(f'{_VARIABLES!r} must be an object, such as {{"enable_thinking": false}}.')
    return Conversation(
        messages,
        _list(record, "tools") or None,
        answers,
        {name: value for name, value in variables.items() if value is not None},
    )


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise _Bad(f'message {number} must be an object, such as {{"role": "user", "content": "..."}}.')
    message = {name: value for name, value in turn.items() if not _is_empty(value)}
    role = message.pop("role", None) or message.pop("from", None)
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        problem = "has no role" if role is None else f"has the unknown role {str(role)[:40]!r}"
        raise _Bad(f"message {number} {problem}. Use system, user, assistant or tool.")
    if media := next((name for name in _MEDIA if name in message), None):
        raise _Bad(
            f"message {number} has {media!r}, and shunter trains on text alone, not on images or sound."
        )
    content = message.pop("content", message.pop("value", None))
    if role == "function_call":
        message["tool_calls"], content = content, None
    if calls := message.pop("function_call", None) or message.get("tool_calls"):
        calls = _parsed(calls)
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif not {"content", "value"} & {*turn}:
        raise _Bad(f"message {number} has no 'content'.")
    if name := next((name for name in _SWITCHES if message.get(name, 1) not in (0, 1)), None):
        raise _Bad(f"message {number} has the {name} {message[name]!r}. Use 0 or 1, with no quotes.")
    if isinstance(content, list):
        content = "".join(_part(part, number) for part in content)
    elif known == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    return {"role": known, "content": _text(content, f"the content of message {number}"), **message}


def _part(part: Any, number: int) -> str:
    if not isinstance(part, dict):
        return _text(part, f"a part of message {number}")
    if "text" not in part or part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise _Bad(
            f"message {number} has a part of type {str(part.get('type'))[:40]!r}. shunter trains on text "
            "alone, not on images or sound: leave such records out."
        )
    return _text(part["text"], f"a part of message {number}")


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI's format has the arguments as a JSON string, which a template would quote once more."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _Bad('a tool call must be like {"function": {"name": "...", "arguments": {...}}}.')
    rest = call if "function" in call else {name: call[name] for name in ("id",) if name in call}
    arguments = _parsed(function.get("arguments") or {})
    return {"type": "function", **rest, "function": {"name": function["name"], "arguments": arguments}}


def _text(value: Any, what: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if type(value) is int:
        return str(value)
    raise _Bad(
        f"{what} is of type {'object' if isinstance(value, dict) else type(value).__name__}, not text."
    )


def _parsed(value: Any) -> Any:
    """A cell of a table holds a list as JSON, or as Python writes it."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        # NumPy prints no commas, and Python would join its strings without a word.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if repr(parsed := ast.literal_eval(value)) == value:
                return parsed
    return value


def _maybe_messages(value: Any) -> Any:
    parsed = _parsed(value) if isinstance(value, str) and value.startswith("[") else value
    is_chat = isinstance(parsed, list) and all(
        isinstance(turn, dict) and "role" in turn and {"content", "tool_calls"} & {*turn} for turn in parsed
    )
    return parsed if is_chat and parsed else value


def _list(record: dict[str, Any], name: str) -> list[Any]:
    if not isinstance(value := _parsed(record.get(name, [])), list):
        raise _Bad(f"{name!r} must be a list, or a list as a JSON string, and is {str(value)[:40]!r}.")
    return value
