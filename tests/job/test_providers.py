from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import meshwright as mw
from tests.support import tiny_job
from tests.train import toys


class Awkward(nn.Module):
    """A tie, a frozen weight, buffers, a recurrent layer, and fewer rows than ranks."""

    def __init__(self):
        super().__init__()
        self.recurrent = nn.GRU(5, 5)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(3))
        self.layers[2][0].weight = self.layers[0][0].weight
        self.layers[1][0].bias.requires_grad_(False)
        self.gain, self.head = nn.Parameter(torch.ones(1)), nn.Linear(5, 3)
        self.register_buffer("mask", torch.tensor([True, False, True, True, True]))
        self.register_buffer("shift", torch.randn(5), persistent=False)

    def forward(self, x):
        x = self.recurrent(x[None] * self.mask + self.shift)[0][0]
        for layer in self.layers:
            x = layer(x)
        return self.gain * self.head(x)


def _fit_awkward(config):
    torch.manual_seed(mw.get_rank())
    with toys.trainer(config, model=Awkward()) as trainer:
        trainer.fit()
        return trainer.state_dict()


@pytest.mark.parametrize(("nproc", "layout"), [(1, {}), (4, {"dp_replicate": 2})])
def test_a_plain_module_trains_from_the_main_ranks_weights(tmp_path, nproc, layout):
    ranks = toys.on_ranks(_fit_awkward, nproc, toys.settings(tmp_path, distributed=layout))
    torch.manual_seed(0)
    toys.plain_steps(model := Awkward())
    toys.assert_same_weights(ranks[-1], model)


def test_batch_norm_runs_in_bfloat16(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    config = toys.settings(tmp_path, distributed={"param_dtype": "bfloat16"}, train={"micro_batch_size": 7})
    with toys.trainer(config, model=model) as trainer:
        trainer.fit()
        toys.plain_steps(model)
        torch.testing.assert_close(trainer.state_dict(), dict(model.state_dict()), atol=0.01, rtol=0)


class Zoo(mw.ModelProvider):
    def build(self, stage, runtime):
        layers = {
            "table": nn.Embedding(301, 64, padding_idx=300),
            "linear": nn.Linear(100, 201),
            "conv": nn.Conv2d(25, 101, 2),
            "norm": nn.BatchNorm1d(7),
            "attention": nn.MultiheadAttention(64, 2),
            "lstm": nn.LSTM(40, 25),
        }
        return nn.Sequential(*layers.values())


def _first_weights(config, provider):
    with toys.trainer(config, model=provider) as trainer:
        return trainer.state_dict()


def test_standard_layers_start_as_torch_starts_them_in_any_layout(tmp_path):
    alone = _first_weights(toys.settings(tmp_path), Zoo)
    torch.testing.assert_close(
        toys.on_ranks(_first_weights, 3, toys.settings(tmp_path), Zoo)[0], alone, atol=0, rtol=0
    )
    torch.manual_seed(0)
    for name, expected in Zoo().build(None, None).state_dict().items():
        if expected.numel() > 1000:
            assert alone[name].std().item() == pytest.approx(expected.std().item(), rel=0.05), name
        elif name.startswith("3."):
            assert torch.equal(alone[name], expected), name
    assert not alone["0.weight"][300].any()
    other_seed = _first_weights(toys.settings(tmp_path, train={"seed": 1}), Zoo)
    assert not torch.equal(other_seed["2.weight"], alone["2.weight"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("holder", [nn.Identity, lambda: nn.LayerNorm(3)], ids=["plain", "resets"])
def test_a_tensor_that_nothing_fills_is_named(tmp_path, dtype, holder):
    class Forgetful(mw.ModelProvider):
        def build(self, stage, runtime):
            model = nn.Sequential(nn.Linear(5, 3), holder())
            model[1].register_buffer("table", torch.ones(3, dtype=dtype))
            return model

    with pytest.raises(mw.InputError, match=r"left 1\.table uninitialised"):
        _first_weights(toys.settings(tmp_path), Forgetful)


@pytest.mark.parametrize(
    ("provider", "layout", "message"),
    [
        (Zoo, {"tp": 2}, "distributed.tp=2 is not supported by Zoo"),
        (toys.Provider, {"cp": 2}, "cp=2 is not supported by Provider; use dp_shard, dp_replicate, tp, pp"),
        (toys.Provider, {"pp": 2, "pp_split": (1, 2)}, "pp_split is not supported"),
    ],
)
def test_a_degree_that_the_provider_lacks_is_refused(provider, layout, message):
    with pytest.raises(mw.InputError, match=message):
        provider().check(mw.DistributedConfig(**layout))


class Pretrained(toys.Provider):
    def __init__(self, path, new=("head.*",)):
        self.path, self.new = path, new

    def mapper(self):
        return mw.Chain(mw.Rename("h.*", "blocks.*"), mw.Transpose("enter.weight"))

    def load(self, shards, runtime):
        return self.load_safetensors(self.path, shards, new=self.new)


def _load_and_export(config, provider):
    with toys.trainer(config, model=provider) as trainer:
        first = trainer.state_dict()
        trainer.fit()
        return first, trainer.state_dict()


def test_weights_come_in_and_go_out_through_the_mapper(tmp_path):
    def as_stored(weights):
        renamed = {name.replace("blocks.", "h."): tensor for name, tensor in weights.items()}
        return renamed | {"enter.weight": weights["enter.weight"].T.contiguous()}

    torch.manual_seed(0)
    body = {name: tensor for name, tensor in toys.Net().state_dict().items() if "head" not in name}
    save_file(as_stored(body), path := tmp_path / "body.safetensors")
    config = toys.settings(tmp_path / "run", export={"dir": str(tmp_path / "out")}, distributed={"tp": 2})
    first, last = toys.on_ranks(_load_and_export, 2, config, Pretrained(path))[0]
    torch.testing.assert_close(first, toys.first_model(tmp_path).state_dict() | body, atol=0, rtol=0)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), as_stored(last), atol=0, rtol=0)
    with pytest.raises(mw.InputError, match=r"missing: head\.bias, head\.weight"):
        _first_weights(toys.settings(tmp_path / "other"), Pretrained(path, new=()))


@dataclass(frozen=True)
class Unchangeable(mw.ModelProvider):
    def build(self, stage, runtime):
        return torch.nn.Sequential(torch.nn.Embedding(257, 257))


def test_the_trainer_assigns_nothing_to_a_provider(tmp_path):
    assert mw.Trainer(tiny_job(tmp_path, {}, train={"steps": 1}), model=Unchangeable()).fit().step == 1
