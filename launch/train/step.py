"""The training step of a recipe. The loop, the benchmarks, `tune` and `plan` all build it here."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import shunter
from shunter.launch.data.batches import IGNORED, rows_at
from shunter.launch.data.corpus import Corpus
from shunter.launch.errors import as_usage_errors
from shunter.launch.train import adapters, optimizer, overlap
from shunter.launch.train.accumulation import accumulating
from shunter.launch.train.recipe import Recipe
from shunter.launch.train.state import State, Weights, split
from shunter.runtime.sharding.axes import BATCH_AXES, op_axes

type Batch = dict[str, Any]  # Each array is [accumulate, rows, seq].
type Metrics = dict[str, Any]  # The scalars step, loss, grad_norm and applied.


class Step:
    """The jitted step and the shapes of its arguments. Making one allocates nothing and compiles nothing.

    Args:
        recipe: Its number of steps, learning rate and seed are no part of the program.
        report: Receives each step's metrics through a tap. Under `--stock` there is no tap.
    """

    def __init__(self, recipe: Recipe, report: Callable[[Metrics], None] = lambda metrics: None) -> None:
        self.recipe, self._report = recipe, report
        self._settings, self._mesh = recipe.settings, recipe.mesh
        model = _abstract_model(recipe)
        trainable = nnx.LoRAParam if self._settings.lora else recipe.source.trainable
        self._graph, params, self.abstract_frozen = split(model, trainable)
        count = self._abstract((), jnp.int32)
        moments = optimizer.abstract_state(self._settings, params, count)
        self.abstract_state = State(step=count, params=params, optimizer=moments)

        options = overlap.compiler_options(recipe, model.layers[0]) | optimizer.compiler_options(
            self._settings
        )
        # Call these, or lower them, inside `scope`.
        self.jitted = jax.jit(self.train_step, donate_argnums=0, compiler_options=options)
        self.evaluate = jax.jit(self.held_out_step)

    def train_step(
        self, state: State, frozen: Weights, batch: Batch, learning_rate: jax.Array
    ) -> tuple[State, Metrics]:
        summed_loss, gradients = self._summed_gradients(state["params"], frozen, batch)
        tokens = jnp.maximum(_count(batch), 1).astype(jnp.float32)
        loss = summed_loss / tokens
        params, moments, norm, applied = optimizer.apply(
            self._settings, state, gradients, tokens=tokens, loss=loss, learning_rate=learning_rate
        )
        if "optimizer" not in self._settings.offload:
            moments = moments._replace(mu=self._like_params(moments.mu), nu=self._like_params(moments.nu))
        metrics = {"step": state["step"] + 1, "loss": loss, "grad_norm": norm, "applied": applied}
        if not self._settings.stock:
            # A step is timed by the arrival of its metrics, which are known before the update is done.
            metrics, params = jax.lax.optimization_barrier((metrics, params))
            metrics = shunter.host.tap(self._report, metrics)
        return State(step=state["step"] + 1, params=self._like_params(params), optimizer=moments), metrics

    def held_out_step(self, params: Weights, frozen: Weights, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """The sum of the losses, and how many there are."""
        return jax.lax.map(functools.partial(self._summed_loss, params, frozen), batch).sum(), _count(batch)

    def _summed_loss(self, params: Weights, frozen: Weights, part: Batch) -> jax.Array:
        return nnx.merge(self._graph, params, frozen).loss(**part, reduction="sum")

    def _summed_gradients(self, params: Weights, frozen: Weights, batch: Batch) -> tuple[jax.Array, Weights]:
        if self._settings.accumulate == 1:
            only = jax.tree.map(lambda array: array[0], batch)
            loss, gradients = jax.value_and_grad(self._summed_loss)(params, frozen, only)
            return loss, self._like_params(gradients)

        def add_part(sums: Weights, part: Batch) -> tuple[Weights, jax.Array]:
            def summed_loss(params: Weights) -> jax.Array:
                alone = self._mesh.size == self._mesh.shape["tensor"]
                model = accumulating(self._graph, params, frozen, sums, at_once=alone)
                return model.loss(**part, reduction="sum")

            loss, sums_after = jax.value_and_grad(summed_loss)(params)
            return self._like_params(sums_after), loss

        sums, losses = jax.lax.scan(add_part, self._like_params(jax.tree.map(jnp.zeros_like, params)), batch)
        return losses.sum(), sums

    def _like_params(self, tree: Weights) -> Weights:
        """Constrains each array to its parameter's sharding."""
        if self._mesh.size == 1:
            return tree
        specs = jax.tree.map(lambda like: like.sharding.spec, self.abstract_state["params"])
        return jax.lax.with_sharding_constraint(tree, specs)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Sets the mesh and the choice of kernels."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh))
            if self._settings.precision == "f32":
                # Accelerators would otherwise round the operands of a float32 matmul.
                stack.enter_context(jax.default_matmul_precision("float32"))
            if not self._settings.stock:
                named = dict(self._settings.implementation) or None
                # Told the layout, the ops use `shard_map` alone, which the compile cache can hold.
                stack.enter_context(shunter.options(implementation=named, axes=op_axes()))
            yield

    def compile(self) -> jax.stages.Compiled:
        """Returns `train_step` compiled, which needs no `scope`."""
        with self.scope(), _no_garbage_collection():
            return self.jitted.lower(*self.abstract_arguments).compile()

    @property
    def abstract_arguments(self) -> tuple[State, Weights, Batch, jax.ShapeDtypeStruct]:
        settings = self._settings
        shape = (settings.accumulate, settings.batch // settings.accumulate, settings.seq)
        array = self._abstract(
            shape, jnp.int32, None, BATCH_AXES, *["context"] * (self._mesh.shape["context"] > 1)
        )
        batch = dict.fromkeys(("tokens", "labels", *("positions", "segment_ids") * settings.pack), array)
        return self.abstract_state, self.abstract_frozen, batch, self._abstract((), jnp.float32)

    def _abstract(self, shape: tuple[int, ...], dtype: Any, *axes: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self._mesh, PartitionSpec(*axes)))

    def first_weights(
        self, like: Weights, see: Callable[[str, jax.Array], None] = lambda *_: None
    ) -> Weights:
        """The values that a run begins with, for `abstract_frozen` or the `params` of `abstract_state`.

        `see` gets the name and the values of each of the model's own, before any is rounded.
        """
        return adapters.first_weights(self.recipe.source, like, self._settings.seed, see)

    def first_state(self, see: Callable[[str, jax.Array], None] = lambda *_: None) -> State:
        params = self.first_weights(self.abstract_state["params"], see)
        step, count = shunter.shard_batch((np.int32(0), np.int32(0)), self._mesh)
        return State(step=step, params=params, optimizer=optimizer.first_state(self._settings, params, count))

    @functools.cached_property
    def own_rows(self) -> list[int]:
        """The rows of a step's batch that this rank reads."""
        size = self._settings.batch // self._settings.accumulate
        rows = shunter.local_rows(size, self._mesh)
        return [part * size + int(row) for part in range(self._settings.accumulate) for row in rows]

    def shard(self, rows: dict[str, np.ndarray]) -> Batch:
        """Makes a batch from this rank's `own_rows`."""
        shape = (self._settings.accumulate, -1, self._settings.seq)
        return shunter.shard_batch(
            {name: array.reshape(shape) for name, array in rows.items()}, self._mesh, axis=1
        )

    def random_batch(self, documents: int = 1) -> Batch:
        """Random tokens to measure the step with. A packed row holds `documents` of equal length."""
        size, seq = self._settings.batch, self._settings.seq
        tokens = np.random.default_rng(0).integers(self.recipe.source.config.vocab_size, size=size * seq + 1)
        length = -(-seq // documents)
        starts = (np.arange(size)[:, None] * seq + np.arange(0, seq, length)).ravel()
        places = np.array(self.own_rows)[:, None] * seq + np.arange(seq + 1)
        return self.shard(rows_at(Corpus(tokens, starts), places, pack=self._settings.pack))


def _abstract_model(recipe: Recipe) -> Any:
    """The model as the step runs it: sharded, on fused kernels, and recomputed if asked. It has no values."""
    settings, config = recipe.settings, recipe.source.config
    model = nnx.eval_shape(lambda: shunter.Decoder(config, dtype=recipe.dtype, rngs=nnx.Rngs(0)))
    rules = config.sharding_rules(recipe.mesh)
    if settings.lora:
        model, rules = adapters.added(model, settings), rules | adapters.SHARDING_RULES
    with as_usage_errors():
        model = shunter.shard(model, recipe.mesh, rules=rules)
    if not settings.stock:
        quantize = "fp8" if settings.precision == "fp8" else None
        model = shunter.swap(
            model, rules=model.swap_rules(skip_ignored=recipe.has_examples), quantize=quantize
        )
    if (offloaded := "activations" in settings.offload) or settings.remat:
        model.wrap_blocks(lambda block: shunter.remat(block, offload=offloaded))
    return model


def _count(batch: Batch) -> jax.Array:
    return jnp.sum(batch["labels"] != IGNORED)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Tracing keeps nearly all that it makes, and the collector would spend a fifth of the time on it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
