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


def _weights_after_two_steps(folder, layout, optimizer):
    """The first step's rows go left and right. The second's all go left, so nothing uses `right`."""
    model, rows = _model_and_rows()
    job = {
        "train": {"global_batch_size": 2, "micro_batch_size": 1, "steps": 2},
        "data": {"shuffle": False},
        "optimizer": {"lr": 0.1, "weight_decay": 0.5, **optimizer},
        "schedule": {"name": "constant", "warmup_steps": 0},
        "distributed": {"device": "cpu", **layout},
    }
    states = []

    class Record(mw.Callback):
        def on_step(self, trainer, metrics):
            states.append(trainer.state_dict())

    with mw.Trainer(
        job | {"run": {"dir": folder}},
        model=model,
        task=Squares(),
        data=list(rows[[0, 1, 2, 0]]),
        callbacks=[Record()],
    ) as trainer:
        trainer.fit()
    return states


@pytest.mark.parametrize(
    ("nproc", "layout", "optimizer"),
    [
        (1, {}, {}),
        (1, {"param_dtype": "bfloat16"}, {"fp32_main_params": False}),
        (2, {}, {"name": "muon"}),
        (2, {"param_dtype": "bfloat16", "reshard_after_forward": False}, {}),
    ],
)
def test_a_weight_that_no_rank_used_is_left_as_it_is(tmp_path, nproc, layout, optimizer):
    arguments = str(tmp_path), layout, optimizer
    first, second = (
        launch(_weights_after_two_steps, nproc, *arguments)[0]
        if nproc > 1
        else _weights_after_two_steps(*arguments)
    )
    initial = _model_and_rows()[0].state_dict()
    for name in initial:
        assert (first[name].float() - initial[name]).abs().max() > 0.01, name
        assert torch.equal(first[name], second[name]) == ("right" in name), name
