"""Your own Linen model and loop, with Flax's partitioning metadata, from one process to a cluster.

python examples/loop_linen.py
shunter launch -n 4 examples/loop_linen.py --tensor 2
"""

import argparse

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

import shunter

BATCH, FEATURES = 16, 8

parser = argparse.ArgumentParser()
parser.add_argument("--tensor", type=int, default=1)
options = parser.parse_args()

shunter.init(settings=vars(options))
mesh = shunter.mesh(fsdp=-1, tensor=options.tensor)


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x):
        split = nn.with_partitioning(nn.initializers.lecun_normal(), ("fsdp", "tensor"))
        hidden = nn.relu(nn.LayerNorm()(nn.Dense(64, kernel_init=split)(x)))
        return nn.Dense(1)(hidden)[:, 0]


@jax.jit(donate_argnums=0)
def train_step(state, x, y):
    loss, grads = jax.value_and_grad(lambda params: ((state.apply_fn(params, x) - y) ** 2).mean())(
        state.params
    )
    return state.apply_gradients(grads=grads), loss


model = Regressor()
params = model.init(jax.random.key(0), np.zeros((1, FEATURES)))
state = shunter.shard(TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-2)), mesh)

inputs = np.random.default_rng(0).standard_normal((10, BATCH, FEATURES), np.float32)
for step, whole_batch in enumerate(inputs, 1):
    x = whole_batch[shunter.local_rows(BATCH, mesh)]
    state, loss = train_step(state, *shunter.shard_batch((x, x.sum(axis=1)), mesh))
    loss = float(loss)
    shunter.progress(step)
    if jax.process_index() == 0:
        print(f"step {step} on {mesh.size} devices: loss {loss:.6f}")
