"""The example jobs at full width, compiled by Inductor and Triton, as rank 0 of 64."""

from pathlib import Path

import pytest

from meshwright.config import load_config
from meshwright.config.hardware import PRESETS
from meshwright.tools.plan.memory import fullest_rank
from meshwright.tools.plan.search import choice_of
from meshwright.tools.plan.workload import read_workload
from tests.null_gpu.full_size import measure

EXAMPLES = Path(__file__).parents[2] / "examples"
LLAMA, QWEN = EXAMPLES / "llama3-8b.toml", EXAMPLES / "qwen3-30b-a3b.toml"
pytestmark = pytest.mark.timeout(900)


def smaller(layers, sequences):
    return f"model.config.num_hidden_layers={layers}", f"train.global_batch_size={sequences}"


@pytest.mark.parametrize(
    ("axis", "job", "changes", "graphs"),
    [
        ("tp", LLAMA, (*smaller(8, 8), "distributed.tp=8"), 4),
        ("cp", LLAMA, (*smaller(2, 8), "distributed.cp=8"), 4),
        ("ep", QWEN, smaller(2, 128), 6),
    ],
)
def test_compiled_blocks_queue_products_beside_a_third_of_the_bytes(axis, job, changes, graphs):
    figures = measure(job, 64, *changes)
    assert figures["overlap"][axis] >= 1 / 3
    assert (figures["graphs"], figures["graph_breaks"]) == (graphs, [])
    assert figures["reads"] == 1 + 2 * (axis == "ep")


def test_the_host_reads_only_after_the_optimizer_is_queued():
    figures = measure(LLAMA, 64, *smaller(2, 128))
    assert (figures["reads"], figures["launches_after_first_read"]) == (1, 0)


def test_under_ep_a_block_gathers_the_next_ones_weights_beside_its_own_work():
    figures = measure(QWEN, 64, *smaller(4, 128), "train.compile=false")
    assert figures["gathers_without_overlap"] <= 3  # The root's, and the first block's two.


@pytest.mark.parametrize(
    ("job", "layout"),
    [(LLAMA, ()), (LLAMA, ("distributed.tp=2", "distributed.cp=2")), (QWEN, ())],
    ids=["hsdp", "tp, cp", "ep"],
)
def test_the_stream_sanitizer_finds_no_race(job, layout):
    figures = measure(
        job, 64, *smaller(2, 256 if job == QWEN else 32), "train.compile=false", *layout, races="look"
    )
    assert figures["races"] is None


def test_the_stream_sanitizer_finds_a_planted_race():
    figures = measure(LLAMA, 64, *smaller(2, 64), "train.compile=false", races="plant")
    assert "possible data race" in figures["races"]


def test_the_whole_examples_keep_to_their_memory():
    assert measure(LLAMA, 64, "train.global_batch_size=192")["peak_gib"] < 54.9
    assert measure(QWEN, 64, "train.global_batch_size=384")["reserved_gib"] <= 70


def test_qlora_on_llama_8b_stays_under_16_gib_and_near_its_plan():
    job, changes = EXAMPLES / "llama3-8b-qlora.toml", ["train.global_batch_size=2"]
    figures, config = measure(job, 1, *changes), load_config(job, changes)
    planned = fullest_rank(read_workload(config, PRESETS["rtx4090"]), choice_of(config, 1))[1].total / 2**30
    assert (figures["peak_gib"] < 16, figures["reads"], figures["graph_breaks"]) == (True, 1, [])
    assert planned == pytest.approx(figures["peak_gib"], rel=0.1)
