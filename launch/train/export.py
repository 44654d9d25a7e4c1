"""From a run folder to a Hugging Face model folder."""

import logging
from pathlib import Path
from typing import Any

from flax import nnx

import shunter
from shunter.launch.errors import UsageError, as_usage_errors
from shunter.launch.train import adapter_export, run_record
from shunter.launch.train.health import Health
from shunter.launch.train.metrics import rows_of
from shunter.runtime import storage


def export_run(
    run: Path,
    out: Path,
    step: int | None = None,
    dtype: str | None = None,
    *,
    adapter: bool = False,
    base: str | None = None,
) -> int:
    """Returns the step that was written. It changes nothing in `run`.

    Args:
        adapter: Write a LoRA run's adapters for PEFT, and do not merge them.
        base: Where that run's model is now.
    """
    record = run_record.read(run)
    config = shunter.DecoderConfig(**record["model"]["config"])
    model = nnx.eval_shape(lambda: shunter.Decoder(config, rngs=nnx.Rngs(0)))
    lora = adapter_export.Run(record, model, base) if record["settings"].get("lora") else None
    if (adapter or base) and not lora:
        raise UsageError(f"--adapter and --base are for runs with --lora, and {run} is none. Leave them out.")
    like: dict[str, Any] = {"params": lora.like if lora else model}
    try:
        checkpoints = shunter.Checkpoints(run / "checkpoints")
        doubted = _first_in_doubt(run, record.get("known_good", 0), config.vocab_size)
        before = None if step is not None else _first_broken(run, doubted, checkpoints.steps())
        step, state = checkpoints.restore(like, step=step, before=before, partial=True)
        if not step:
            raise UsageError(f"{run} has no checkpoint. Let the run save one: --save-every must not be 0.")
        tokenizer = run / "tokenizer"
        made_from = [*run.glob(f"checkpoints/{step:08}/**/*"), *tokenizer.rglob("*")]
        if lora and not adapter:
            state["params"], base_files = lora.merged(state["params"], dtype)
            made_from += base_files
        hidden = storage.bits_to_hide(made_from, out)
        if hidden and not out.exists():
            storage.make_folder(out, hidden)  # A default ACL overrides the umask, but not a folder's mode.
        with as_usage_errors(), storage.hiding(hidden):
            folder = tokenizer if tokenizer.is_dir() else None
            if lora and adapter:
                lora.write_for_peft(state["params"], out, folder, dtype)
            else:
                state["params"].save_pretrained(out, tokenizer=folder, dtype=dtype)
    except OSError as error:
        raise UsageError(f"Cannot export {run} to {out}: {error}. Mend that, and export again.") from None
    return step


def _first_broken(run: Path, doubted: int | None, steps: list[int]) -> int | None:
    """A run that was killed, or that an older version wrote, may have left broken weights behind."""
    if not doubted or not steps or steps[-1] < doubted:
        return None
    problem = f"The weights of step {steps[-1]} of {run} have diverged"
    if steps[0] >= doubted:
        raise UsageError(
            f"{problem}, and no good checkpoint is left. --step {steps[-1]} exports them anyway."
        )
    logging.getLogger("shunter").warning("%s, so an earlier checkpoint is used.", problem)
    return doubted


def _first_in_doubt(folder: Path, known_good: int, vocab_size: int) -> int | None:
    """The step from which the weights gave only bad steps, as far as the metrics show."""
    doubted, health = None, Health.of_run(folder, vocab_size)
    for row, _ in rows_of(folder / "metrics.jsonl"):
        if health.fault(row["loss"], row["grad_norm"]):
            doubted = doubted or row["step"] - 1
        else:
            doubted = row["step"] if row.get("held_out_loss", 0) is None else None
    return doubted and max(doubted, known_good + 1)
