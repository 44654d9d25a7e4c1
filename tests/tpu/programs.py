"""Programs for TPUs that are not present. By default `build` compiles them, in the process of libtpu.py."""

import dataclasses
import functools
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shunter
from shunter import ops
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.recipe import Recipe
from shunter.launch.train.settings import Settings
from shunter.launch.train.step import Step
from tests.support.targets import devices_for

BF16, F32, I32 = jnp.bfloat16, jnp.float32, jnp.int32
Shape = jax.ShapeDtypeStruct

CALLS = {
    "attention": {"attention", "attention_dq", "attention_dkv"},
    "rms_norm": {"rms_norm", "rms_norm_backward"},
    "gated_mlp": {"gated_mlp", "gated_mlp_backward"},
    "linear_cross_entropy": {"cross_entropy", "cross_entropy_backward"},
}
EVERY_CALL = set().union(*CALLS.values())
SIZES = [("v5e", "llama-1b"), ("v5p", "llama-8b"), ("v6e", "llama-3b")]
SMALL = {"layers": 1, "features": 256, "hidden_features": 512, "vocab_size": 1024}


def _summary(compiled):
    text = compiled.as_text()
    return shunter.explain(compiled).to_dict() | {
        "calls": {re.sub(r"[.\d]+$", "", name) for name in re.findall(r'%(\S+) = .*"tpu_custom_call"', text)},
        "threads": set(re.findall(r'execution_thread="(\w+)"', text)),
        "uses_host_memory": "S(5)" in text,
        "gathered": set(re.findall(r"\[([\d,]+)\]\S* (?:all-gather|all-gather-done|all-to-all)\(", text)),
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }


def _compile(target, fn, *args, spec=P()):  # noqa: B008
    mesh = Mesh(devices_for(target), "x")
    args = jax.tree.map(lambda x: x if x.sharding else x.update(sharding=NamedSharding(mesh, spec)), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return _summary(jax.jit(fn).lower(*args).compile())


def _both_passes(fn, trained):
    def run(*args):
        out, pull_back = jax.vjp(lambda *leading: fn(*leading, *args[trained:]), *args[:trained])
        return out, pull_back(out)

    return run


def _rms_norm(x, scale, residual):
    return ops.rms_norm(x, scale, residual=residual)


def _packed_attention(query, key, value, ids):
    return ops.attention(query, key, value, is_causal=True, segment_ids=ids)


def kernel(chip, op, preset, build=_compile):
    config = shunter.LlamaConfig.preset(preset)
    features, hidden = config.features, config.hidden_features
    x, ids = Shape((2, 4096, features), BF16), Shape((2, 4096), I32)
    query, key = (Shape((2, 4096, heads, config.head_dim), BF16) for heads in (config.heads, config.kv_heads))
    wide, down = Shape((features, hidden), F32), Shape((hidden, features), F32)
    fn, *args = {
        "attention": (_both_passes(_packed_attention, 3), query, key, key, ids),
        "rms_norm": (_both_passes(_rms_norm, 3), x, Shape((features,), F32), x),
        "gated_mlp": (_both_passes(ops.gated_mlp, 4), x, wide, wide, down),
        "linear_cross_entropy": (
            _both_passes(ops.linear_cross_entropy, 2),
            x,
            Shape((config.vocab_size, features), F32),
            ids,
        ),
    }[op]
    with shunter.options("mosaic_tpu", strict=True):
        return build(chip, fn, *args)


def odd_sizes_and_every_option(chip, build=_compile):
    def attention(query, key, value, mask, ids, lengths, rng):
        settings = {"local_window_size": 90, "soft_cap": 30.0, "dropout_rate": 0.1, "dropout_rng": rng}
        lengths = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        out = ops.attention(query, key, value, mask=mask, segment_ids=ids, **lengths, **settings)
        return ops.attention(out.astype(F32), key, value, mask=mask[:, :, :1])

    def rest(x, scale, wide, table, labels):
        x = ops.gated_mlp(_rms_norm(x, scale, x)[0], wide, wide, wide.T, activation="gelu_exact")
        x = ops.gated_mlp(x.astype(BF16), wide, wide, wide.T, activation="gelu")
        settings = {"soft_cap": 30.0, "z_loss": 1e-4, "label_smoothing": 0.1, "reduction": "none"}
        return ops.linear_cross_entropy(x, table, labels, dtype=F32, **settings)

    key, ids = Shape((2, 129, 1, 72), BF16), Shape((2, 129), I32)
    masks = Shape((2, 1, 129, 129), bool), ids, Shape((2,), I32), Shape((2,), jnp.uint32)
    shapes = (2, 129, 100), (100,), (100, 300), (301, 100)
    with shunter.options("mosaic_tpu", strict=True), jax.default_matmul_precision("float32"):
        return build(
            chip,
            lambda first, second: (_both_passes(attention, 3)(*first), _both_passes(rest, 4)(*second)),
            (Shape((2, 129, 3, 72), BF16), key, key, *masks),
            (*(Shape(shape, F32) for shape in shapes), ids),
        )


def defaults(target, axes):
    """What `explain` says of a program on the CPU's devices, with backends left to the runtime."""

    def layer(x, ids):
        query = ops.rms_norm(x).reshape(*ids.shape, 1, -1)
        return ops.linear_cross_entropy(_packed_attention(query, query, query, ids)[:, :, 0], x[0, :256], ids)

    mesh = shunter.mesh(data=4)
    args = (
        Shape(shape, dtype, sharding=NamedSharding(mesh, P("data")))
        for shape, dtype in [((4, 1024, 128), BF16), ((4, 1024), I32)]
    )
    with jax.set_mesh(mesh), shunter.options(axes=axes):
        return shunter.explain(layer, *args, target=target).to_dict()


def example(chip, build=_compile):
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "kernel_tpu.py"))
    return build(
        chip, jax.grad(functools.partial(names["loss"], names["op"])), *[Shape((1000, 4096), F32)] * 2
    )


def step(target, **settings):
    return _summary(trainer_step(devices_for(target), **settings).compile())


def trainer_step(devices, *, config=None, seq=4096, **settings):
    """That of llama-1b, with `config` changed."""
    source = ModelSource("model", dataclasses.replace(shunter.LlamaConfig.preset("llama-1b"), **config or {}))
    settings = Settings.for_model("llama-1b", batch=4, seq=seq, **settings)
    return Step(Recipe.resolve(settings, devices=devices, source=source))


def embedding(chip, features, build=_compile):
    """Flax's own module, placed, with its gradient."""
    module = nnx.eval_shape(lambda: nnx.Embed(32768, features, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(shunter.place("sparsecore")(module))

    def loss(state, tokens):
        return jnp.sum(nnx.merge(graph, state)(tokens) ** 2)

    return build(
        chip,
        jax.value_and_grad(loss),
        jax.tree.map(lambda x: Shape(x.shape, x.dtype), state),
        Shape((4, 1024), I32),
    )


def on_sparse_cores(chip, name, build=_compile):
    fn = {
        "psum": lambda x: jax.lax.psum(2 * x, "x") + 1,
        "psum_scatter": lambda x: jax.lax.psum_scatter(x, "x", tiled=True),
        "all_gather": lambda x: jax.lax.all_gather(x, "x", tiled=True),
        "psum of a scalar": lambda x: x / jax.lax.psum(x.sum(), "x"),
        "x + x": lambda x: x + x,
    }[name]
    on_shards = jax.shard_map(shunter.place("sparsecore")(fn), in_specs=P("x"), out_specs=P("x"))
    return build(f"{chip}x4", on_shards, Shape((1024, 512), F32), spec=P("x"))


def on_host(chip, build=_compile):
    region = shunter.place("host")(jnp.sin)
    return build(chip, jax.grad(lambda x: jnp.sum(region(2 * x) ** 2)), Shape((1024, 512), F32))


def offloaded_activations(chip, build=_compile):
    layer = shunter.remat(lambda x, weight: jnp.tanh(x @ weight), offload=True)

    def loss(weights, x):
        return jnp.sum(jax.lax.scan(lambda x, weight: (layer(x, weight), None), x, weights)[0] ** 2)

    return build(chip, jax.grad(loss), Shape((3, 512, 512), F32), Shape((1024, 512), F32))


def however_sharded(way):
    """Rows over one axis and the vocabulary over another, with no mesh set and no `options(axes=)`."""
    kind = AxisType.Explicit if way == "explicit" else AxisType.Auto
    mesh = shunter.mesh(data=2, tensor=2, devices=devices_for("v5ex4"), axis_types=kind)
    shardings = tuple(NamedSharding(mesh, P(axis)) for axis in ("data", "tensor", "data"))
    args = Shape((4, 64, 128), BF16), Shape((512, 128), F32), Shape((4, 64), I32)
    step = jax.grad(ops.linear_cross_entropy, (0, 1))
    args = (arg.update(sharding=sharding) for arg, sharding in zip(args, shardings, strict=True))
    return _summary(jax.jit(step).lower(*args).compile())
