"""A mixture-of-experts layer that routes its tokens on a second stream, while its shared expert runs.

Routing is a chain of small kernels (top-k, sorts, counts) that leaves most of the card idle. The shared
expert needs none of its results, and fills the gaps. The shape is DeepSeek-V2-Lite's.

    python examples/two_streams.py
"""

import collections
import pathlib
import tempfile
import time

import jax
import jax.numpy as jnp
from flax import nnx

import shunter


class Router(nnx.Module):
    def __init__(self, features, experts, chosen, rngs):
        self.scores = nnx.Linear(features, experts, use_bias=False, param_dtype=jnp.bfloat16, rngs=rngs)
        self.chosen = chosen

    def __call__(self, x):
        """Each token's weights, the order that groups tokens by expert, its inverse, and the group sizes."""
        weights, experts = jax.lax.top_k(jax.nn.softmax(self.scores(x).astype(jnp.float32)), self.chosen)
        order = jnp.argsort(experts.ravel())
        return (
            weights,
            order,
            jnp.argsort(order),
            jnp.bincount(experts.ravel(), length=self.scores.out_features),
        )


class SharedExpert(nnx.Module):
    def __init__(self, features, hidden, rngs):
        options = {"use_bias": False, "param_dtype": jnp.bfloat16, "rngs": rngs}
        self.gate, self.up = nnx.Linear(features, hidden, **options), nnx.Linear(features, hidden, **options)
        self.down = nnx.Linear(hidden, features, **options)

    def __call__(self, x):
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


class BeforeTheExperts(nnx.Module):
    """All that the layer does before its routed experts can start."""

    def __init__(self, features, hidden, rngs):
        self.router = Router(features, 64, 6, rngs)
        self.shared = SharedExpert(features, hidden, rngs)

    def __call__(self, x):
        return self.router(x), self.shared(x)


def programs(tokens=4096, features=2048, hidden=2816):
    """The layer on one stream and on two, compiled, and the arguments of both."""
    plain = BeforeTheExperts(features, hidden, nnx.Rngs(0))
    placed = shunter.place("stream:1", only="router")(plain)

    args = jax.tree.leaves(plain), jax.random.normal(jax.random.key(1), (tokens, features), jnp.bfloat16)

    def compiled(model):
        rebuild = jax.tree.structure(model).unflatten
        return jax.jit(lambda weights, x: rebuild(weights)(x)).lower(*args).compile()

    return compiled(plain), compiled(placed), args


def kernels_by_stream(program, args):
    """Profiles one call, and counts the kernels on each of the card's streams."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(program(*args))
        profile = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines]
    return collections.Counter(line.name for line in lines if "Stream" in line.name for _ in line.events)


def milliseconds(program, args, calls=100):
    start = time.perf_counter()
    for _ in range(calls):
        result = program(*args)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) * 1e3 / calls


def main():
    on_gpu = jax.default_backend() == "gpu"
    one, two, args = programs() if on_gpu else programs(64, 32, 64)
    for region in shunter.explain(two).regions:
        print(f"{region.name} on {region.where}: {'honoured' if region.honoured else region.reason}")
    for name, program in {"one stream": one, "two streams": two}.items():
        print(f"{name}: {min(milliseconds(program, args) for _ in range(3)):.3f} ms")
        for stream, count in kernels_by_stream(program, args).items():
            print(f"  {stream}: {count} kernels")


if __name__ == "__main__":
    main()
