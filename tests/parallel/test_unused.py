"""FSDP with weights that only some ranks use. Left out of a reduction, they would be mixed up silently."""

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.launch.local import launch

ROWS = 4


class Either(nn.Module):
    """Two weights of one shape, so that a reduction which confuses them still fits."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return x + (self.left(x) if x[0, 0] > 0 else self.right(x)).tanh() * torch.tensor([0, 1, 1, 1])


class Squares(mw.Task):
    def loss(self, outputs, batch, context):
        return outputs.square().mean(1)


def _model_and_rows():
    """Even rows go left and odd ones go right."""
    torch.manual_seed(0)
    rows = torch.randn(ROWS, 4)
    rows[:, 0] = torch.tensor([1, -1, 1, -1])
    return nn.Sequential(Either(), Either()), rows


def _wrapped_gradients(runtime):
    model, rows = _model_and_rows()
    runtime.wrap_model(model)
    model(rows[runtime.rank :: 2]).square().mean().backward()
    return {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}


def _trained_norm(folder):
    model, rows = _model_and_rows()
    job = {
        "run": {"dir": folder},
        "train": {"global_batch_size": 2, "micro_batch_size": 1, "steps": 1},
        "data": {"shuffle": False},
    }
    with mw.Trainer(job, model=model, task=Squares(), data=list(rows)) as trainer:
        return trainer.fit().metrics["grad_norm"]


def _on_two_ranks(folder):
    with mw.setup_distributed(mw.DistributedConfig(device="cpu")) as runtime:
        return _wrapped_gradients(runtime), _trained_norm(folder)


def _plain_gradients(count):
    model, rows = _model_and_rows()
    for row in rows[:count]:
        (model(row[None]).square().mean() / count).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def test_ranks_that_use_different_weights_get_plain_torchs_gradients(tmp_path):
    gradients, norm = launch(_on_two_ranks, 2, str(tmp_path))[0]
    torch.testing.assert_close(gradients, _plain_gradients(ROWS))
    assert norm == pytest.approx(nn.utils.get_total_norm(_plain_gradients(2).values()).item(), rel=1e-5)
