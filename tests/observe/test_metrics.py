import pytest
import torch

import meshwright as mw
from meshwright.observe.history import read_history
from meshwright.observe.metrics import MetricSet
from tests.train import toys


class Shares(mw.Metric):
    slots = {"counts": ("sum", (3,))}

    def observe(self, labels):
        self.add(counts=labels.bincount(minlength=3))

    def compute(self, totals):
        return totals["counts"] / totals["counts"].sum()


class Measured(toys.Classify):
    def __init__(self):  # The same objects serve training and evaluation.
        self.tree = {"rows": mw.Sum(), "logit": [mw.Min(), mw.Max(), mw.Mean()]}
        self.tree["class"] = {"accuracy": mw.Accuracy(), "share": Shares()}

    def metrics(self):
        return self.tree

    def loss(self, outputs, batch, context):
        tree = context.metrics
        tree["rows"].update(torch.ones(len(outputs)))
        tree["logit"][0].update(outputs)
        tree["logit"][1].update(outputs)
        tree["logit"][2].update(outputs, batch["weight"])
        tree["class"]["accuracy"].update(outputs, batch["y"])
        tree["class"]["share"].update(batch["y"])
        return super().loss(outputs, batch, context)


def _expected(seen):
    logits = torch.cat([outputs for outputs, _ in seen])
    labels, weights = (torch.cat([batch[key] for _, batch in seen]) for key in ("y", "weight"))
    values = {
        "rows": len(labels),
        "logit/0": logits.min(),
        "logit/1": logits.max(),
        "logit/2": (logits.mean(1) * weights).sum() / weights.sum(),
        "class/accuracy": (logits.argmax(1) == labels).float().mean(),
        **{f"class/share/{label}": (labels == label).float().mean() for label in range(3)},
    }
    return {key: float(value) for key, value in values.items()}


def _fit(config):
    with toys.trainer(config, task=Measured, data=mw.Data(toys.samples(), toys.samples(9))) as trainer:
        trainer.fit()


@pytest.mark.parametrize(("nproc", "layout"), [(1, {}), (8, {"tp": 2, "pp": 2})])
def test_metrics_are_plain_torchs_in_any_layout_and_across_a_resume(tmp_path, nproc, layout):
    config = toys.settings(tmp_path, log={"every": 3}, train={"steps": 4, "eval_every": 2})
    _fit(config.replace(train={"stop_at": 1}))
    toys.on_ranks(_fit, nproc, config.replace(distributed=layout))

    model, seen = toys.first_model(tmp_path), []

    def loss_of(model, batch):
        seen.append((model(batch["x"]).detach(), batch))
        return toys.cross_entropy(model, batch)

    losses = toys.plain_steps(model, loss_of, steps=4)
    loss_of(model, torch.utils.data.default_collate(toys.samples(9)))
    lines = list(read_history(tmp_path))
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-5)
    assert ["rows" in line for line in lines] == [False, False, True, True]
    for line, prefix, part in (
        (lines[2], "", seen[:3]),
        (lines[3], "", seen[3:4]),
        (lines[3], "eval/", seen[4:]),
    ):
        expected = _expected(part)
        assert {key: line[prefix + key] for key in expected} == pytest.approx(expected, abs=1e-5)
    for line in lines:
        assert {"time/data", "time/forward_backward", "time/optimizer", "time/checkpoint"} <= line.keys()


def _computed(metric, *values):
    metrics = MetricSet({"m": metric}, torch.device("cpu"))
    metrics.focus(torch.tensor([True, True]))
    if values:
        metric.update(*values)
    return metrics.compute(metrics.reduce(None))


def test_accuracy_passes_over_ignored_labels():
    assert _computed(mw.Accuracy(), torch.tensor([[1, 2], [0, 0]]), torch.tensor([[1, -100], [1, -100]])) == {
        "m": 0.5
    }


@pytest.mark.parametrize("metric", [mw.Mean, mw.Min, mw.Max, mw.Accuracy])
def test_a_metric_without_updates_logs_nothing(metric):
    assert _computed(metric()) == {}


def test_misuse_is_named():
    with pytest.raises(mw.InputError, match=r"Task\.metrics"):
        mw.Sum().update(1)
    with pytest.raises(mw.InputError, match="cannot match"):
        _computed(mw.Accuracy(), torch.ones(2), torch.ones(2, 1))
