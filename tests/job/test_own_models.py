"""What plain modules, collate functions and factories commonly do."""

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

import meshwright as mw
from tests.support import write_rows
from tests.train.toys import Classify, Net, samples, settings


def test_a_lora_run_of_a_plain_module_resumes_on_the_base_that_it_began_with(tmp_path):
    first = Net()
    for model, stop in ((first, 1), (Net(), 2)):
        job = settings(tmp_path, lora={"rank": 2}, train={"stop_at": stop})
        with mw.Trainer(job, model=model, task=Classify(), data=samples()) as trainer:
            assert trainer.fit().step == stop
            assert torch.equal(trainer.state_dict()["enter.weight"], first.enter.weight)


def test_evaluation_sees_the_adapters_of_torchs_encoder_layer(tmp_path):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    model = nn.Sequential(nn.Linear(5, 8), nn.Unflatten(1, (2, 4)), layer, nn.Flatten())
    job = settings(tmp_path, lora={"rank": 2, "targets": ["linear1"]})
    with mw.Trainer(job, model=model, task=Classify(), data=mw.Data(samples(), samples())) as trainer:
        before = trainer.evaluate()
        trainer.fit()
        assert trainer.evaluate()["eval/loss"] < before["eval/loss"]


def test_lists_of_each_sample_are_cut_and_writes_to_scratch_arrive(tmp_path):
    found = []

    class Tagged(Classify):
        def before_batch(self, batch, context):
            context.scratch |= {"seen": [], "last": None}

        def loss(self, outputs, batch, context):
            assert batch["tags"] == [[{"of": index}] * 2 for index in batch["index"].tolist()]
            context.scratch["seen"] += batch["index"].tolist()
            context.scratch["last"] = batch["index"]
            return super().loss(outputs, batch, context)

        def after_batch(self, batch, context):
            found.append([context.scratch["seen"], context.scratch["last"].tolist()])

    def collate(rows):
        return default_collate(rows) | {"tags": [[{"of": row["index"]}] * 2 for row in rows]}

    data = mw.Data(eval=samples(7), collate=collate)
    with mw.Trainer(settings(tmp_path), model=Net(), task=Tagged(), data=data) as trainer:
        trainer.evaluate()
    assert found == [[list(range(7))] * 2]


def test_an_optimizer_factory_may_make_its_own_groups(tmp_path):
    def sgd(groups):
        return torch.optim.SGD([tensor for group in groups for tensor in group["params"]], lr=0.1)

    job = {
        "run": {"dir": str(tmp_path)},
        "train": {"steps": 1},
        "schedule": {"name": "constant", "warmup_steps": 0},
    }
    with mw.Trainer(job, model=Net(), task=Classify(), data=samples(), optimizer=sgd) as trainer:
        assert trainer.fit().metrics["lr"] == pytest.approx(0.1)


def test_the_trainer_loads_the_weights_that_an_own_loop_saved(tmp_path):
    saved = Net()
    with mw.setup_distributed() as runtime:
        runtime.save_checkpoint(tmp_path / "own", 1, saved)
    with mw.Trainer(settings(tmp_path / "run"), model=Net(), task=Classify(), data=samples()) as trainer:
        trainer.load(tmp_path / "own")
        assert torch.equal(trainer.state_dict()["head.weight"], saved.head.weight)


def test_the_loss_covers_a_named_set_and_the_fraction_and_packing_is_warned_of(tmp_path, caplog):
    data = {
        "train": write_rows(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3]}] * 100),
        "eval": {"named": write_rows(tmp_path / "b.jsonl", [{"input_ids": [3, 0, 0]}] * 10)},
        "eval_fraction": 0.1,
        "seq_len": 6,
    }
    with mw.Trainer(
        {"run": {"dir": str(tmp_path / "run")}, "data": data}, model=nn.Embedding(4, 4)
    ) as trainer:
        found = trainer.evaluate()
    assert found["eval/loss"] == pytest.approx((found["eval/named/loss"] + found["eval/fraction/loss"]) / 2)
    assert "packed documents attend to each other" in caplog.text
