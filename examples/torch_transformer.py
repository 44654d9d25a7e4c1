"""A small torch transformer that trains with shunter's attention, norm and loss, beside its all-torch twin.

python examples/torch_transformer.py
"""

import copy
import types
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import shunter

WIDTH, HEADS, LAYERS, VOCABULARY = 128, 2, 2, 256
BATCH, LENGTH, STEPS = 4, 128, 12

ours = types.SimpleNamespace(
    attention=shunter.to_torch(shunter.ops.attention),
    norm=shunter.to_torch(shunter.ops.rms_norm),
    loss=shunter.to_torch(shunter.ops.linear_cross_entropy),
)


def torch_attention(query, key, value, is_causal):
    heads_first = (x.transpose(1, 2) for x in (query, key, value))
    return functional.scaled_dot_product_attention(*heads_first, is_causal=is_causal).transpose(1, 2)


theirs = types.SimpleNamespace(
    attention=torch_attention,
    norm=lambda x, scale: functional.rms_norm(x.float(), scale.shape, scale, eps=1e-6).to(x.dtype),
    loss=lambda x, table, labels: functional.cross_entropy((x @ table.T).flatten(0, 1), labels.flatten()),
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = nn.Parameter(torch.ones(2, WIDTH))
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x, ops):
        normed = ops.norm(x, self.scales[0])
        heads = (linear(normed).unflatten(2, (HEADS, -1)) for linear in (self.query, self.key, self.value))
        x = x + self.out(ops.attention(*heads, is_causal=True).flatten(2))
        return x + self.mlp(ops.norm(x, self.scales[1]))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(VOCABULARY, WIDTH) * 0.02)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH) * 0.02)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, tokens, labels, ops):
        x = functional.embedding(tokens, self.table) + self.positions
        x = x.bfloat16() if x.is_cuda else x
        for block in self.blocks:
            x = block(x, ops)
        return ops.loss(ops.norm(x, self.scale), self.table, labels)


def train(model, batches, ops):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for batch in batches:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            loss = model(batch[:, :-1], batch[:, 1:], ops)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main(device):
    """Learns the bytes of this file, and returns both models' losses for each step."""
    torch.manual_seed(0)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH + 1, 1)
    batches = windows[torch.randint(len(windows), (STEPS, BATCH))].to(device)
    model = Transformer().to(device)
    twin = copy.deepcopy(model)
    return list(zip(train(model, batches, ours), train(twin, batches, theirs), strict=True))


if __name__ == "__main__":
    for step, (loss, twin) in enumerate(main("cuda" if torch.cuda.is_available() else "cpu"), 1):
        print(f"step {step:2}  shunter {loss:.4f}  torch {twin:.4f}")
