"""The training step. The loop, the benchmarks, `tune` and `plan` all build it here, from the settings."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import shunter
from shunter.launch.data.batches import IGNORED, rows_at
from shunter.launch.data.corpus import Corpus
from shunter.launch.errors import UsageError, as_usage_errors
from shunter.launch.train import optimizer, overlap
from shunter.launch.train.accumulation import accumulating
from shunter.launch.train.model_source import ModelSource, Parameters, parameters_of, with_parameters
from shunter.launch.train.option_kinds import require_known
from shunter.launch.train.settings import Settings

type State = dict[str, Any]  # step, params and optimizer: what a checkpoint holds.
type Batch = dict[str, Any]  # Each array is [accumulate, rows, seq].
type Metrics = dict[str, Any]  # The scalars step, loss, grad_norm and applied.

_ROWS = ("data", "fsdp")
_AXES = {"batch": _ROWS, "length": "context", "heads": "tensor", "hidden": "tensor", "vocab": "tensor"}


class Step:
    """The jitted step and the shapes of its arguments. Making one allocates nothing and compiles nothing.

    Args:
        settings: The run's. `steps` and the learning rate are no part of the program.
        devices: By default all of the job's. They may be absent ones, which can only be compiled for.
        source: In place of `settings.model`.
        report: Receives each step's metrics through a tap. Under `stock` there is no tap.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        devices: Sequence[Any] | None = None,
        source: ModelSource | None = None,
        report: Callable[[Metrics], None] = lambda metrics: None,
    ) -> None:
        self.settings, self._report = settings, report
        self.source = source or ModelSource.find(settings.model)
        with as_usage_errors():
            self.mesh = shunter.mesh(axis_types=AxisType.Auto, devices=devices, **settings.mesh)
            rules = self.source.config.sharding_rules(self.mesh)
        self._check()
        on_cpu = self.mesh.devices.flat[0].platform == "cpu"
        self.precision = settings.precision or ("f32" if on_cpu else "bf16")
        dtype = jnp.float32 if self.precision == "f32" else jnp.bfloat16
        model = nnx.eval_shape(lambda: shunter.Llama(self.source.config, dtype=dtype, rngs=nnx.Rngs(0)))
        with as_usage_errors():
            parameters = parameters_of(shunter.shard(model, self.mesh, rules=rules))
        self._model = self._prepared(model)

        self.abstract_state: State = {
            "step": self._scalar(jnp.int32),
            "params": parameters,
            "optimizer": optimizer.abstract_moments(settings, parameters),
        }
        self.abstract_batch = self._abstract_batch()
        # (state, batch, learning rate) -> (state, metrics). Call it, or lower it, inside `scope`.
        self.jitted = jax.jit(
            self.train_step,
            donate_argnums=0,
            compiler_options=overlap.compiler_options(self.mesh, parameters, jnp.dtype(dtype).itemsize)
            | optimizer.compiler_options(settings),
        )
        # (parameters, batch) -> the sum of the losses, and how many there are.
        self.evaluate = jax.jit(self.held_out_step)

    @property
    def abstract_arguments(self) -> tuple[State, Batch, jax.ShapeDtypeStruct]:
        return self.abstract_state, self.abstract_batch, self._scalar(jnp.float32)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Sets the mesh and the choice of kernels."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh))
            if self.precision == "f32":
                # Accelerators would otherwise round the operands of a float32 matmul.
                stack.enter_context(jax.default_matmul_precision("float32"))
            if not self.settings.stock:
                named = dict(self.settings.implementation) or None
                # Told the layout, the ops use `shard_map` alone, which the compile cache can hold.
                stack.enter_context(shunter.options(implementation=named, axes=_AXES))
            yield

    def compile(self) -> jax.stages.Compiled:
        """Returns the step compiled, which needs no `scope`."""
        with self.scope(), _no_garbage_collection():
            return self.jitted.lower(*self.abstract_arguments).compile()

    def first_state(self) -> State:
        parameters = self.source.first_parameters(
            self.abstract_state["params"], self.mesh, self.settings.seed
        )
        moments = optimizer.first_moments(self.settings, parameters)
        step, count = shunter.shard_batch((np.int32(0), np.int32(0)), self.mesh)
        return {"step": step, "params": parameters, "optimizer": moments | {"count": count}}

    @functools.cached_property
    def own_rows(self) -> list[int]:
        """The rows of a step's batch that this rank reads."""
        size = self.settings.batch // self.settings.accumulate
        rows = shunter.local_rows(size, self.mesh)
        return [part * size + int(row) for part in range(self.settings.accumulate) for row in rows]

    def shard(self, rows: dict[str, np.ndarray]) -> Batch:
        """Makes a batch from this rank's `own_rows`."""
        shape = (self.settings.accumulate, -1, self.settings.seq)
        return shunter.shard_batch(
            {name: array.reshape(shape) for name, array in rows.items()}, self.mesh, axis=1
        )

    def random_batch(self, documents: int = 1, seed: int = 0) -> Batch:
        """Random tokens to measure the step with. A packed row holds `documents` of equal length."""
        size, seq = self.settings.batch, self.settings.seq
        tokens = np.random.default_rng(seed).integers(self.source.config.vocab_size, size=size * seq + 1)
        length = -(-seq // documents)
        starts = (np.arange(size)[:, None] * seq + np.arange(0, seq, length)).ravel()
        places = np.array(self.own_rows)[:, None] * seq + np.arange(seq + 1)
        return self.shard(rows_at(Corpus(tokens, starts), places, pack=self.settings.pack))

    def train_step(self, state: State, batch: Batch, learning_rate: jax.Array) -> tuple[State, Metrics]:
        parameters = state["params"]
        summed_loss, gradients = self._summed_gradients(parameters, batch)
        tokens = jnp.maximum(_count(batch), 1).astype(jnp.float32)
        loss = summed_loss / tokens
        parameters, moments, norm, applied = optimizer.apply(
            self.settings, parameters, state["optimizer"], gradients,
            tokens=tokens, loss=loss, learning_rate=learning_rate,
        )  # fmt: skip
        if "optimizer" not in self.settings.offload:
            moments |= {name: self._laid_out(moments[name]) for name in ("mu", "nu")}
        metrics = {"step": state["step"] + 1, "loss": loss, "grad_norm": norm, "applied": applied}
        if not self.settings.stock:
            # A step is timed by the arrival of its metrics, which are known before the update is done.
            metrics, parameters = jax.lax.optimization_barrier((metrics, parameters))
            metrics = shunter.host.tap(self._report, metrics)
        return {
            "step": state["step"] + 1,
            "params": self._laid_out(parameters),
            "optimizer": moments,
        }, metrics

    def held_out_step(self, parameters: Parameters, batch: Batch) -> tuple[jax.Array, jax.Array]:
        return jax.lax.map(functools.partial(self._summed_loss, parameters), batch).sum(), _count(batch)

    def _summed_loss(self, parameters: Parameters, part: Batch) -> jax.Array:
        return with_parameters(self._model, parameters).loss(**part, reduction="sum")

    def _summed_gradients(self, parameters: Parameters, batch: Batch) -> tuple[jax.Array, Parameters]:
        if self.settings.accumulate == 1:
            only = jax.tree.map(lambda array: array[0], batch)
            loss, gradients = jax.value_and_grad(self._summed_loss)(parameters, only)
            return loss, self._laid_out(gradients)

        def add_part(sums: Parameters, part: Batch) -> tuple[Parameters, jax.Array]:
            def summed_loss(parameters: Parameters) -> jax.Array:
                alone = self.mesh.size == self.mesh.shape["tensor"]
                return accumulating(self._model, parameters, sums, at_once=alone).loss(
                    **part, reduction="sum"
                )

            loss, sums_after = jax.value_and_grad(summed_loss)(parameters)
            return self._laid_out(sums_after), loss

        sums, losses = jax.lax.scan(add_part, self._laid_out(jax.tree.map(jnp.zeros_like, parameters)), batch)
        return losses.sum(), sums

    def _laid_out(self, tree: Parameters) -> Parameters:
        if self.mesh.size == 1:
            return tree
        specs = {path: like.sharding.spec for path, like in self.abstract_state["params"].items()}
        return jax.lax.with_sharding_constraint(tree, specs)

    def _prepared(self, model: Any) -> Any:
        if not self.settings.stock:
            quantize = "fp8" if self.precision == "fp8" else None
            model = shunter.swap(model, rules=shunter.Llama.swap_rules(), quantize=quantize)
        if (parked := "activations" in self.settings.offload) or self.settings.remat:
            model.wrap_blocks(lambda block: shunter.remat(block, offload=parked))
        return model

    def _scalar(self, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), dtype, sharding=NamedSharding(self.mesh, PartitionSpec()))

    def _abstract_batch(self) -> Batch:
        settings = self.settings
        spec = PartitionSpec(None, _ROWS, *["context"] * (self.mesh.shape["context"] > 1))
        shape = (settings.accumulate, settings.batch // settings.accumulate, settings.seq)
        names = ("tokens", "labels", *("positions", "segment_ids") * settings.pack)
        return dict.fromkeys(
            names, jax.ShapeDtypeStruct(shape, jnp.int32, sharding=NamedSharding(self.mesh, spec))
        )

    def _check(self) -> None:
        settings, sizes = self.settings, self.mesh.shape
        if settings.batch % (parts := settings.accumulate * sizes["data"] * sizes["fsdp"]):
            among = [f"{axis}={sizes[axis]}" for axis in _ROWS if sizes[axis] > 1]
            among += [f"--accumulate {settings.accumulate}"] * (settings.accumulate > 1)
            raise UsageError(
                f"--batch {settings.batch} does not divide over {' and '.join(among)}. "
                f"Use a multiple of {parts}, such as {settings.batch + -settings.batch % parts}."
            )
        if settings.seq % (pieces := sizes["context"]):
            raise UsageError(
                f"--seq {settings.seq} does not divide over context={pieces}. "
                f"Use a multiple of {pieces}, such as {settings.seq + -settings.seq % pieces}."
            )
        if settings.implementation:
            require_known("--implementation", settings.implementation, shunter.ops.__all__)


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
