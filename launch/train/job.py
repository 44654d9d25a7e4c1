"""Everything before the first step: join the job, build the step, read the data, open the folder, compile."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil

import shunter
from shunter.launch import gpus, ranks, storage
from shunter.launch.console import Console
from shunter.launch.data import files
from shunter.launch.data.batches import Batches
from shunter.launch.errors import UsageError, as_usage_errors
from shunter.launch.train import base_weights, compiled_programs, memory, run_folder, run_record
from shunter.launch.train.loop import Loop
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.preemption import Preemption
from shunter.launch.train.recorder import Recorder
from shunter.launch.train.run_data import RunData
from shunter.launch.train.saves import Saves
from shunter.launch.train.settings import Settings
from shunter.launch.train.soundness import Trial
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
        jax.config.update("jax_compilation_cache_dir", str(compiled_programs.folder()))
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
    data = RunData.load(settings, step.source, console)
    batches = Batches(
        data.corpus,
        batch=settings.batch,
        seq=settings.seq,
        seed=settings.seed,
        pack=settings.pack,
        split=data.split,
    )

    with contextlib.ExitStack() as stack:
        lock_checks: list[Callable[[], None]] = []  # Rank 0 alone holds the lock.

        def open_folder() -> tuple[str, int, dict[str, Any], list[str]]:
            out = Path(settings.out or "runs").expanduser()
            with run_folder.naming_errors(out):
                hidden = storage.bits_to_hide(_sources(settings, step.source, out), out)
            folder = out if settings.out else run_folder.default(hidden)
            recorded = dataclasses.replace(settings, precision=step.precision)
            lock_checks.append(stack.enter_context(run_folder.locked(folder, hidden)))
            return str(folder), hidden, *run_folder.begin(folder, recorded, step.source, data)

        name, hidden, record, notes = ranks.on_first(open_folder)
        folder = Path(name)
        stack.enter_context(storage.hiding(hidden))  # Every rank writes its part of a checkpoint.
        stack.enter_context(run_folder.naming_errors(folder))
        _introduce(step, batches, folder, notes, console)
        if settings.save_every or ranks.on_first((folder / "checkpoints").exists):
            seen = ranks.gather((folder / run_record.NAME).exists())
            if not all(seen):
                raise UsageError(f"Rank {seen.index(False)} cannot see {folder}. Give --out a shared folder.")
        checkpoints = stack.enter_context(shunter.Checkpoints(folder / "checkpoints", keep=None))
        saves = Saves(folder, settings, checkpoints, lock_checks[0] if lock_checks else lambda: None)

        with memory.naming_exhaustion(step, None), as_usage_errors():
            compiled = _compile(step, console)
        needs = memory.Needs.of(compiled)
        console.say(f"memory: {needs} on each device")
        memory.require_room(step, needs, memory.device_limit())
        stack.enter_context(memory.naming_exhaustion(step, needs))

        if ranks.on_first(checkpoints.steps):
            record["weights"] = base_weights.check(record.get("weights"), step, folder)
        trial = Trial(step, compiled, batches, recorder)
        done, state = saves.resume(step.abstract_state, record.get("known_good", 0), trial.passes)
        if done >= settings.steps:
            console.say(f"{folder} is already at step {done}. Give a larger --steps to train on.")
            return 0
        ranks.on_first(lambda: saves.prepare(step.abstract_state, done, hidden))
        if done:
            console.say(f"resuming from step {done}")
        else:
            if ranks.on_first(lambda: run_record.has_steps(folder)):
                console.say(f"starting again from step 1: {folder} ended before its first checkpoint")
            state, record["weights"] = base_weights.first_state(step)
        ranks.on_first(lambda: run_folder.commit(folder, record | {"known_good": done}, data))
        if jax.process_index() == 0:
            stack.enter_context(recorder.writing(folder, done))
        loop = Loop(step, compiled, batches, recorder, saves, trial, preemption)
        return loop.run(state, done, started, console)


def _sources(settings: Settings, source: ModelSource, out: Path) -> list[Path]:
    """The files that a run is made from. Its record stands for those of earlier starts."""
    record = [out / run_record.NAME] if settings.out and (out / run_record.NAME).exists() else []
    return [*files.find(settings.data, lambda _: None), *base_weights.files(source), *record]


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
        f"with {batches.held_out_tokens:,} tokens held out; in {folder}"
    )
    if settings.eval_every != 0 and not batches.held_out_tokens:
        console.say(
            "run: there is no held-out loss, since it began with --eval-every 0 or its corpus is tiny"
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
