"""A model with a pipeline and a tensor split of its own, fitted to a smooth function.

meshwright train examples/split_model.toml --nproc 4
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import meshwright as mw

WIDTH, LAYERS = 24, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.empty(WIDTH))

    def forward(self, x):
        return x + self.gain * self.down(F.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    def __init__(self, stage):
        super().__init__()
        self.enter = nn.Linear(3, WIDTH) if stage.is_first else nn.Identity()
        self.blocks = nn.ModuleDict({str(index): Block() for index in stage.share(LAYERS)})
        self.leave = nn.Linear(WIDTH, 1) if stage.is_last else nn.Identity()

    def forward(self, x):
        x = self.enter(x)
        for block in self.blocks.values():
            x = block(x)
        return self.leave(x)


class Provider(mw.ModelProvider):
    supports = ("pp", "tp")

    def build(self, stage, runtime):
        return Network(stage)

    def parallelize(self, module, runtime):
        for block in module.blocks.values():  # Each rank computes its share of the hidden features.
            mw.split_columns(block.up, runtime.mesh.tp)
            mw.split_rows(block.down, runtime.mesh.tp)

    def initialize(self, shard, seed):
        if shard.name.endswith("gain"):
            shard.local.fill_(0.5)
        elif shard.name.endswith("down.weight"):
            mw.init_normal(shard, seed, std=0.02)
        else:
            super().initialize(shard, seed)


class Regress(mw.Task):
    def inputs(self, batch, context):
        return batch[0]

    def loss(self, outputs, batch, context):
        errors = outputs[:, 0].float() - batch[1]
        context.metrics["error"]["mean"].update(errors.abs())
        context.metrics["error"]["worst"].update(errors.abs())
        return errors.square()

    def metrics(self):
        return {"error": {"mean": mw.Mean(), "worst": mw.Max()}}


def data():
    points = torch.randn(1100, 3)
    values = points[:, 0].sin() + points[:, 1] * points[:, 2].tanh()
    return mw.Data(TensorDataset(points[100:], values[100:]), TensorDataset(points[:100], values[:100]))
