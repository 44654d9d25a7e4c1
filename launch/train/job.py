"""Everything before the first step: join the job, build the step, read the data, open the folder, compile."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil

import shunter
from shunter.launch import gpus, ranks, storage
from shunter.launch.console import Console
from shunter.launch.data import corpus
from shunter.launch.data.batches import Batches
from shunter.launch.data.tokenizer import Tokenizer
from shunter.launch.errors import UsageError, as_usage_errors
from shunter.launch.train import memory, run_folder
from shunter.launch.train.loop import Loop
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.preemption import Preemption
from shunter.launch.train.recorder import Recorder
from shunter.launch.train.settings import Settings
from shunter.launch.train.step import Step


def run(settings: Settings, preemption: Preemption) -> int:
    """The whole of `shunter train` in a process of its own. Returns the exit status."""
    _set_defaults()
    shunter.init(settings=dataclasses.asdict(settings))
    source = ModelSource.find(settings.model)
    if "optimizer" in settings.offload:
        moments = 8 * source.config.parameter_count / 2**30
        if (pool := int(1.1 * moments) + 8) > gpus.HOST_POOL_GIB:
            os.environ.setdefault(gpus.HOST_POOL_VARIABLE, str(pool))
    return train(settings, preemption, source=source, started=psutil.Process().create_time())


def _set_defaults() -> None:
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(memory.SHARE_OF_A_CARD)
    # `explain` reads the metadata, which would otherwise be that of whichever run compiled the program.
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(storage.cache_folder("compiled")))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def train(
    settings: Settings,
    preemption: Preemption,
    *,
    source: ModelSource | None = None,
    devices: Sequence[Any] | None = None,
    started: float | None = None,
) -> int:
    """Trains, or resumes, and returns the exit status. `started` is when the wait for a first step began."""
    started = started or time.time()
    console = Console(silent=jax.process_index() > 0)
    recorder = Recorder(settings, console)
    step = Step(settings, devices=devices, source=source, report=recorder.record)
    config, tokenizer_folder = step.source.config, step.source.tokenizer_folder()
    tokenizer = Tokenizer(
        config.vocab_size, tokenizer_folder, config.eos_token_id if tokenizer_folder else None
    )
    text = corpus.load(settings.data, tokenizer, settings.text_field, console)
    if len(set(digests := ranks.gather(text.digest))) > 1:
        other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        raise UsageError(f"Ranks 0 and {other} read different data. Give every machine the same files.")
    batches = Batches(text, batch=settings.batch, seq=settings.seq, seed=settings.seed, pack=settings.pack)

    with contextlib.ExitStack() as stack:

        def open_folder() -> tuple[str, list[str]]:
            folder = Path(settings.out).expanduser() if settings.out else run_folder.default()
            stack.enter_context(run_folder.locked(folder))
            recorded = dataclasses.replace(settings, precision=step.precision)
            return str(folder), run_folder.begin(folder, recorded, step.source, text, tokenizer_folder)

        name, notes = ranks.on_first(open_folder)
        folder = Path(name)
        _introduce(step, batches, folder, notes, console)
        stack.enter_context(run_folder.naming_errors(folder))
        checkpoints = None
        if settings.save_every or ranks.on_first((folder / "checkpoints").exists):
            if not all(seen := ranks.gather((folder / "run.json").exists())):
                raise UsageError(f"Rank {seen.index(False)} cannot see {folder}. Give --out a shared folder.")
            checkpoints = stack.enter_context(shunter.Checkpoints(folder / "checkpoints", keep=settings.keep))

        with memory.naming_exhaustion(step, None), as_usage_errors():
            compiled = _compile(step, console)
        needs = memory.Needs.of(compiled)
        console.say(f"memory: {needs} on each device")
        memory.require_room(step, needs, memory.device_limit())
        stack.enter_context(memory.naming_exhaustion(step, needs))

        done, state = checkpoints.restore(step.abstract_state) if checkpoints else (0, {})
        if not done and run_folder.has_steps(folder):
            console.say(f"starting again from step 1: {folder} has no whole checkpoint")
        if jax.process_index() == 0:
            stack.enter_context(recorder.writing(folder, done))
        if done >= settings.steps:
            console.say(f"{folder} is already at step {done}. Give a larger --steps to train on.")
            return 0
        if done:
            console.say(f"resuming from step {done}")
        loop = Loop(
            step, compiled, batches, recorder, checkpoints if settings.save_every else None, preemption
        )
        return loop.run(state if done else step.first_state(), done, started, console)


def _introduce(step: Step, batches: Batches, folder: Path, notes: list[str], console: Console) -> None:
    settings, mesh = step.settings, step.mesh
    axes = ",".join(f"{axis}={size}" for axis, size in mesh.shape.items() if size > 1)
    console.say(
        f"model: {settings.model}, {step.source.config.parameter_count:,} parameters, {step.precision}, "
        f"on {mesh.size} x {mesh.devices.flat[0].device_kind}" + (f" ({axes})" if axes else "")
    )
    epochs = settings.steps * settings.batch * settings.seq / batches.training_tokens
    console.say(
        f"run: {settings.steps} steps of {settings.batch} x {settings.seq} tokens, {epochs:.3g} epochs, "
        f"with the last {batches.held_out_tokens:,} tokens held out; in {folder}"
    )
    for note in notes:
        console.say(f"changed: {note}")


@contextlib.contextmanager
def _torch_hidden() -> Iterator[None]:
    """The CuTe DSL imports torch wherever it is installed, which takes seconds, and needs none of it here."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    try:
        yield
    finally:
        if modules["torch"] is None:
            del modules["torch"]


def _compile(step: Step, console: Console) -> jax.stages.Compiled:
    with _torch_hidden():
        compiled = step.compile()
    if step.settings.stock:
        console.say("kernels: none of shunter's (--stock)")
        return compiled
    report = shunter.explain(compiled)
    # To the ops a name is only a preference.
    for kernel in report.to_dict()["kernels"]:
        if (named := step.settings.implementation.get(kernel["op"])) not in (None, kernel["implementation"]):
            raise UsageError(
                f"--implementation {kernel['op']}={named} cannot serve: {kernel['reason']}. "
                f"Name {kernel['implementation']}, or leave the choice to the runtime."
            )
    console.say(f"kernels: {report.summary()}")
    return compiled
