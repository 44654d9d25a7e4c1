"""Where the documents are in ready-made tokens, and which tokens only pad them."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from shunter.launch.errors import UsageError

_ROLES = ("user", "assistant", "user", "assistant")
_LAST_ANSWER = "The last answer"
# A chat model's files often name only the token that ends a turn, and not that of its pretraining.
_END_OF_TEXT = re.compile(r"<\|?(end_?of_?text|eos)\|?>|</s>")
_LONGEST_GAP = 16


@dataclasses.dataclass(frozen=True)
class Boundaries:
    """The defaults are those of bytes, in which only a zero means anything."""

    separators: frozenset[int] = frozenset()  # A document ends after each.
    turn_ends: frozenset[int] = frozenset()  # A document ends after these unless another turn follows.
    gap: frozenset[int] = frozenset()  # What the chat template writes between turns, such as a line end.
    turn_starts: frozenset[int] = frozenset()
    ends: frozenset[int] = frozenset()  # Those that end a document or a turn.
    starts: frozenset[int] = frozenset()  # Those that may open a document.
    closing: tuple[int, ...] = ()  # What the chat template writes after its last answer.
    pads: frozenset[int] = frozenset({0})  # Padding even where there is only one.
    fillers: frozenset[int] = frozenset({0})  # All that may pad: where they repeat, or follow the end.

    @classmethod
    def of(cls, model: Any, opening: list[int]) -> "Boundaries":
        """`model` is from `DecoderConfig.load_tokenizer`, and starts each text with `opening`."""
        added = {token: each.content for token, each in model.backend.get_added_tokens_decoder().items()}
        of_text = {token for token, text in added.items() if _END_OF_TEXT.fullmatch(text)}
        ends, starts = {*model.end_tokens, *of_text}, {*opening, model.start_token}
        separators = {*model.end_tokens[:1], *of_text}
        closing: list[int] = []
        gap, turn_starts, turn_ends = set(), set(), set()
        if model.template:
            turns, closing = _probe_chat(model)
            starts.add(turns[0])
            # The tokens of a tool's turn are not in that chat, but the template has to spell them.
            spelled = {token for token, text in added.items() if text in model.template}
            turn_ends = ends & {*turns, *(spelled - separators)}
            separators, turn_starts = ends - turn_ends, spelled - ends - {*opening}
            between = False
            for token in turns:
                if between and (token in opening or not model.backend.decode([token], False).strip()):
                    gap.add(token)
                    continue
                if between:
                    turn_starts.add(token)
                between = token in ends
        padding = {0, *model.pad_tokens}  # Zero, because rows are often copied into `np.zeros`.
        return cls(
            separators=frozenset(separators),
            turn_ends=frozenset(turn_ends),
            gap=frozenset(gap),
            turn_starts=frozenset(turn_starts),
            ends=frozenset(ends),
            starts=frozenset(starts),
            closing=tuple(closing),
            pads=frozenset(padding & {*added}),
            fillers=frozenset({*padding, *added, *ends}),
        )

    def undecided(self, tokens: np.ndarray) -> int:
        """How many of a piece's last tokens can be split only with those that follow them."""
        tail = tokens[: -_LONGEST_GAP - 1 : -1].tolist()
        return len(list(itertools.takewhile((self.ends | self.gap).__contains__, tail)))

    def split(self, tokens: np.ndarray, first: bool, last: bool) -> Iterator[tuple[np.ndarray, bool]]:
        """Yields the runs in a piece of a row, each with whether it starts a document."""
        runs = np.split(tokens, self._cuts(tokens))
        for index, run in enumerate(runs):
            if starts := first or index > 0:
                run = self._without_leading(run)
            if last or index < len(runs) - 1:
                run = self._without_trailing(run, whole_row=first and last and runs[0].size == tokens.size)
            yield run, starts

    def _cuts(self, tokens: np.ndarray) -> np.ndarray:
        places = np.append(np.flatnonzero(~np.isin(tokens, [*self.gap])), tokens.size)
        marks = np.concatenate([[-1], tokens[places[:-1]].astype(np.int64), [-1]])
        at = np.flatnonzero(np.isin(marks[1:-1], [*self.ends]))
        before, end, after = marks[at], marks[at + 1], marks[at + 2]
        # An end token that follows another has no turn to end.
        separates = np.isin(end, [*self.separators]) | np.isin(before, [*self.ends])
        ends_text = np.isin(end, [*self.turn_ends]) & ~np.isin(after, [*self.turn_starts, -1])
        # Of several in a row, all but the first are padding. A chat's last line end stays with the chat.
        cuts = np.where(~separates & np.isin(after, [*self.fillers]), places[at + 1], places[at] + 1)
        return cuts[(separates | ends_text) & ~np.isin(after, [*self.ends])]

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
            spare = closed and (token not in self.separators or (whole_row and token in self.pads))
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
