"""A model with blocks, and a training loop, for the tests of what leaves the GPU."""

import torch
from helpers import delay
from torch import nn, optim

WIDTH, LAYERS = 128, 8
BLOCK_BYTES = 4 * (2 * WIDTH * WIDTH + 4 * WIDTH)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, layers=LAYERS):
        super().__init__()
        self.stem = nn.Linear(16, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(layers))

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


class Job:
    """Its model starts on the CPU."""

    def __init__(self, device, make=optim.AdamW, layers=LAYERS, rows=8):
        torch.manual_seed(0)
        self.device, self.model = device, Model(layers)
        self.weights = list(self.model.parameters())
        self.optimizer = make(self.weights)
        self.x, self.passes = torch.randn(rows, 16).to(device), 0

    def backward(self, passes=1):
        for _ in range(passes):
            self.passes += 1
            loss = self.model(self.x + self.passes / 8)
            delay(self.device, 1)
            loss.backward()

    def train(self, steps=3, passes=1, between=lambda job: None, set_to_none=True):
        """Returns what `between` has, which runs after each step's backward passes."""
        seen = []
        for _ in range(steps):
            self.backward(passes)
            seen += [tensor.clone() for tensor in between(self) or ()]
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none)
        return seen

    def tensors(self):
        state = self.optimizer.state_dict()["state"]
        values = [value for _, entry in sorted(state.items()) for value in entry.values()]
        return [*self.model.state_dict().values(), *values]


def clip(job):
    return [nn.utils.clip_grad_norm_(job.weights, 0.05)]
