import functools

import pytest
import torch
from torch._dynamo.utils import counters

from meshwright import Task, Trainer
from meshwright.launch.local import launch
from tests.support import DENSE, SPARSE, assert_same_run, curve, stored_tensors, tiny_job, train

BFLOAT16 = {"param_dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {}),
        (2, {"reduce_dtype": "bfloat16"}),
        (2, {"ep": 2}),
        (4, {"tp": 2, "pp": 2, "pp_schedule": "zbv"}),
    ],
    ids=str,
)
def test_bfloat16_follows_float32_and_keeps_float32_weights(tmp_path, ranks, layout):
    exact = train(tiny_job(tmp_path / "exact", SPARSE, train={"steps": 4}))
    rounded = train(
        tiny_job(tmp_path / "run", SPARSE, train={"steps": 4}, distributed=BFLOAT16 | layout), ranks
    )
    assert curve(rounded, "loss") != curve(exact, "loss")
    assert curve(rounded, "loss") == pytest.approx(curve(exact, "loss"), rel=5e-3)
    assert curve(rounded, "grad_norm") == pytest.approx(curve(exact, "grad_norm"), rel=0.1)
    assert {tensor.dtype for tensor in stored_tensors(tmp_path / "run").values()} == {torch.float32}


def test_without_float32_weights_small_updates_still_add_up(tmp_path):
    """Norm weights start at 1, where bfloat16's steps are forty times these updates."""
    sections = {"train": {"steps": 20}, "optimizer": {"lr": 1e-4, "fp32_main_params": False}}
    train(tiny_job(tmp_path, distributed=BFLOAT16, **sections))
    norms = torch.cat([t for key, t in stored_tensors(tmp_path).items() if key.endswith("norm.weight")])
    assert norms.dtype == torch.bfloat16
    assert (norms != 1).any()


@pytest.mark.parametrize(("recipe", "ranks"), [("tensorwise", 1), ("rowwise", 2)])
def test_emulated_float8_follows_float32(tmp_path, recipe, ranks):
    arch = DENSE | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    exact = train(tiny_job(tmp_path / "exact", arch, train={"steps": 4}))
    rounded = train(tiny_job(tmp_path / "run", arch, train={"steps": 4, "float8": recipe}), ranks)
    assert curve(rounded, "loss") != pytest.approx(curve(exact, "loss"), rel=1e-5)
    assert curve(rounded, "loss") == pytest.approx(curve(exact, "loss"), rel=1e-2)
    assert curve(rounded, "grad_norm") == pytest.approx(curve(exact, "grad_norm"), rel=0.1)


@pytest.mark.parametrize(
    ("arch", "recompute"), [(DENSE, "none"), (DENSE, "selective"), (SPARSE | {"mlp_only_layers": []}, "full")]
)
def test_all_blocks_and_batches_share_one_graph_without_breaks(tmp_path, monkeypatch, arch, recompute):
    graphs = []

    def tracing(graph, inputs):  # Forward and backward are traced as for a GPU, but no C++ is built.
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=tracing))
    torch._dynamo.reset()
    counters.clear()
    config = tiny_job(
        tmp_path / "a", arch, data={"eval": None}, train={"recompute": recompute, "global_batch_size": 8}
    )
    compiled = train(config.replace(train={"compile": True}))
    assert (len(graphs), dict(counters["graph_break"])) == (3, {})  # The block, and two for the loss.
    assert curve(compiled) == pytest.approx(
        curve(train(config.replace(run={"dir": str(tmp_path / "b")}))), rel=1e-4
    )


@pytest.mark.timeout(900)
def test_compiled_blocks_are_the_same_run_under_fsdp_and_tensor_parallel():
    assert_same_run(tiny_job(train={"compile": True}, distributed={"tp": 2}), 4)


class Sometimes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.never = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.always(x)


class Squares(Task):
    def loss(self, outputs, batch, context):
        return outputs.float().square().mean(1)


def _with_an_unused_weight(folder, layout):
    torch.manual_seed(0)
    model, data = torch.nn.Sequential(Sometimes(), Sometimes()), list(torch.randn(8, 4))
    job = {
        "run": {"dir": folder},
        "train": {"global_batch_size": 8, "micro_batch_size": 2},
        "distributed": layout | {"device": "cpu"},
    }
    with Trainer(job, model=model, task=Squares(), data=data) as trainer:
        return trainer.fit().metrics["grad_norm"]


def test_an_unused_weight_survives_a_reduction_that_is_put_off_in_bfloat16(tmp_path):
    found = launch(_with_an_unused_weight, 2, str(tmp_path / "a"), BFLOAT16 | {"dp_replicate": 2})[0]
    assert found == pytest.approx(_with_an_unused_weight(str(tmp_path / "b"), {}), rel=0.02)


def _graphs_and_breaks(config):
    torch.compile = functools.partial(torch.compile, backend="eager")
    with Trainer(config) as trainer:
        trainer.fit()
    return counters["stats"]["unique_graphs"], dict(counters["graph_break"])


def test_spread_experts_compile_in_parts_without_breaks(tmp_path):
    sections = {"train": {"compile": True, "recompute": "full", "steps": 3}, "data": {"eval": None}}
    config = tiny_job(tmp_path, SPARSE | {"mlp_only_layers": []}, distributed={"ep": 2}, **sections)
    assert launch(_graphs_and_breaks, 2, config)[0] == (4 + 2, {})  # The last two are the loss.


def _graphs_within_a_limit(config):
    torch._dynamo.config.recompile_limit = 2
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    return _graphs_and_breaks(config)


def test_selectively_recomputed_parts_do_not_share_a_limit_on_graphs(tmp_path):
    sections = {"train": {"compile": True, "recompute": "selective", "steps": 1}, "data": {"eval": None}}
    arch = SPARSE | {"mlp_only_layers": [], "num_hidden_layers": 2}
    config = tiny_job(tmp_path, arch, distributed={"ep": 2}, **sections)
    assert launch(_graphs_within_a_limit, 2, config)[0] == (4 + 2, {})
