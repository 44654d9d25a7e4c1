"""Examples to tokens, each with whether it counts in the loss. Conversations go through the chat template.

Few templates mark the assistant's text, and some rewrite earlier turns, so the text of a conversation's start
need not be the start of its text. An answer is therefore found by what the template does: it begins where the
generation prompt ends, or else where the text changes when a marker takes the answer's place.
"""

import bisect
import collections
import contextlib
import dataclasses
import datetime
import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shunter.launch.data.examples import Completion, Conversation, Example, Message, Tokens
from shunter.launch.errors import UsageError

_MARKER = "Zq7Marker7qZ"
_AT_ONCE = 256
_CLOCK = "strftime_now"  # The function that `transformers` gives to templates.
# Arguments of `apply_chat_template` itself, which a record's variables must not set.
_RESERVED = {
    "chat_template",
    "tokenize",
    "tools",
    "messages",
    "conversation",
    "add_generation_prompt",
    "continue_final_message",
}


class Encoded(NamedTuple):
    where: str
    tokens: np.ndarray
    counted: np.ndarray


class _Text(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # Where each starts and ends, without what closes its turn.
    is_chat: bool


@dataclasses.dataclass(frozen=True)
class Template:
    """What a chat template does, as a short conversation shows."""

    prompts: bool  # Whether it writes a generation prompt.
    closing: str  # What it writes after the last answer.
    turn_ends: tuple[int, ...]  # The special token in that, and after an earlier answer. There may be none.

    @classmethod
    def of(cls, model: Any) -> "Template":
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARKER}]
        between, closing = (_MARKER + model.render(chat * 2)).split(_MARKER)[-2:]
        special = model.backend.get_added_tokens_decoder()

        def first_special(text: str) -> list[int]:
            tokens = model.backend.encode(text, add_special_tokens=False).ids
            return [t for t in tokens if t in special and special[t].content.strip()][:1]

        last = first_special(closing)
        return cls(
            prompts=model.render(chat[:1], add_generation_prompt=True) != model.render(chat[:1]),
            closing=closing,
            turn_ends=(*last, *first_special(between)) if last else (),
        )


def writes_the_date(model: Any) -> bool:
    """Whether any of the model's chat templates does."""
    return any(_CLOCK in model.read(name) for name in model.names if name.endswith((".jinja", "config.json")))


class Encoder:
    """`model` is from `load_tokenizer`, or None for bytes. It starts each plain text with `opening`.

    A template that writes today's date writes `day`.
    """

    def __init__(
        self, model: Any, opening: list[int], vocab_size: int, train_on: str, day: datetime.date
    ) -> None:
        self._model, self._opening, self._vocab_size, self._day = model, opening, vocab_size, day
        self._counts_all = train_on == "all"
        self.notes: collections.Counter[str] = collections.Counter()  # How many examples each applies to.
        self.has_chats = False
        self._render: Any = None

    @functools.cached_property
    def _template(self) -> Template:
        return Template.of(self._model)

    @functools.cached_property
    def _turn_marks(self) -> list[str]:
        added = self._model.backend.get_added_tokens_decoder().values()
        return [each.content for each in added if each.special and each.content in self._model.template]

    def encode(self, examples: Iterable[Example]) -> Iterator[Encoded]:
        for batch in itertools.batched(examples, _AT_ONCE):
            with self._model.renderer() if self._model else contextlib.nullcontext() as self._render:
                contents = list(map(self._rendered, batch))
            texts = [content.text for content in contents if isinstance(content, _Text)]
            if self._model is not None:
                encodings = iter(self._model.backend.encode_batch(texts, add_special_tokens=False))
            for example, content in zip(batch, contents, strict=True):
                if isinstance(content, _Text):
                    content = self._marked(content, next(encodings))
                if outside := [token for token in content.ids if not 0 <= token < self._vocab_size]:
                    raise UsageError(
                        f"{example.where}: token {outside[0]} is outside the model's vocabulary of "
                        f"{self._vocab_size}. Use the tokenizer that belongs to the model."
                    )
                counted = np.array(content.counted, bool) | self._counts_all
                counted[:1] = False  # Nothing comes before it.
                if counted.any():
                    yield Encoded(example.where, np.array(content.ids, np.int64), counted)
                else:
                    self.notes["are left out, since they have no answer to learn"] += 1

    def _rendered(self, example: Example) -> _Text | Tokens:
        content = example.content
        try:
            if isinstance(content, Completion):
                content = self._as_chat(content)
            if isinstance(content, Conversation):
                return self._chat(content) if content.messages else Tokens([], [])
        except ValueError as error:
            raise UsageError(f"{example.where}: {error}") from None
        if isinstance(content, Tokens):
            return content
        text = content.prompt + content.completion
        if self._model is None:
            ids, prompt = list(text.encode()), len(content.prompt.encode())
            return Tokens(ids, [place >= prompt for place in range(len(ids))])
        return _Text(text, [(len(content.prompt), len(text))] * bool(content.completion), is_chat=False)

    def _as_chat(self, pair: Completion) -> Conversation | Completion:
        """A chat model will get its prompts through the template. Some prompts have been through it."""
        if not (self._model and self._model.template) or any(
            mark in pair.prompt for mark in self._turn_marks
        ):
            return pair
        turns = ("user", pair.prompt), ("assistant", pair.completion)
        messages = [{"role": role, "content": text} for role, text in turns]
        return Conversation(messages, None, [1] * bool(pair.completion))

    def _chat(self, chat: Conversation) -> _Text:
        if self._model is None:
            raise ValueError(
                "it is a conversation, and the model reads bytes, so it has no chat template. Give --model "
                "a checkpoint, or write the data as 'prompt' and 'completion'."
            )
        if not self._model.template:
            raise ValueError(
                "it is a conversation, and the model has no chat template. Give --chat-template a Jinja "
                "file, or choose the model's instruction-tuned version."
            )
        if reserved := sorted(_RESERVED & {*chat.variables}):
            raise ValueError(
                f"its chat_template_kwargs set {reserved[0]!r}, which is no variable. Remove it."
            )
        text = self._written(chat, chat.messages)
        self._require_whole(chat, text)
        self.has_chats = bool(self._template)  # Here, a template that fails is given the example's place.
        if chat.tools and text == self._written(chat, chat.messages, tools=None):
            self.notes["have tools, which the chat template leaves out"] += 1
        if any(message["role"] == "user" and not message["content"] for message in chat.messages):
            self.notes["have an empty question"] += 1
        answers = [self._answer(chat, number, text) for number in chat.answers if not self._counts_all]
        if any("tool_calls" in message for message in chat.messages) and not self._writes_calls(chat, text):
            raise ValueError(
                "the model's chat template leaves out tool calls, so the model would learn to say nothing. "
                "Give --chat-template one that writes them."
            )
        return _Text(text, answers, is_chat=True)

    def _written(self, chat: Conversation, messages: list[Message], **options: Any) -> str:
        defaults = {"tools": chat.tools, _CLOCK: self._day.strftime}
        return self._render(messages, **defaults | {**chat.variables} | options)

    def _require_whole(self, chat: Conversation, text: str) -> None:
        """Templates drop an earlier answer's reasoning on purpose. Any other loss changes what is learnt."""
        last = max(
            (n for n, message in enumerate(chat.messages) if message["role"] == "assistant"), default=0
        )
        for number, message in enumerate(chat.messages):
            parts = (message.get(name) for name in ("content", "reasoning_content", "reasoning", "thinking"))
            if (message["role"] == "assistant" and number < last) or all(
                _is_in(part, text) for part in parts if isinstance(part, str)
            ):
                continue
            raise ValueError(
                f"the model's chat template leaves out text of message {number + 1} ({message['role']}), so "
                "the model would not see it. Give --chat-template one that writes it, or take it out."
            )

    def _writes_calls(self, chat: Conversation, text: str) -> bool:
        bare = [
            {name: value for name, value in each.items() if name != "tool_calls"} for each in chat.messages
        ]
        with contextlib.suppress(ValueError):
            return self._written(chat, bare) != text
        return True

    def _answer(self, chat: Conversation, number: int, text: str) -> tuple[int, int]:
        message, start = chat.messages[number], None
        if self._template.prompts and number:
            with contextlib.suppress(ValueError):
                prompt = self._written(chat, chat.messages[:number], add_generation_prompt=True)
                start = len(prompt) if text.startswith(prompt) else None
        if start is not None and len(message) == 2 and text.startswith(message["content"], start):
            return start, start + len(message["content"])

        marker: Message = {"role": "assistant", "content": _MARKER}
        stand_ins = [marker]
        if "tool_calls" in message:
            # With its calls, the rest of the text stays as it is, and the turn's end token comes after them.
            stand_ins.insert(not self._template.turn_ends, marker | {"tool_calls": message["tool_calls"]})
        for stand_in in stand_ins:
            messages = [*chat.messages[:number], stand_in, *chat.messages[number + 1 :]]
            with contextlib.suppress(ValueError):
                before, after = self._written(chat, messages).split(_MARKER)
                start = _shared(before, text) if start is None else start
                return start, max(start, len(text) - _shared(after[::-1], text[::-1]))
        if start is None:
            # Some insist that answers and questions alternate, so the marker stands for the whole exchange.
            later = itertools.dropwhile(lambda each: each["role"] != "user", chat.messages[number:])
            with contextlib.suppress(ValueError):
                before, _ = self._written(chat, [*chat.messages[:number], marker, *later]).split(_MARKER)
                start = _shared(before, text)
        if start is None or not self._template.turn_ends:
            raise ValueError(
                f"the chat template does not show where the answer in message {number + 1} lies. Give "
                "another with --chat-template, or give --train-on all."
            )
        return start, start

    def _marked(self, content: _Text, encoding: Any) -> Tokens:
        ids, ends = encoding.ids, [end for _, end in encoding.offsets]
        counted, stops = [False] * len(ids), self._model.end_tokens
        turn_ends = self._template.turn_ends if content.is_chat else ()
        closing = self._template.closing if content.is_chat else ""
        last = -1
        for start, end in content.answers:
            if turn_ends:
                after = range(bisect.bisect_right(ends, end), len(ids))
                last = next((at for at in after if ids[at] in turn_ends or ids[at] in stops), len(ids) - 1)
            else:
                last = bisect.bisect_right(ends, end + _shared(closing, content.text[end:])) - 1
                last += last + 1 < len(ids) and ids[last + 1] in stops
            first = bisect.bisect_right(ends, start)
            counted[first : last + 1] = [True] * (last + 1 - first)
        # Generation has to stop after the last answer, also if the template has no token for that.
        ends_with_answer = last == len(ids) - 1 if not self._counts_all else True
        if not turn_ends and stops and ids and ends_with_answer and not {*ids[-2:]} & {*stops}:
            ids, counted = [*ids, stops[0]], [*counted, True]
        if not content.is_chat and ids[: len(self._opening)] != self._opening:
            ids, counted = self._opening + ids, [False] * len(self._opening) + counted
        return Tokens(ids, counted)


def _is_in(part: str, text: str) -> bool:
    """By its words, since a template may trim it, quote it as JSON or write its tags anew."""
    if part in text:
        return True
    bare = re.sub(r"</?\w+>", " ", part)
    words = re.findall(r"\w+", bare) or bare.split()
    return all(word in text or json.dumps(word)[1:-1] in text for word in words)


def _shared(one: str, other: str) -> int:
    """The length of their common start."""
    return len(one) if other.startswith(one) else len(os.path.commonprefix([one, other]))  # noqa: RUF071
