import copy

import pytest
import torch
import torch.nn.functional as F

import meshwright as mw
from meshwright.observe.history import read_history
from tests.support import assert_same_run, tiny_job
from tests.train import toys


class Distil(toys.Classify):
    """Weighted rows, a reference, both kinds of scratch, and state of its own."""

    def __init__(self):
        self.seen, self.rows = [], torch.zeros((), dtype=torch.int64)

    def before_batch(self, batch, context):
        context.scratch["double"] = 2 * batch["weight"]

    def reference(self, outputs, batch, context):
        assert not outputs.requires_grad
        return outputs

    def loss(self, outputs, batch, context):
        context.scratch["index"] = batch["index"]
        drift = (outputs - context.reference).square().sum(1) * context.step / context.total_steps
        return mw.Loss(super().loss(outputs, batch, context), context.scratch["double"], aux=drift)

    def after_batch(self, batch, context):
        if context.mode == "train":
            self.seen += context.scratch["index"][context.real].tolist()
            self.rows += context.runtime.all_reduce(context.real_rows, "sum", "dp")

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def _distil(config):
    task = Distil()
    with toys.trainer(config, task=task, data=mw.Data(toys.samples(), toys.samples(9))) as trainer:
        trainer.fit()
        return trainer.state_dict(), trainer.evaluate(), trainer.predict(), task.seen, int(task.rows)


@pytest.mark.parametrize(("nproc", "layout"), [(1, {}), (4, {"pp": 2})])
def test_a_task_trains_evaluates_and_predicts_as_plain_torch_does(tmp_path, nproc, layout):
    _distil(toys.settings(tmp_path, train={"stop_at": 1}))
    ranks = toys.on_ranks(_distil, nproc, toys.settings(tmp_path, distributed=layout))

    model, steps, logged = toys.first_model(tmp_path), iter([1, 2, 3]), []
    frozen = copy.deepcopy(model).requires_grad_(False)

    def loss_of(model, batch):
        outputs, share = model(batch["x"]), (batch["weight"] / batch["weight"].sum()).float()
        loss = F.cross_entropy(outputs, batch["y"], reduction="none") @ share
        drift = (outputs - frozen(batch["x"])).square().sum(1) @ share * next(steps, 3) / 3
        logged.extend([loss.item(), drift.item()])
        return loss + drift

    toys.plain_steps(model, loss_of)
    lines = read_history(tmp_path)
    assert [line[key] for line in lines for key in ("loss", "aux_loss")] == pytest.approx(logged, abs=1e-5)
    held_out = torch.utils.data.default_collate(toys.samples(9))
    loss_of(model, held_out)
    for weights, evaluated, predicted, _, _ in ranks:
        toys.assert_same_weights(weights, model)
        assert evaluated == pytest.approx({"eval/loss": logged[-2]}, rel=1e-5)
        torch.testing.assert_close(torch.stack(predicted), model(held_out["x"]))
    assert sorted(index for rank in ranks for index in rank[3]) == list(range(7, 21))
    assert ranks[-1][4] == 21


class MeanOfReal(toys.Classify):
    def loss(self, outputs, batch, context):
        return super().loss(outputs, batch, context)[context.real].mean()


class MeanOfAll(toys.Classify):
    def loss(self, outputs, batch, context):
        return super().loss(outputs, batch, context).mean()


def _fit(config, task):
    with toys.trainer(config, task=task) as trainer:
        trainer.fit()
        return trainer.state_dict()


def test_a_mean_over_real_rows_survives_micro_batches_of_filler_alone(tmp_path):
    config = toys.settings(tmp_path, distributed={"pp": 2}, train={"global_batch_size": 1, "steps": 1})
    model, row = toys.first_model(tmp_path), toys.samples()[0]
    toys.plain_steps(model, lambda model, _: F.cross_entropy(model(row["x"]), row["y"]), steps=1)
    toys.assert_same_weights(toys.on_ranks(_fit, 2, config, MeanOfReal)[0], model)


def test_a_mean_that_takes_in_filler_is_refused(tmp_path):
    with pytest.raises(mw.InputError, match="some are filler"):
        toys.on_ranks(_fit, 2, toys.settings(tmp_path, distributed={"pp": 2}), MeanOfAll)


def test_a_branch_takes_its_reference_from_the_checkpoint(tmp_path):
    _fit(toys.settings(tmp_path / "first"), toys.Classify)
    _fit(toys.settings(tmp_path / "next", checkpoint={"branch_from": str(tmp_path / "first")}), Distil)
    first, second, _ = (line["aux_loss"] for line in read_history(tmp_path / "next"))
    assert first == 0 < second


class Unreduced(toys.Classify):
    def loss(self, outputs, batch, context):
        return outputs


class OddState(toys.Classify):
    def state_dict(self):
        return {"seen": {1, 2}}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Unreduced, r"not shape \(2, 3\)"),
        (OddState, "not a set"),
        (torch.nn.MSELoss(), "MSELoss is not a Task"),
        (lambda outputs, batch: 0, "called with no argument but `config`"),
    ],
)
def test_a_faulty_task_is_named(tmp_path, task, message):
    with pytest.raises(mw.InputError, match=message):
        _fit(toys.settings(tmp_path), task)


def test_a_plain_causal_model_needs_no_task(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
    ids = torch.randint(9, (7, 6))
    labels = ids.masked_fill(torch.rand(7, 6) < 0.4, -100)
    data = [{"input_ids": row, "labels": wanted} for row, wanted in zip(ids, labels, strict=True)]
    with toys.trainer(toys.settings(tmp_path), model=model, task=None, data=data) as trainer:
        trainer.fit()
        toys.plain_steps(model, lambda m, _: F.cross_entropy(m(ids)[:, :-1].mT, labels[:, 1:]))
        toys.assert_same_weights(trainer.state_dict(), model)


def _plain_language_model():
    return torch.nn.Sequential(torch.nn.Embedding(257, 4), torch.nn.Linear(4, 257))


def test_a_plain_causal_model_trains_on_the_built_in_data_in_any_layout():
    assert_same_run(tiny_job(arch={}, code={"model": f"{__name__}:_plain_language_model"}), 3)


def _read_out(config):
    with mw.Trainer(config) as trainer:
        return trainer.state_dict(), trainer.predict(), trainer.evaluate()


def test_the_built_in_job_gives_the_same_weights_and_predictions_when_split(tmp_path):
    alone = _read_out(tiny_job(tmp_path))
    split = toys.on_ranks(_read_out, 4, tiny_job(tmp_path, distributed={"pp": 2, "tp": 2}))[0]
    torch.testing.assert_close(split, alone, rtol=1e-4, atol=1e-5)
    logprobs = torch.stack(alone[1])
    assert -logprobs[logprobs != 0].mean().item() == pytest.approx(alone[2]["eval/loss"], rel=1e-5)
