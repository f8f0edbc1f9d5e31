"""A small classifier that can be split, its task and data, and the same steps in plain torch."""

import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.launch.local import launch


class Net(nn.Module):
    def __init__(self, stage=mw.Stage()):  # noqa: B008
        super().__init__()
        self.enter = nn.Linear(5, 6) if stage.is_first else nn.Identity()
        self.blocks = nn.ModuleDict(
            {
                str(index): nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 6))
                for index in stage.share(3)
            }
        )
        self.head = nn.Linear(6, 3) if stage.is_last else nn.Identity()

    def forward(self, x):
        x = self.enter(x)
        for block in self.blocks.values():
            x = x + block(x)
        return self.head(x)


class Provider(mw.ModelProvider):
    supports = ("tp", "pp")

    def build(self, stage, runtime):
        return Net(stage)

    def parallelize(self, module, runtime):
        for block in module.blocks.values():
            mw.split_columns(block[1], runtime.mesh.tp)
            mw.split_rows(block[3], runtime.mesh.tp)


class Classify(mw.Task):
    def inputs(self, batch, context):
        return batch["x"]

    def loss(self, outputs, batch, context):
        return F.cross_entropy(outputs.float(), batch["y"], reduction="none")


def samples(count=23):
    random = torch.Generator().manual_seed(count)
    x, y = torch.randn(count, 5, generator=random), torch.randint(3, (count,), generator=random)
    return [{"x": x[i], "y": y[i], "weight": 1.0 + i % 4, "index": i} for i in range(count)]


def settings(folder, **sections):
    """Seven samples a step, in their own order, in uneven micro-batches."""
    base = {
        "run": {"dir": str(folder)},
        "data": {"shuffle": False},
        "train": {"steps": 3, "global_batch_size": 7, "micro_batch_size": 2, "max_grad_norm": 0},
        "distributed": {"device": "cpu", "timeout_sec": 120},
    }
    return mw.Config.model_validate(base).replace(**sections)


def sgd(groups):
    return torch.optim.SGD(groups, lr=0.1)


def constant(optimizer, total_steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)


def trainer(config, **given):
    """By default with plain SGD, so that a step's change of each weight is its gradient."""
    objects = {"model": Provider, "task": Classify, "data": samples(), "optimizer": sgd, "schedule": constant}
    return mw.Trainer(config, **objects | given)


def first_model(folder):
    """The weights that `Provider` starts with, in a plain module."""
    model = Net()
    with trainer(settings(folder / "never-trained")) as fresh:
        model.load_state_dict(fresh.state_dict())
    return model


def batches(steps=3):
    rows = samples()
    for step in range(steps):
        yield torch.utils.data.default_collate([rows[i % len(rows)] for i in range(7 * step, 7 * step + 7)])


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def plain_steps(model, loss_of=cross_entropy, optimizer=None, scheduler=None, steps=3):
    optimizer, losses = optimizer or sgd(model.parameters()), []
    for batch in batches(steps):
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return losses


def assert_same_weights(found, model):
    torch.testing.assert_close(found, dict(model.state_dict()), rtol=1e-4, atol=2e-6)


def on_ranks(function, nproc, *args):
    return [function(*args)] if nproc == 1 else launch(function, nproc, *args)
