from pathlib import Path

import pytest

from meshwright.config import dump_config
from meshwright.tools.verdict import Difference, Trace, judge
from tests.support import run_command, tiny_job


def verify(tmp_path, config, *arguments):
    (tmp_path / "job.toml").write_text(dump_config(config))
    return run_command("verify", tmp_path / "job.toml", "--nproc", 2, *arguments)


def test_a_sound_layout_passes_and_leaves_no_run_behind(tmp_path):
    status, output = verify(
        tmp_path, tiny_job(tmp_path / "run"), "distributed.tp=2", "distributed.param_dtype=bfloat16"
    )
    assert (status, output.splitlines()[-1]) == (0, "The same run.")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("fault", "layout", "message"),
    [
        ("MissingReduction", {"tp": 2}, "gradients, first in model.layers.3.input_layernorm.weight (1 of"),
        ("InitByRank", {}, "initial weights, first in model.layers.2.mlp.up_proj.weight (1 of"),
        ("InitByRank", {"dp_replicate": 2}, "initial weights, first in model.layers.2.mlp.up_proj.weight"),
    ],
)
def test_a_planted_fault_is_caught_and_its_parameter_named(tmp_path, fault, layout, message):
    code = {"model": f"tests.tools.faults:{fault}", "path": str(Path(__file__).parents[2])}
    status, output = verify(tmp_path, tiny_job(arch={}, code=code, distributed=layout))
    assert status == 1
    assert message in output.splitlines()[-1]


def trace(second_loss=2.0, second_load=(50, 50), gradient_error=0.0):
    gradients = {"w": Difference(gradient_error, 1.0)}
    return Trace(
        {}, gradients, [set(), set()], [3.0, second_loss], [1.0, 1.0], [[[50, 50]], [list(second_load)]]
    )


def test_a_flipped_routing_choice_is_reported_and_is_no_fault():
    verdict = judge("ep 2", trace(), trace(2.01, (49, 51)))
    assert verdict.passed
    assert "In step 2, 1 routing choice(s) flipped" in str(verdict)


@pytest.mark.parametrize(
    "found",
    [
        trace(2.01),
        trace(2.01, (20, 80)),
        trace(2.01, (51, 51)),
        trace(2.0, (49, 51), 0.01),
        trace(float("nan")),
    ],
    ids=["no flip", "many moved", "miscounted", "gradient", "nan"],
)
def test_a_flip_excuses_nothing_else(found):
    assert not judge("ep 2", trace(), found).passed
