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
from flax.nnx.traversals import flatten_mapping, unflatten_mapping
from jax.sharding import NamedSharding, PartitionSpec

import shunter
from shunter.launch.data.batches import IGNORED, rows_at
from shunter.launch.data.corpus import Corpus
from shunter.launch.errors import as_usage_errors
from shunter.launch.train import adapters, blocks, compiler_options, master_weights, optimizer
from shunter.launch.train.accumulation import accumulating
from shunter.launch.train.recipe import Recipe
from shunter.launch.train.stacking import Stacking
from shunter.launch.train.state import State, Weights, split
from shunter.runtime.sharding.axes import batch_axes, op_axes

type Batch = dict[str, Any]  # Each array is [accumulate, rows, seq].
type Metrics = dict[str, Any]  # The scalars step, loss, grad_norm and applied, and the model's auxiliary.
type Losses = tuple[jax.Array, dict[str, jax.Array]]  # Cross entropy's sum, and the model's auxiliary values.


class Step:
    """The jitted step and the shapes of its arguments. Making one allocates nothing and compiles nothing.

    Args:
        recipe: Its number of steps, learning rate and seed are no part of the program.
        report: Receives each step's metrics through a tap. Under `--stock` there is no tap.
    """

    def __init__(self, recipe: Recipe, report: Callable[[Metrics], None] = lambda metrics: None) -> None:
        self.recipe, self._report = recipe, report
        self._settings, self._mesh = recipe.settings, recipe.mesh
        # Then no gradient waits for a collective, which should run beside the next block.
        self._is_alone = self._mesh.size == self._mesh.shape["tensor"]
        model = _abstract_model(recipe)
        options = compiler_options.for_step(recipe, model.layers[0])
        self.stacking = Stacking(recipe.stages)
        model = self.stacking.model(model, remat=self._settings.remat)
        trainable = nnx.LoRAParam if self._settings.lora else recipe.source.trainable
        self._graph, params, self.abstract_frozen = split(model, trainable)
        count = self._abstract((), jnp.int32)
        moments = optimizer.abstract_state(self._settings, params, count)
        self.abstract_state = State(step=count, params=params, optimizer=moments)
        rounds = self._settings.precision != "f32" and not self._settings.stock
        self._rounded = [path for path in flatten_mapping(params) if rounds and model.reads_rounded(path)]

        # Call these, or lower them, inside `scope`.
        self.jitted = jax.jit(self.train_step, donate_argnums=0, compiler_options=options)
        self.evaluate = jax.jit(self.held_out_step)

    def working(self, state: State) -> State:
        """The state as `train_step` takes and returns it. This uses up `state`."""
        if "remainders" in state or not self._rounded:
            return state
        params, remainders = master_weights.split(state["params"], self._rounded)
        state = state | {"params": params, "remainders": remainders}
        return master_weights.offloaded(state) if "optimizer" in self._settings.offload else state

    @staticmethod
    def stored(state: State) -> State:
        """The state as a checkpoint holds it, like `abstract_state`. This uses up `state`."""
        params = master_weights.joined(state["params"], state.get("remainders", {}))
        return State(step=state["step"], params=params, optimizer=state["optimizer"])

    def train_step(
        self, state: State, frozen: Weights, batch: Batch, learning_rate: jax.Array
    ) -> tuple[State, Metrics]:
        (summed_loss, auxiliary), gradients = self._summed_gradients(state["params"], frozen, batch)
        tokens = jnp.maximum(_count(batch), 1).astype(jnp.float32)
        loss = summed_loss / tokens
        state, norm, applied = optimizer.apply(
            self._settings, state, gradients, tokens=tokens, loss=loss, learning_rate=learning_rate
        )
        state["params"] = self._like_params(state["params"])
        if "optimizer" not in self._settings.offload:
            moments = state["optimizer"]
            state["optimizer"] = moments._replace(
                mu=self._like_params(moments.mu), nu=self._like_params(moments.nu)
            )
            if self._rounded:
                state["remainders"] = self._like_params(state["remainders"])
        metrics = {"step": state["step"], "loss": loss, "grad_norm": norm, "applied": applied}
        if auxiliary:
            metrics["auxiliary"] = auxiliary
        if not self._settings.stock:
            # A step is timed by the arrival of its metrics, which are known before the update is done.
            metrics, state["params"] = jax.lax.optimization_barrier((metrics, state["params"]))
            metrics = shunter.host.tap(self._report, metrics)
        return state, metrics

    def held_out_step(self, params: Weights, frozen: Weights, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """The sum of the losses, and how many there are."""
        sums = jax.lax.map(lambda part: self._summed_loss(params, frozen, part)[0], batch)
        return sums.sum(), _count(batch)

    def _summed_loss(self, params: Weights, frozen: Weights, part: Batch) -> Losses:
        model = nnx.merge(self._graph, params, frozen)
        if not self._settings.stock and self.recipe.stages.devices == 1:
            in_order = self._is_alone and bool(self._settings.saving_flags) and not self._settings.lora
            model.layers = nnx.List(blocks.Shared(block, in_order=in_order) for block in model.layers)
        return _losses(model, part)

    def _summed_gradients(self, params: Weights, frozen: Weights, batch: Batch) -> tuple[Losses, Weights]:
        if self._settings.accumulate == 1:
            only = jax.tree.map(lambda array: array[0], batch)
            gradients, losses = jax.grad(
                lambda params: _objective(self._summed_loss(params, frozen, only), batch), has_aux=True
            )(params)
            return losses, self._like_params(jax.tree.map(jnp.float32, gradients))

        def add_part(sums: Weights, part: Batch) -> tuple[Weights, Losses]:
            def objective(sums: Weights) -> tuple[jax.Array, Losses]:
                model = accumulating(self._graph, params, frozen, sums, at_once=self._is_alone)
                return _objective(_losses(model, part), batch)

            sums_after, losses = jax.grad(objective, has_aux=True)(sums)
            return self._like_params(sums_after), losses

        zeros = jax.tree.map(lambda like: jnp.zeros_like(like, jnp.float32), params)
        scan = functools.partial(shunter.accumulate, hoist=self._settings.hoists)
        sums, losses = (jax.lax.scan if self._settings.stock else scan)(
            add_part, self._like_params(zeros), batch
        )
        return jax.tree.map(jnp.sum, losses), sums

    def _like_params(self, tree: Weights) -> Weights:
        """Constrains each array to its parameter's sharding."""
        if self._mesh.size == 1:
            return tree
        like = flatten_mapping(self.abstract_state["params"])
        specs = unflatten_mapping({path: like[path].sharding.spec for path in flatten_mapping(tree)})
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
                stack.enter_context(
                    shunter.options(implementation=named, axes=op_axes(self._mesh.axis_names))
                )
            yield

    def compile(self) -> jax.stages.Compiled:
        """Returns `train_step` compiled, which needs no `scope`."""
        with self.scope(), _no_garbage_collection():
            return self.jitted.lower(*self.abstract_arguments).compile()

    @functools.cached_property
    def abstract_arguments(self) -> tuple[State, Weights, Batch, jax.ShapeDtypeStruct]:
        settings = self._settings
        shape = (settings.accumulate, settings.batch // settings.accumulate, settings.seq)
        array = self._abstract(
            shape,
            jnp.int32,
            None,
            batch_axes(self._mesh.shape),
            *["context"] * (self._mesh.shape["context"] > 1),
        )
        batch = dict.fromkeys(self._batch_keys, array)
        return self.working(self.abstract_state), self.abstract_frozen, batch, self._abstract((), jnp.float32)

    @property
    def _batch_keys(self) -> list[str]:
        pack = self._settings.pack
        return [
            "tokens",
            "labels",
            *["positions"] * (pack or self.recipe.has_examples),
            *["segment_ids"] * pack,
        ]

    def _abstract(self, shape: tuple[int, ...], dtype: Any, *axes: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self._mesh, PartitionSpec(*axes)))

    def first_weights(
        self, like: Weights, see: Callable[[str, jax.Array], None] = lambda *_: None
    ) -> Weights:
        """The values that a run begins with, for `abstract_frozen` or the `params` of `abstract_state`.

        `see` gets the name and the values of each of the model's own, before any is rounded.
        """
        by_layer = self.stacking.by_layer(like)
        weights = adapters.first_weights(self.recipe.source, by_layer, self._settings.seed, see)
        return self.stacking.stacked(weights, like)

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
        rows = rows_at(Corpus(tokens, starts), places, pack="positions" in self._batch_keys)
        return self.shard({name: rows[name] for name in self._batch_keys})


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
    if recipe.stages.devices > 1:
        return model  # The pipeline decides what its stages keep.
    whole, norms = settings.recomputed(config.layers)
    model.wrap_blocks(lambda block: shunter.remat(block, offload="activations" in settings.offload), whole)
    for index in range(whole, config.layers):
        if index < whole + norms:
            model.layers[index] = shunter.remat(model.layers[index], policy="norms")
        elif config.qk_norm and not settings.stock:  # Or queries and keys are kept both before and after it.
            model.layers[index] = shunter.remat(model.layers[index], only="self_attn", policy="norms")
    return model


def _losses(model: Any, part: Batch) -> Losses:
    return model.loss(**part, reduction="sum", return_auxiliary=True)


def _objective(of_part: Losses, batch: Batch) -> tuple[jax.Array, Losses]:
    """One part's share of what is minimised, times the tokens of `batch`, and its share of what is logged.

    The auxiliary values are averaged over those rows of the whole batch that are not all padding.
    """
    summed, of_rows = of_part
    rows = jnp.maximum((batch["labels"] != IGNORED).any(-1).sum(), 1)
    shares = {name: values.sum() / rows for name, values in of_rows.items()}
    return summed + _count(batch) * shares["auxiliary_loss"] if shares else summed, (summed, shares)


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
