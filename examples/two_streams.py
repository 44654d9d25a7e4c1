"""CLIP's text and image towers side by side, each on its own stream.

At a small batch a tower's kernels leave most of the GPU idle, and neither tower needs the other's results.
The shapes are those of ViT-B/32, from the embedded tokens and patches to the table of similarities.

    python examples/two_streams.py
"""

import collections
import pathlib
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import shunter

BF16 = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs, **BF16) for _ in range(2)])
        self.qkv, self.out = (nnx.Linear(width, size, rngs=rngs, **BF16) for size in (3 * width, width))
        self.up = nnx.Linear(width, 4 * width, rngs=rngs, **BF16)
        self.down = nnx.Linear(4 * width, width, rngs=rngs, **BF16)

    def __call__(self, x, is_causal):
        heads = jnp.split(self.qkv(self.norms[0](x)).reshape(*x.shape[:2], -1, 64), 3, axis=2)
        x += self.out(jax.nn.dot_product_attention(*heads, is_causal=is_causal).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.norms[1](x))))


class Tower(nnx.Module):
    def __init__(self, width, layers, is_causal, rngs):
        self.blocks = nnx.List([Block(width, rngs) for _ in range(layers)])
        self.projection = nnx.Linear(width, 512, use_bias=False, rngs=rngs, **BF16)
        self.is_causal = is_causal

    def __call__(self, x):
        for block in self.blocks:
            x = block(x, self.is_causal)
        pooled = self.projection(x[:, -1]).astype(jnp.float32)
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)


class Clip(nnx.Module):
    def __init__(self, layers, rngs):
        self.text, self.image = Tower(512, layers, True, rngs), Tower(768, layers, False, rngs)

    def __call__(self, tokens, patches):
        return self.text(tokens) @ self.image(patches).T


def models(layers=12):
    """The shapes of the model on one stream, and on two."""
    plain = nnx.eval_shape(lambda: Clip(layers, nnx.Rngs(0)))
    return plain, shunter.place("stream:1", only="text")(shunter.place("stream:2", only="image")(plain))


def arguments(model, batch=8):
    """Its weights, tokens and patches."""
    rng = np.random.default_rng(0)

    def drawn(shape):
        return jax.device_put((rng.standard_normal(shape, np.float32) * 0.05).astype(jnp.bfloat16))

    weights = [drawn(like.shape) for like in jax.tree.leaves(model)]
    return weights, drawn((batch, 77, 512)), drawn((batch, 50, 768))


def compiled(model, args, **options):
    rebuild = jax.tree.structure(model).unflatten
    forward = jax.jit(lambda weights, *inputs: rebuild(weights)(*inputs), compiler_options=options)
    return forward.lower(*args).compile()


def kernels_by_stream(model, args):
    """Profiles one call of the model, and counts the kernels on each of the GPU's streams.

    CUDA would spread a graph's branches over streams of its own, so this program is compiled without graphs.
    """
    program = compiled(model, args, xla_gpu_enable_command_buffer="")
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(program(*args))
        profile = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines]
    return collections.Counter(line.name for line in lines if "Stream" in line.name for _ in line.events)


def milliseconds(program, args, calls):
    jax.block_until_ready(program(*args))
    start = time.perf_counter()
    jax.block_until_ready([program(*args) for _ in range(calls)])
    return (time.perf_counter() - start) * 1e3 / calls


def main():
    on_gpu = jax.default_backend() == "gpu"
    plain, placed = models() if on_gpu else models(layers=1)
    args = arguments(plain, batch=8 if on_gpu else 1)
    one, two = compiled(plain, args), compiled(placed, args)
    for region in shunter.explain(two).regions:
        print(f"{region.name} on {region.where}: {'honoured' if region.honoured else region.reason}")
    for name, program in {"one stream": one, "two streams": two}.items():
        print(f"{name}: {milliseconds(program, args, 200 if on_gpu else 1):.3f} ms")
    if on_gpu:
        for stream, count in kernels_by_stream(placed, args).items():
            print(f"in a profile, {stream} has {count} kernels")


if __name__ == "__main__":
    main()
