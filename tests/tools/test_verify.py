import math
from pathlib import Path

import pytest

from meshwright.config import dump_config
from meshwright.tools.verify import run as verifying
from meshwright.tools.verify.verdict import Arithmetic, Difference, Trace, judge, judge_kernels
from tests.support import DENSE, SPARSE, run_command, tiny_job


def verify(tmp_path, config, *arguments):
    (tmp_path / "job.toml").write_text(dump_config(config))
    return run_command("verify", tmp_path / "job.toml", "--nproc", 2, *arguments)


def test_a_sound_layout_passes_and_leaves_no_run_behind(tmp_path):
    status, output = verify(
        tmp_path, tiny_job(tmp_path / "run"), "distributed.tp=2", "distributed.param_dtype=bfloat16"
    )
    assert (status, output.splitlines()[-1]) == (0, "The same run.")
    assert "tp 2 on cpu (bfloat16) against float32" in output
    assert not (tmp_path / "run").exists()


def test_callbacks_are_started_and_write_nothing_into_the_jobs_folder(tmp_path):
    both = "tests.tools.faults:needs_its_start"
    code = {"task": both, "callbacks": [both], "path": str(Path(__file__).parents[2])}
    status, output = verify(tmp_path, tiny_job(tmp_path / "run", code=code), "--steps", 1)
    assert (status, output.splitlines()[-1]) == (0, "The same run.")
    assert not (tmp_path / "run").exists()


def test_a_kernel_that_is_wrong_only_in_the_jobs_dtype_is_caught(tmp_path):
    code = {"model": "tests.tools.faults:HalvedKeyGradient", "path": str(Path(__file__).parents[2])}
    job, alone = tiny_job(arch={}, code=code), ["--nproc", 1, "--steps", 1]
    status, output = verify(tmp_path, job, *alone)
    assert status == 0
    assert "against float32" not in output
    status, output = verify(tmp_path, job, *alone, "distributed.param_dtype=bfloat16")
    assert status == 1
    assert "The layout is sound, but the job's kernels differ" in output.splitlines()[-1]
    assert "self_attn.k_proj.weight" in output.splitlines()[-1]


@pytest.mark.parametrize(
    ("arch", "float8", "arithmetic"),
    [
        (SPARSE, None, ["bfloat16"]),
        (DENSE | {"hidden_size": 32}, "tensorwise", ["bfloat16", "bfloat16, tensorwise float8"]),
    ],
    ids=["experts", "float8"],
)
def test_sound_kernels_pass_although_they_round_and_flip_routing_choices(arch, float8, arithmetic):
    job = tiny_job(arch=arch, train={"float8": float8}, distributed={"param_dtype": "bfloat16"})
    verdict = verifying.verify(job, 1, steps=1)
    assert verdict.passed, str(verdict)
    assert [str(kernels.arithmetic) for kernels in verdict.kernels] == arithmetic
    assert verdict.kernels[-1].checks[0].difference > 0.05  # Far more than a dense model's in bfloat16.


@pytest.mark.parametrize(
    ("small", "passes"),
    [(Difference(1e-5, 1e-9), True), (Difference(0.01, 0.01), False), (Difference(math.inf, 1e-9), False)],
    ids=["rounding around zero", "lost", "not finite"],
)
def test_a_small_gradient_is_excused_only_for_rounding(small, passes):
    found = Trace(gradients={"large": Difference(0.01, 1.0), "small": small}, losses=[3.0], norms=[1.0])
    checks = judge_kernels("one process", Arithmetic("bfloat16"), found, found).checks
    assert all(check.passed for check in checks) == passes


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


@pytest.mark.parametrize(("errors", "passes"), [([0.02, 0, 0], True), ([0.02, 0.1, 0.1], False)])
def test_rounding_may_swamp_one_vector_but_not_all(errors, passes):
    vectors = {
        f"norm {n}": Difference(*pair) for n, pair in enumerate(zip(errors, [0.02, 0.1, 0.1], strict=True))
    }
    gradients = {"matrix": Difference(0.01, 1.0), **vectors}
    found = Trace(gradients=gradients, losses=[3.0], norms=[1.0], vectors=set(vectors))
    checks = judge_kernels("one process", Arithmetic("bfloat16"), found, found).checks
    assert all(check.passed for check in checks) == passes
