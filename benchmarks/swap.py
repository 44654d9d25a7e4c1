"""`swap` alone, on three plain Flax models: the time for the loss and its gradients.

There are two peers. One is the model unchanged. The other is the model set to
cuDNN attention by hand, by someone who knows what the mask means: cuDNN gets `is_causal` or the rows'
lengths, and never a dense mask.
"""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import shunter
from benchmarks.harness import Row, check, race
from benchmarks.plain_models import Decoder, Encoder, Size, VisionTransformer
from shunter.runtime import private_api


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    losses: dict[str, Callable[..., jax.Array]]  # Each is a function of the parameters and the batch.
    parameters: Any
    batch: tuple[Any, ...]
    over_unchanged: float | None = None
    tolerance: float = 0.05
    cudnn_options: dict[str, str] | None = None

    def compile(self, name: str, pool: concurrent.futures.Executor) -> concurrent.futures.Future[Any]:
        loss = shunter.fuse(self.losses["unchanged"]) if name == "fuse" else self.losses[name]
        lowered = jax.jit(jax.value_and_grad(loss)).lower(self.parameters, *self.batch)
        return pool.submit(lowered.compile, self.cudnn_options if name == "cudnn" else None)


def _causal_cudnn(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")


def _padded_cudnn(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array, dropout_rate: float
) -> jax.Array:
    lengths = mask[:, 0, 0].sum(-1).astype(jnp.int32)
    return private_api.cudnn_attention_with_dropout(query, key, value, lengths, dropout_rate)


def _unmasked_cudnn(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    # JAX's cuDNN attention has no gradient at an odd length, such as ViT's 197.
    batch, length = query.shape[:2]
    padded = (jnp.pad(x, ((0, 0), (0, length % 2), (0, 0), (0, 0))) for x in (query, key, value))
    lengths = jnp.full(batch, length, jnp.int32)
    attended = jax.nn.dot_product_attention(*padded, key_value_seq_lengths=lengths, implementation="cudnn")
    return attended[:, :length]


def _drawn(shapes: Any) -> Any:
    """Parameters from NumPy, which saves compiling each model's initializers."""
    random = np.random.default_rng(0)

    def draw(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        centre = "scale" in jax.tree_util.keystr(path)
        return jnp.asarray(centre + 0.07 * (random.random(like.shape, np.float32) - 0.5))

    return jax.tree.map_with_path(draw, shapes)


def decoder(size: Size, batch: int = 4, length: int = 2048) -> Case:
    def build(attention_fn: Callable[..., jax.Array]) -> Decoder:
        return nnx.eval_shape(lambda: Decoder(size, length, attention_fn, nnx.Rngs(0)))

    def loss_of(model: Decoder) -> Callable[..., jax.Array]:
        graph = nnx.graphdef(model)
        return lambda parameters, *batch: nnx.merge(graph, parameters)(*batch)

    plain = build(nnx.dot_product_attention)
    models = {"ours": shunter.swap(plain), "cudnn": build(_causal_cudnn), "unchanged": plain}
    tokens = np.random.default_rng(1).integers(50257, size=(batch, length + 1), dtype=np.int32)
    return Case(
        f"GPT-2 decoder, {batch} × {length}",
        {name: loss_of(model) for name, model in models.items()},
        _drawn(nnx.state(plain)),
        (tokens[:, :-1], tokens[:, 1:]),
        over_unchanged=1.5,
    )


def _linen_case(name: str, plain: linen.Module, by_hand: Callable[..., jax.Array], *batch: Any) -> Case:
    models = {"ours": shunter.swap(plain), "cudnn": plain.clone(attention_fn=by_hand), "unchanged": plain}
    rngs = {"dropout": jax.random.key(0)}
    losses = {name: functools.partial(model.apply, rngs=rngs) for name, model in models.items()}
    return Case(name, losses, _drawn(jax.eval_shape(plain.init, jax.random.key(0), *batch)), batch)


def encoder(size: Size, batch: int = 32, length: int = 512) -> Case:
    random = np.random.default_rng(2)
    lengths = random.integers(length // 2, length + 1, size=(batch, 1))
    tokens = random.integers(1, 30522, size=(batch, length), dtype=np.int32) * (np.arange(length) < lengths)
    case = _linen_case(
        f"BERT encoder, {batch} × {length}, padded, dropout 0.1",
        Encoder(size, linen.dot_product_attention),
        _padded_cudnn,
        tokens,
        np.zeros(batch, np.int32),
    )
    # XLA aborts on cuDNN's dropout inside a CUDA graph, so the graphs leave cuDNN out.
    options = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL"}
    # Each of the three drops other attention weights.
    return dataclasses.replace(case, tolerance=0.15, cudnn_options=options)


def vision(size: Size, batch: int = 64) -> Case:
    random = np.random.default_rng(3)
    images = random.standard_normal((batch, 224, 224, 3), np.float32).astype(jnp.bfloat16)
    model = VisionTransformer(size, linen.dot_product_attention)
    labels = random.integers(1000, size=batch, dtype=np.int32)
    return _linen_case(f"ViT-B/16, {batch} images", model, _unmasked_cudnn, images, labels)


@jax.jit
def as_one_vector(result: tuple[jax.Array, Any]) -> tuple[jax.Array, jax.Array]:
    # Taken alone, a key bias's gradient is nothing but rounding.
    return result[0], jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(result[1])])


def timed(names: Sequence[str]) -> Iterator[tuple[Case, dict[str, float]]]:
    """Each model, with the time of each of these forms of it. The first is what the others must equal."""
    with concurrent.futures.ThreadPoolExecutor() as compilers:
        cases = (make(Size()) for make in (decoder, encoder, vision))
        started = [(case, {name: case.compile(name, compilers) for name in names}) for case in cases]
        # Compiling runs autotuning on the GPU, so no timing starts until it is all over.
        compiled = [(case, {name: p.result() for name, p in programs.items()}) for case, programs in started]
    for case, programs in compiled:
        batch = jax.device_put(case.batch)
        calls = {
            name: functools.partial(program, case.parameters, *batch) for name, program in programs.items()
        }
        for name in names[1:]:
            check(as_one_vector(calls[name]()), as_one_vector(calls[names[0]]()), case.tolerance)
        yield case, race(calls, milliseconds=80)


def run() -> Iterator[Row]:
    for case, times in timed(["unchanged", "ours", "cudnn"]):
        yield Row(case.name, times["ours"], times["cudnn"], "cuDNN by hand", target=0.98)
        yield Row(case.name, times["ours"], times["unchanged"], "unchanged", target=case.over_unchanged)
