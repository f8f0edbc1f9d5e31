"""The mapper that docs/api.md shows, which uses public names only."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import meshwright as mw


class Pretrained(mw.ModelProvider):
    def __init__(self, path, own_mapper):
        self.path, self.own_mapper = path, own_mapper

    def build(self, stage, runtime):
        model = torch.nn.Sequential()
        model.add_module("norm", torch.nn.LayerNorm(4))
        return model

    def mapper(self):
        return mw.Chain(mw.Rename("final_*", "*"), self.own_mapper)

    def load(self, shards, runtime):
        return self.load_safetensors(self.path, shards)


class Squares(mw.Task):
    def loss(self, outputs, batch, context):
        return outputs.square().mean()


def test_the_documented_mapper_loads_a_file_and_its_inverse_exports_it(tmp_path):
    page, names = (Path(__file__).parents[2] / "docs/api.md").read_text(), {"mw": mw}
    exec(re.search(r"(?s)```python\n(class Shift.*?)```", page)[1], names)
    file = {"final_norm.weight": torch.arange(4.0), "final_norm.bias": torch.ones(4)}
    save_file(file, tmp_path / "file.safetensors")
    job = {
        "run": {"dir": str(tmp_path / "run")},
        "train": {"steps": 1, "global_batch_size": 2},
        "optimizer": {"lr": 0},
        "distributed": {"device": "cpu"},
        "export": {"dir": str(tmp_path / "out")},
    }
    model = Pretrained(tmp_path / "file.safetensors", names["Shift"](1))
    with mw.Trainer(job, model=model, task=Squares(), data=list(torch.eye(4))) as trainer:
        trainer.fit()
        assert trainer.state_dict()["norm.weight"].tolist() == [1, 2, 3, 4]
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), file, rtol=0, atol=0)
