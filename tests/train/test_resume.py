import json

import pytest
import torch

from meshwright.observe.history import read_history
from tests.support import DENSE, SPARSE, curve, stored_tensors, tiny_job, train


def in_legs(config, legs):
    """Each leg is its last step, its ranks and its layout."""
    for stop, ranks, layout in legs:
        lines = train(config.replace(train={"stop_at": stop}, distributed=layout), ranks)
        assert [line["step"] for line in lines] == list(range(1, stop + 1))
    return lines


def assert_same_end(folder, other):
    """Weights and optimizer state, loosely: Adam magnifies rounding where a gradient is nearly zero."""
    found, expected = stored_tensors(folder), stored_tensors(other)
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (found[key] - tensor).norm() <= 2e-3 * tensor.norm(), key


@pytest.mark.parametrize(
    ("layout", "sections"),
    [
        ({}, {}),
        ({"pp": 2}, {"optimizer": {"name": "muon"}}),
        ({"param_dtype": "bfloat16"}, {"optimizer": {"fp32_main_params": False}}),
        ({"param_dtype": "bfloat16", "tp": 2}, {}),
    ],
    ids=["fsdp", "pipeline-muon", "stochastic", "masters"],
)
def test_a_resume_in_the_same_layout_is_bit_exact(tmp_path, layout, sections):
    whole = in_legs(tiny_job(tmp_path / "whole", **sections), [(6, 2, layout)])
    parts = in_legs(tiny_job(tmp_path / "parts", **sections), [(3, 2, layout), (6, 2, layout)])
    assert curve(parts, "loss", "grad_norm", "lr", "tokens") == curve(
        whole, "loss", "grad_norm", "lr", "tokens"
    )
    torch.testing.assert_close(
        stored_tensors(tmp_path / "parts"), stored_tensors(tmp_path / "whole"), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("arch", "balancing", "legs"),
    [
        (DENSE, "aux_loss", [(3, 2, {}), (6, 1, {}), (10, 3, {})]),
        (DENSE, "aux_loss", [(2, 4, {}), (5, 4, {"tp": 2, "pp": 2}), (8, 4, {"cp": 2}), (10, 1, {})]),
        (
            DENSE,
            "aux_loss",
            [
                (3, 2, {"pp": 2, "pp_schedule": "zbv"}),
                (6, 3, {"pp": 3, "pp_split": [3, 1, 1]}),
                (10, 3, {"tp": 3}),
            ],
        ),
        (
            SPARSE,
            "bias",
            [(2, 4, {"ep": 4}), (5, 4, {"ep": 2, "pp": 2}), (8, 2, {"cp": 2, "ep": 2}), (10, 1, {})],
        ),
    ],
    ids=["ranks", "dimensions", "schedules", "experts"],
)
def test_a_run_passes_through_layouts_and_stays_the_same(tmp_path, arch, balancing, legs):
    whole = train(tiny_job(tmp_path / "whole", arch, model={"balancing": balancing}))
    parts = in_legs(tiny_job(tmp_path / "parts", arch, model={"balancing": balancing}), legs)
    keys = "loss", "grad_norm", "lr", "tokens"
    assert curve(parts, *keys) == pytest.approx(curve(whole, *keys), rel=1e-4)
    assert parts[-1]["eval/loss"] == pytest.approx(whole[-1]["eval/loss"], rel=1e-4)
    assert_same_end(tmp_path / "parts", tmp_path / "whole")


def test_lines_after_the_checkpoint_and_a_torn_one_are_dropped(tmp_path):
    config = tiny_job(tmp_path)
    train(config.replace(train={"stop_at": 4}))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 5, "loss": 0}) + '\n{"step": 6, "lo')
    lines = train(config)
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").open()] == list(range(1, 11))
    assert lines[4]["loss"] > 1


def test_a_finished_run_is_left_as_it_is(tmp_path):
    lines = train(tiny_job(tmp_path))
    assert train(tiny_job(tmp_path)) == lines == list(read_history(tmp_path))
