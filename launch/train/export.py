"""From a run folder to a Hugging Face model folder."""

from pathlib import Path

from flax import nnx

import shunter
from shunter.launch.errors import UsageError, as_usage_errors
from shunter.launch.train import run_folder
from shunter.launch.train.model_source import parameters_of, with_parameters


def export_run(run: Path, out: Path, step: int | None = None) -> int:
    """Returns the step that was written."""
    config = shunter.LlamaConfig(**run_folder.read(run)["model"]["config"])
    model = nnx.eval_shape(lambda: shunter.Llama(config, rngs=nnx.Rngs(0)))
    like = {"params": parameters_of(model)}
    try:
        step, state = shunter.Checkpoints(run / "checkpoints").restore(like, step=step, partial=True)
        if not step:
            raise UsageError(f"{run} has no checkpoint. Let the run save one: --save-every must not be 0.")
        tokenizer = run / "tokenizer"
        with as_usage_errors():
            model = with_parameters(model, state["params"])
            model.save_pretrained(out, tokenizer=tokenizer if tokenizer.is_dir() else None)
    except OSError as error:
        raise UsageError(f"Cannot export {run} to {out}: {error}. Mend that, and export again.") from None
    return step
