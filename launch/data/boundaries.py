"""Where the documents are in ready-made tokens, and which tokens only pad them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from shunter.launch.errors import UsageError

_ROLES = ("user", "assistant", "user", "assistant")
_LAST_ANSWER = "The last answer"


@dataclasses.dataclass(frozen=True)
class Boundaries:
    """The defaults are those of bytes, in which only a zero means anything."""

    separator: int | None = None  # A document ends after it.
    ends: frozenset[int] = frozenset()  # Those that end a document or a turn.
    starts: frozenset[int] = frozenset()  # Those that may open a document.
    closing: tuple[int, ...] = ()  # What the chat template writes after its last answer.
    pads: frozenset[int] = frozenset({0})  # Padding even where there is only one.
    fillers: frozenset[int] = frozenset({0})  # All that may pad: where they repeat, or follow the end.

    @classmethod
    def of(cls, model: Any, opening: list[int]) -> "Boundaries":
        """`model` is from `LlamaConfig.load_tokenizer`, and starts each text with `opening`."""
        ends, starts = list(model.end_tokens), {*opening, model.start_token}
        closing: list[int] = []
        separators = ends[:1]
        if model.template:
            turns, closing = _probe_chat(model)
            starts.add(turns[0])
            # The token that ends a tool's turn is not in that chat, but the template has to spell it.
            spelled = [end for end in ends[1:] if (model.backend.id_to_token(end) or "") in model.template]
            separators = [end for end in ends if end not in turns and end not in spelled]
        special = set(model.backend.get_added_tokens_decoder())
        padding = {0, *model.pad_tokens}  # Zero, because rows are often copied into `np.zeros`.
        return cls(
            separator=next(iter(separators), None),
            ends=frozenset(ends),
            starts=frozenset(starts),
            closing=tuple(closing),
            pads=frozenset(padding & special),
            fillers=frozenset({*padding, *special, *ends}),
        )

    def split(self, tokens: np.ndarray, first: bool, last: bool) -> Iterator[tuple[np.ndarray, bool]]:
        """Yields the runs in a piece of a row, each with whether it starts a document."""
        is_end = tokens == self.separator
        is_end[:-1] &= tokens[1:] != self.separator  # Those that follow the first are padding.
        runs = np.split(tokens, np.flatnonzero(is_end) + 1)
        for index, run in enumerate(runs):
            if starts := first or index > 0:
                run = self._without_leading(run)
            if last or index < len(runs) - 1:
                run = self._without_trailing(run, whole_row=first and last and runs[0].size == tokens.size)
            yield run, starts

    def _without_leading(self, run: np.ndarray) -> np.ndarray:
        if not run.size or (token := int(run[0])) not in self.fillers:
            return run
        if (count := _repeats(run)) == run.size:
            return run[:0]
        if count == 1 and token not in self.pads:
            return run
        return run[count - (token in self.starts) :]

    def _without_trailing(self, run: np.ndarray, whole_row: bool) -> np.ndarray:
        if not run.size or (token := int(run[-1])) not in self.fillers:
            return run
        body = run[: -(count := _repeats(run[::-1]))]
        closed = bool(self.closing) and tuple(body[-len(self.closing) :]) == self.closing
        closed |= body.size > 0 and body[-1] in self.ends
        if token in self.ends:
            # Many models pad with an end token. The first one belongs to the document, unless that had ended.
            spare = closed and (token != self.separator or (whole_row and token in self.pads))
            return run[: body.size + (not spare)]
        return body if token in self.pads or count > 1 or closed else run


def _repeats(run: np.ndarray) -> int:
    """How often the first token stands at the start."""
    if run.size > 1 and run[1] != run[0]:
        return 1
    return int(np.argmax(run != run[0])) or run.size


def _probe_chat(model: Any) -> tuple[list[int], list[int]]:
    """The tokens of a chat before its last answer, and after it."""
    messages = [{"role": role, "content": "Hello"} for role in _ROLES]
    messages[-1]["content"] = _LAST_ANSWER
    try:
        before, _, after = model.render(messages).rpartition(_LAST_ANSWER)
    except ValueError as error:
        raise UsageError(
            f"{error} It is needed to tell where the chats in a .npy file end: mend it, or remove it."
        ) from None
    encoding = model.backend.encode(before + _LAST_ANSWER + after, add_special_tokens=False)
    spans = list(zip(encoding.ids, encoding.offsets, strict=True))
    closing = [token for token, (start, _) in spans if start >= len(before + _LAST_ANSWER)]
    return encoding.ids[: len(spans) - len(closing)], closing
