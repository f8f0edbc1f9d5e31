import pytest
from torch import nn

import meshwright as mw
from tests.train import toys


class LosesALayer(toys.Provider):
    def build(self, stage, runtime):
        module = super().build(stage, runtime)
        if stage.count == 1:
            module.lost = nn.Linear(1, 1, bias=False)
        return module


def _build(config):
    with (
        toys.trainer(config, model=LosesALayer()) as trainer,
        pytest.raises(mw.InputError) as error,
    ):
        trainer.state_dict()
    return str(error.value)


def test_a_weight_that_no_stage_holds_is_named_on_every_rank(tmp_path):
    messages = toys.on_ranks(_build, 2, toys.settings(tmp_path, distributed={"pp": 2}))
    assert ["differs from the whole one in lost.weight." in message for message in messages] == [True, True]
