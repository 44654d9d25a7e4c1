"""Whether a step's loss and gradient show its weights to be good."""

import dataclasses
import math
from pathlib import Path
from typing import Literal, Self

from shunter.launch.train.metrics import rows_of

# A "diverged" model may recover by itself, and the other two cannot.
type Fault = Literal["not finite", "dead", "diverged"]

SYMPTOMS: dict[Fault, str] = {
    "not finite": "a loss or gradient that is not finite",
    "dead": "no gradient, so the model has stopped learning",
    "diverged": "a loss far worse than guessing",
}
_LEAST_GRADIENT = 1e-8  # For each unit of loss. AdamW's epsilon is as large, so less moves nothing.


@dataclasses.dataclass
class Health:
    vocab_size: int
    first_loss: float | None  # Of the run. Until it is known, the next loss is taken for it.

    @classmethod
    def of_run(cls, folder: Path, vocab_size: int) -> Self:
        losses = (row.get("loss") for row, _ in rows_of(folder / "metrics.jsonl"))
        return cls(vocab_size, next((loss for loss in losses if loss is not None), None))

    def fault(self, loss: float | None, grad_norm: float | None) -> Fault | None:
        if loss is None or grad_norm is None or not math.isfinite(loss + grad_norm):
            return "not finite"
        if grad_norm < _LEAST_GRADIENT * loss:
            return "dead"
        if self.first_loss is None:
            self.first_loss = loss
        return "diverged" if loss > 2 * max(math.log(self.vocab_size), self.first_loss) else None
