"""Your own NNX model and loop, unchanged from one process to a cluster.

python examples/loop_nnx.py
shunter launch -n 4 examples/loop_nnx.py --tensor 2
"""

import argparse

import jax
import numpy as np
import optax
from flax import nnx
from jax import P

import shunter

BATCH, LENGTH, VOCAB, WIDTH = 8, 16, 32, 32

parser = argparse.ArgumentParser()
parser.add_argument("--tensor", type=int, default=1)
parser.add_argument("--steps", type=int, default=10)
options = parser.parse_args()

shunter.init(settings=vars(options))
mesh = shunter.mesh(fsdp=-1, tensor=options.tensor)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens):
        return self.down(nnx.gelu(self.up(self.norm(self.embed(tokens)))))


def read_row(step, row):
    start = np.random.default_rng([step, row]).integers(VOCAB)
    return (start + np.arange(LENGTH + 1)) % VOCAB


@nnx.jit
def train_step(model, optimizer, batch):
    def loss_of(model):
        logits = model(batch["tokens"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def make_state():
    model = Model(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)


# The globs match the optimizer's moments too. What no rule names is split over fsdp.
rules = {"*/up/kernel": P("fsdp", "tensor"), "*/down/kernel": P("tensor", "fsdp")}
model, optimizer = shunter.shard(make_state, mesh, rules=rules)

for step in range(1, options.steps + 1):
    rows = np.stack([read_row(step, row) for row in shunter.local_rows(BATCH, mesh)])
    batch = shunter.shard_batch({"tokens": rows[:, :-1], "labels": rows[:, 1:]}, mesh)
    loss = float(train_step(model, optimizer, batch))
    shunter.progress(step)
    if jax.process_index() == 0:
        print(f"step {step} of {options.steps} on {mesh.size} devices: loss {loss:.6f}")
