import pytest
import torch

import meshwright as mw
from meshwright.observe.history import read_history
from tests.train import toys


def nadam(groups):
    return torch.optim.NAdam(groups, lr=0.01, eps=1e-4)


def cosine(optimizer, total_steps):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total_steps)


def _fit(config):
    with toys.trainer(config, optimizer=nadam, schedule=cosine) as trainer:
        trainer.fit()
        return trainer.state_dict()


def test_factories_and_groups_give_torchs_run_through_a_resume_in_another_layout(tmp_path):
    groups = [{"match": "head", "lr": 0.05}, {"match": "blocks.*.weight", "weight_decay": 0.3}]
    config = toys.settings(tmp_path, train={"steps": 5}, optimizer={"groups": groups})
    _fit(config.replace(train={"stop_at": 2}))
    weights = toys.on_ranks(_fit, 4, config.replace(distributed={"pp": 2}))[0]

    model = toys.first_model(tmp_path)
    decayed = [p for name, p in model.blocks.named_parameters() if name.endswith("weight")]
    rest = [p for p in model.parameters() if p not in {*decayed, *model.head.parameters()}]
    head = {"params": model.head.parameters(), "lr": 0.05}
    optimizer = nadam([{"params": rest}, {"params": decayed, "weight_decay": 0.3}, head])
    rates = []

    def loss_of(model, batch):
        rates.append(optimizer.param_groups[0]["lr"])
        return toys.cross_entropy(model, batch)

    toys.plain_steps(model, loss_of, optimizer, cosine(optimizer, 5), steps=5)
    toys.assert_same_weights(weights, model)
    assert [line["lr"] for line in read_history(tmp_path)] == pytest.approx(rates)


def test_a_job_file_names_the_same_objects(tmp_path):
    named = {
        "model": "Provider",
        "task": "Classify",
        "data": "samples",
        "optimizer": "sgd",
        "schedule": "constant",
    }
    config = toys.settings(tmp_path, code={key: f"tests.train.toys:{name}" for key, name in named.items()})
    with mw.Trainer(config) as trainer:
        trainer.fit()
        toys.plain_steps(model := toys.first_model(tmp_path))
        toys.assert_same_weights(trainer.state_dict(), model)


@pytest.mark.parametrize(
    ("sections", "given", "message"),
    [
        ({}, {"optimizer": toys.sgd([torch.zeros(1)])}, "optimizer must be a function .* not a SGD"),
        ({"optimizer": {"lr": 0.5}}, {}, "optimizer.lr would have no effect"),
        ({"code": {"task": "tests.train.toys:Classify"}}, {}, "both given"),
        ({"code": {"task": "tests.train.toys:Absent"}}, {"task": None}, "has no 'Absent'"),
        ({"code": {"task": "absent:Task"}}, {"task": None}, "No module named 'absent'"),
    ],
)
def test_code_that_cannot_be_used_is_refused(tmp_path, sections, given, message):
    with pytest.raises(mw.InputError, match=message):
        toys.trainer(toys.settings(tmp_path, **sections), **given)
