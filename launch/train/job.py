"""`shunter train` from top to bottom: resolve the settings, read the data, compile, make the state, loop."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax

import shunter
from shunter.launch.console import Console
from shunter.launch.distributed import pinning, ranks
from shunter.launch.errors import UsageError, as_usage_errors
from shunter.launch.train import base_weights, compiled_programs, memory, preview, run_folder, run_record
from shunter.launch.train.fitting import Fitting, Ranking
from shunter.launch.train.health import Health
from shunter.launch.train.loop import Loop
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.preemption import Preemption
from shunter.launch.train.recipe import Recipe
from shunter.launch.train.recorder import Recorder
from shunter.launch.train.run_data import RunData
from shunter.launch.train.run_folder import RunFolder
from shunter.launch.train.saves import Saves
from shunter.launch.train.settings import SAVINGS, Settings
from shunter.launch.train.step import Step


def run(settings: Settings, preemption: Preemption, ranking: Ranking, open_settings: frozenset[str]) -> int:
    """Sets up a process of its own, and trains in it. Returns the exit status."""
    _set_defaults()
    shunter.init(settings=dataclasses.asdict(settings))
    source = ModelSource.find(settings.model)
    if ("optimizer" in settings.offload or "offload" in open_settings) and not settings.lora:
        # XLA reads the limit once, when it is first asked for devices.
        pinning.make_room(source.config.parameter_count, perhaps="offload" in open_settings)
    return train(Recipe.resolve(settings, source=source, open_settings=open_settings), preemption, ranking)


def train(recipe: Recipe, preemption: Preemption, ranking: Ranking) -> int:
    """Trains, or resumes, and returns the exit status. Every rank calls it."""
    console = Console(silent=jax.process_index() > 0)
    data = RunData.load(recipe, console)
    recipe, settings = data.recipe, data.recipe.settings
    recorder = Recorder(settings, console)
    build = functools.partial(Step, report=recorder.record)
    fitting = Fitting(recipe, ranking, console)
    step = build(fitting.first_choice())

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(run_folder.opened(recipe, data))
        _introduce(step, data, folder, console)
        checkpoints = stack.enter_context(shunter.Checkpoints(folder.path / "checkpoints", keep=None))
        saves = Saves(folder, settings, checkpoints)

        # Compiled before any state is made, so that a step that does not fit is refused early.
        stack.enter_context(fitting.naming_exhaustion())
        with as_usage_errors():
            while leaner := fitting.next_choice(compiled := _compile(step, console)):
                step = build(leaner)
        folder.record["settings"] |= {name: getattr(step.recipe.settings, name) for name in SAVINGS}

        # Frozen weights come from the model at every start, and the state from a checkpoint if there is one.
        checksums = base_weights.Checksums()
        frozen = step.first_weights(step.abstract_frozen, checksums.see)
        vocab_size = recipe.source.config.vocab_size
        health = Health(vocab_size, ranks.on_first(lambda: Health.of_run(folder.path, vocab_size).first_loss))
        loop = Loop(step, compiled, frozen, data, recorder, saves, preemption, console, health)
        record = folder.record
        if ranks.on_first(checkpoints.steps):
            record["weights"] = base_weights.check(record.get("weights"), step, checksums, folder.path)
        stacked = functools.partial(step.stacking.stacked, like=step.abstract_state)
        stored = step.stacking.by_layer(step.abstract_state)
        done, state = saves.resume(stored, lambda state, done: loop.is_sound(stacked(state), done))
        if done >= settings.steps:
            console.say(
                f"{folder.path} is already at step {done}. Give more --steps or --epochs to train on."
            )
            return 0

        # Up to here, a run that has trained is as it was.
        ranks.on_first(lambda: saves.prepare(step.abstract_state, done))
        if done:
            console.say(f"resuming from step {done}")
            state = stacked(state)
        else:
            if ranks.on_first(lambda: run_record.has_steps(folder.path)):
                console.say(f"starting again from step 1: {folder.path} ended before its first checkpoint")
            state, record["weights"] = base_weights.first_state(step, checksums)
        ranks.on_first(lambda: run_folder.commit(folder.path, record | {"known_good": done}, data))
        if jax.process_index() == 0:
            stack.enter_context(recorder.writing(folder.path, done))
        return loop.run(state, done)


def _set_defaults() -> None:
    memory.take_most_of_a_gpu()
    # `explain` reads the metadata, which would otherwise be that of whichever run compiled the program.
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(compiled_programs.folder()))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def _introduce(step: Step, data: RunData, folder: RunFolder, console: Console) -> None:
    recipe, settings, mesh = step.recipe, step.recipe.settings, step.recipe.mesh
    axes = ",".join(f"{axis}={size}" for axis, size in mesh.shape.items() if size > 1)
    console.say(
        f"model: {settings.model}, {recipe.source.config.parameter_count:,} parameters, "
        f"{settings.precision}, on {mesh.size} x {mesh.devices.flat[0].device_kind}"
        + (f" ({axes})" if axes else "")
    )
    if recipe.stages.devices > 1:
        console.say(f"pipeline: {recipe.stages}")
    if settings.lora:
        trained = sum(leaf.size for leaf in jax.tree.leaves(step.abstract_state["params"]))
        console.say(f"lora: rank {settings.lora}, with {trained:,} parameters to train")
    console.say(f"{preview.schedule(data)}, at --lr {settings.lr:g}; in {folder.path}")
    if settings.eval_every != 0 and not data.held_out.held_out_tokens:
        console.say(
            "run: there is no held-out loss, since it began with --eval-every 0 or its corpus is tiny"
        )
    if step.recipe.settings != data.recipe.settings:
        console.say(f"to fit: {' '.join(settings.saving_flags)}")
    for change in folder.changes:
        console.say(f"changed: {change}")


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
    settings = step.recipe.settings
    with _torch_hidden(), pinning.meanwhile(step.abstract_arguments[0]):
        compiled = step.compile()
    if settings.stock:
        console.say("kernels: none of shunter's (--stock)")
        return compiled
    report = shunter.explain(compiled)
    # To the ops a name is only a preference.
    for kernel in report.to_dict()["kernels"]:
        if (named := settings.implementation.get(kernel["op"])) not in (None, kernel["implementation"]):
            raise UsageError(
                f"--implementation {kernel['op']}={named} cannot serve: {kernel['reason']}. "
                f"Name {kernel['implementation']}, or leave the choice to the runtime."
            )
    console.say(f"kernels: {report.summary()}")
    return compiled
