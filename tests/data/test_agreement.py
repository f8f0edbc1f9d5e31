"""Data that differs between ranks is refused on all of them, before the first step."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import meshwright as mw
from meshwright.data.batches.agreement import _summarize
from meshwright.data.batches.datasets import ListedIterable
from tests.train import toys


class Shuffled(IterableDataset):
    def __iter__(self):
        return iter(random.sample(toys.samples(), 23))


def _cases(rank):
    rows = toys.samples()
    return {
        "training data has other items on rank 1": mw.Data(iter((rows * 2)[rank::2])),
        "training data has 23 items on rank 0 and 22 on rank 1": mw.Data(rows[rank:]),
        "no more items after 3": mw.Data(iter(rows[: 3 if rank else None])),
        "held-out data has 12 items on rank 0 and 11 on rank 1": mw.Data(rows, iter(rows[rank::2])),
        "held-out set 'b' has other items": mw.Data(rows, {"a": iter(rows), "b": iter([*rows, rows[rank]])}),
    }


def _fit(config):
    """Train on an iterator, which cannot be read twice, and predict on an iterable that shuffles itself."""
    random.seed(mw.get_rank())
    with toys.trainer(config, data=mw.Data(iter(toys.samples()), Shuffled())) as trainer:
        trainer.fit()
        return trainer.state_dict(), trainer.evaluate()["eval/loss"]


def _refuse_and_fit(config):
    with mw.setup_distributed(config) as runtime:
        for message, data in _cases(runtime.rank).items():
            with pytest.raises(mw.InputError, match=message):
                toys.trainer(config, data=data, runtime=runtime)
        with (
            toys.trainer(config, runtime=runtime) as trainer,
            pytest.raises(mw.InputError, match="other items"),
        ):
            trainer.predict(iter(toys.samples()[runtime.rank :][:5]))
        return _fit(config)


def test_data_that_differs_is_refused_and_the_check_loses_no_item(tmp_path):
    results = toys.on_ranks(_refuse_and_fit, 2, toys.settings(tmp_path))
    toys.plain_steps(model := toys.first_model(tmp_path))
    loss = toys.cross_entropy(model, torch.utils.data.default_collate(toys.samples())).item()
    for weights, eval_loss in results:
        toys.assert_same_weights(weights, model)
        assert eval_loss == pytest.approx(loss, rel=1e-4)


@dataclass
class Box:
    value: object


@pytest.mark.parametrize(
    "make",
    [
        str,
        np.int64,
        lambda n: torch.tensor(n, dtype=torch.bfloat16),
        lambda n: [0, n],
        lambda n: torch.tensor([n, 0])[::2],
        lambda n: {"a": [(None, np.array([n, "x"], object))], 2: torch.empty(0)},
        lambda n: Box(np.full(2, n)),
        lambda n: SimpleNamespace(x=torch.tensor([n]), handle=object()),
    ],
)
def test_samples_are_compared_by_their_values(make):
    first, again, other = (_summarize(ListedIterable([make(n)])) for n in (1, 1, 2))
    assert first == again != other
