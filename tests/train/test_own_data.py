import random
from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

import meshwright as mw
from meshwright.observe.history import read_history
from tests.train import toys


def _noisy(row):
    return row | {"x": row["x"] + torch.randn(5) * random.random()}


class Augmented(list):
    def __getitem__(self, index):
        return _noisy(super().__getitem__(index))


class Streamed(IterableDataset):
    def __iter__(self):
        rows = toys.samples()
        random.shuffle(rows)
        return map(_noisy, rows)


def _fit(config, data, task=toys.Classify):
    with toys.trainer(config, data=data, task=task) as trainer:
        trainer.fit()
        return trainer.state_dict()


@pytest.mark.parametrize(
    "data", [mw.Data(Augmented(toys.samples()), workers=1), Streamed()], ids=["indexed", "iterable"]
)
def test_random_samples_are_the_same_after_a_resume_on_other_ranks(tmp_path, data):
    sections = {"train": {"steps": 8}, "data": {"shuffle": True}}
    whole = _fit(toys.settings(tmp_path / "whole", **sections), getattr(data, "train", data))
    config = toys.settings(tmp_path / "parts", **sections)
    _fit(config.replace(train={"stop_at": 2}), getattr(data, "train", data))
    torch.testing.assert_close(toys.on_ranks(_fit, 2, config, data)[0], whole)


class Noting(toys.Classify):
    def __init__(self):
        self.seen = []

    def before_batch(self, batch, context):
        self.seen += batch["index"][context.real].tolist()


def test_an_epoch_takes_each_sample_once_in_the_samplers_order(tmp_path):
    config = toys.settings(tmp_path, train={"steps": None, "epochs": 1, "seed": 3}, data={"shuffle": True})
    _fit(config, toys.samples(), task := Noting())
    assert task.seen != sorted(task.seen) == list(range(23))
    assert [line["tokens"] for line in read_history(tmp_path)] == [7, 14, 21, 23]
    with mw.setup_distributed(config) as runtime:
        assert [i for batch in runtime.sampler(range(23), 7, 4, seed=3) for i in batch][:23] == task.seen


@dataclass
class Boxed:
    tensors: UserDict
    names: list


def box(rows):
    return Boxed(UserDict(default_collate(rows)), [f"row {row['index']}" for row in rows])


class Unboxing(toys.Classify):
    def inputs(self, batch, context):
        assert batch.names == [f"row {index}" for index in batch.tensors["index"].tolist()]
        return batch.tensors["x"]

    def loss(self, outputs, batch, context):
        return super().loss(outputs, batch.tensors, context)


def test_a_batch_may_be_any_tree(tmp_path):
    weights = _fit(toys.settings(tmp_path), mw.Data(toys.samples(), collate=box), Unboxing)
    toys.plain_steps(model := toys.first_model(tmp_path))
    toys.assert_same_weights(weights, model)


@pytest.mark.parametrize(
    ("data", "train", "message"),
    [
        (DataLoader(toys.samples()), {}, "not a DataLoader"),
        ([], {}, "is empty"),
        (Streamed(), {"steps": None}, "needs train.steps"),
        (iter(toys.samples(9)), {}, "no more items after 9"),
        (mw.Data(Streamed(), workers=1), {}, "needs a dataset with a length"),
        (mw.Data(toys.samples(), workers=-1), {}, "workers=-1"),
        (mw.Data(toys.samples(), collate=lambda rows: {"x": torch.ones(3)}), {}, "one row for each sample"),
    ],
)
def test_data_that_cannot_be_used_is_refused(tmp_path, data, train, message):
    with pytest.raises(mw.InputError, match=message):
        _fit(toys.settings(tmp_path, train=train), data)
