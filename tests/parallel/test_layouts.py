"""Every layout against one process, gradient by gradient. `make matrix` goes on where this stops."""

import itertools

import pytest

from tests.support import DENSE, SPARSE, assert_same_run, tiny_job, uneven_rows, write_rows

SCHEDULES = ["gpipe", "1f1b", "interleaved_1f1b", "interleaved_zero_bubble", "zbv"]
DIMENSIONS = ["dp_shard", "dp_replicate", "tp", "pp", "cp"]
PAIRS = [dict.fromkeys(pair, 2) for pair in itertools.combinations(DIMENSIONS, 2)]


def alternate(cases, options):
    """Each case once, with the options taking turns."""
    return list(zip(cases, itertools.cycle(options)))


def named(value):
    return ",".join(f"{key}={item}" for key, item in value.items()) if isinstance(value, dict) else None


def check(layout, arch=DENSE, tied=True, steps=3, **sections):
    layout = {"dp_shard": 1} | layout
    ranks = 1
    for name in DIMENSIONS:
        ranks *= layout.get(name, 1)
    assert_same_run(
        tiny_job(arch=arch | {"tie_word_embeddings": tied}, distributed=layout, **sections), ranks, steps
    )


@pytest.mark.parametrize(
    ("layout", "rows"),
    [
        ({"dp_shard": 2}, 1),
        ({"dp_shard": 2, "reshard_after_forward": False}, 3),
        ({"dp_shard": 3}, 2),
        ({"dp_shard": 2, "dp_replicate": 2}, 1),
        ({"dp_replicate": 3}, 7),
    ],
    ids=named,
)
def test_data_parallel_is_the_same_run_for_ten_steps(layout, rows):
    check(layout, steps=10, train={"micro_batch_size": rows})


@pytest.mark.parametrize(("layout", "tied"), alternate(PAIRS, [True, False]), ids=named)
def test_every_pair_of_dimensions(layout, tied):
    check(layout, tied=tied)


@pytest.mark.parametrize(("schedule", "tied"), alternate(SCHEDULES, [True, False]))
def test_every_schedule_under_fsdp_with_accumulation(schedule, tied):
    check({"pp": 2, "dp_shard": 2, "pp_schedule": schedule}, tied=tied, train={"micro_batch_size": 1})


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 3},  # Key heads that ranks share unevenly.
        {"tp": 6},  # Fewer key heads than ranks.
        {"tp": 2, "sequence_parallel": False},
        {"tp": 3, "loss_parallel": False},
        {"tp": 2, "pp": 2, "sequence_parallel": False, "loss_parallel": False, "pp_schedule": "zbv"},
        {"cp": 3},
        {"pp": 3},
        {"pp": 3, "pp_split": [0, 5, 0], "pp_schedule": "gpipe"},
    ],
    ids=named,
)
def test_odd_degrees_and_other_settings(layout):
    check(layout, DENSE | {"attention_bias": True, "mlp_bias": True})


def test_sliding_windows_under_context_parallel():
    check({"cp": 2}, DENSE | {"model_type": "mistral", "sliding_window": 4})


@pytest.mark.parametrize("mode", ["selective", "full"])
@pytest.mark.parametrize(
    "layout", [{"tp": 2, "dp_shard": 2, "ep": 2}, {"pp": 2, "cp": 2, "pp_schedule": "zbv"}], ids=named
)
def test_recomputation(layout, mode):
    check(layout, SPARSE, train={"recompute": mode})


@pytest.mark.parametrize(
    ("layout", "balancing"),
    alternate(
        [
            {"ep": 2, "dp_shard": 2},  # The experts' shard degree is 1.
            {"ep": 2, "dp_shard": 2, "dp_replicate": 2},
            {"ep": 2, "tp": 2, "dp_shard": 2},
            {"ep": 2, "tp": 2, "sequence_parallel": False},
            {"ep": 3, "cp": 3},
            *({"ep": 2, "dp_shard": 2, "pp": 2, "pp_schedule": schedule} for schedule in SCHEDULES),
        ],
        ["aux_loss", "bias"],
    ),
    ids=named,
)
def test_experts_with_every_dimension_and_schedule(layout, balancing):
    check(layout, SPARSE, model={"balancing": balancing})


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2},
        {"tp": 2, "sequence_parallel": False, "pp": 2},
        {"dp_shard": 4, "ep": 2, "edp_shard": 1},
        {"dp_shard": 5},  # More ranks than divide the experts.
        {"pp": 3, "pp_split": [1, 1, 3]},  # The middle stage has no experts.
    ],
    ids=named,
)
def test_other_ways_to_hold_experts(layout):
    check(layout, SPARSE)


@pytest.mark.parametrize(
    "layout", [{"dp_shard": 2, "cp": 2, "ep": 4}, {"pp": 2, "tp": 2, "ep": 2}], ids=named
)
def test_ranks_and_experts_with_nothing_to_do(tmp_path, layout):
    """One row of two tokens a step: most ranks, micro-batches and experts get no token at all."""
    rows = [{"input_ids": row["input_ids"][:2]} for row in uneven_rows(5)]
    data = {"train": write_rows(tmp_path / "rows.jsonl", rows), "pack": False}
    check(layout, SPARSE, data=data, train={"global_batch_size": 1})


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_a_wholly_frozen_first_stage(schedule):
    frozen = {"freeze": ["embed_tokens", "layers.0", "layers.1", "layers.2"]}
    check({"pp": 2, "dp_shard": 2, "pp_schedule": schedule}, tied=False, model=frozen)
