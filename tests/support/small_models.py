"""A small transformer in each API, with a norm of its own for rules to cover."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen, nnx

from shunter import ops
from tests.support.numerics import normal
from tests.support.serving import drawn

X = normal(0, (2, 5, 8))
KEY = jax.random.key(0)


def _rms(x, gain):
    return (x * jax.lax.rsqrt(jnp.mean(jnp.square(x), -1, keepdims=True) + 1e-6) * (1 + gain)).astype(x.dtype)


class OwnNorm(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.zeros(8))

    def __call__(self, x):
        return _rms(x, self.gain[...])


def own_norm(module, x):
    return ops.rms_norm(x, 1 + module.gain[...])


class Block(nnx.Module):
    def __init__(self, rngs, dtype=None):
        self.norm = nnx.LayerNorm(8, dtype=dtype, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, dtype=dtype, rngs=rngs)
        self.own = OwnNorm()

    def __call__(self, x):
        return self.own(x + self.attention(self.norm(x)))


class Model(nnx.Module):
    def __init__(self, rngs, dtype=None, layers=2):
        self.layers = nnx.List([Block(rngs, dtype) for _ in range(layers)])
        self.heads = nnx.Dict({"main": nnx.Linear(8, 3, dtype=dtype, rngs=rngs)})

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.heads["main"](x)


class Stacked(nnx.Module):
    """Blocks with stacked parameters, under `scan`, `remat` and `vmap`."""

    def __init__(self, rngs):
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 3))

    def __call__(self, x):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def run(x, block):
            return nnx.vmap(lambda block, row: block(row), in_axes=(None, 0))(block, x)

        return run(x, self.blocks)


def build(cls=Model, **settings):
    graph, shapes = nnx.split(nnx.eval_shape(lambda: cls(nnx.Rngs(0), **settings)))
    return nnx.merge(graph, drawn(shapes))


class LinenOwnNorm(linen.Module):
    @linen.compact
    def __call__(self, x):
        return _rms(x, self.param("gain", linen.initializers.normal(), (8,)))


def linen_own_norm(module, x):
    return ops.rms_norm(x, 1 + module.variables["params"]["gain"])


class LinenBlock(linen.Module):
    dropout_rate: float = 0.0

    @linen.compact
    def __call__(self, x, _=None):
        attention = linen.MultiHeadAttention(2, dropout_rate=self.dropout_rate, name="attention")
        x += attention(linen.LayerNorm(name="norm")(x), deterministic=False)
        return LinenOwnNorm(name="own")(x), None


class LinenModel(linen.Module):
    depth: int = 2
    dropout_rate: float = 0.0

    def setup(self):
        self.layers = [LinenBlock(self.dropout_rate) for _ in range(self.depth)]
        self.heads = {"main": linen.Dense(3)}

    def encode(self, x):
        for layer in self.layers:
            x = layer(x)[0]
        return x

    def __call__(self, x):
        return self.heads["main"](self.encode(x))


class LinenStacked(linen.Module):
    @linen.compact
    def __call__(self, x):
        rows = linen.vmap(LinenBlock, variable_axes={"params": None}, split_rngs={"params": False})
        blocks = linen.scan(
            linen.remat(rows), variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        return blocks(name="blocks")(x, None)[0]


def variables_of(model):
    return drawn(jax.eval_shape(model.init, KEY, X))


class MLP(nnx.Module):
    def __init__(self):
        self.gate, self.up, self.down = (nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(i)) for i in range(3))

    def __call__(self, x):
        return self.down(nnx.silu(self.gate(x)) * self.up(x))


def mlp_rule(mlp, x):
    return ops.gated_mlp(x, mlp.gate.kernel[...], mlp.up.kernel[...], mlp.down.kernel[...])


class LinenMLP(linen.Module):
    layer: Callable[..., linen.Module] = linen.Dense

    @linen.compact
    def __call__(self, x):
        gate, up, down = (self.layer(8, use_bias=False, name=name) for name in ("gate", "up", "down"))
        return down(linen.silu(gate(x)) * up(x))


def linen_mlp_rule(mlp, x):
    return ops.gated_mlp(x, *(mlp.variables["params"][name]["kernel"] for name in ("gate", "up", "down")))


MLP_RULES = {MLP: mlp_rule, LinenMLP: linen_mlp_rule}
