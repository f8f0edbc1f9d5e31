import os

import pytest

# The models are tiny, and on a busy machine idle threads spin for far longer than the work takes.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_no_network(tmp_path_factory):
    os.environ.update(MESHWRIGHT_CACHE=str(tmp_path_factory.mktemp("cache")), HF_HUB_OFFLINE="1")


# Long cases of kinds of check that `make test` also has, by the ends of their names.
SLOW = (
    "test_compiled_blocks_are_the_same_run_under_fsdp_and_tensor_parallel",
    "test_a_run_passes_through_layouts_and_stays_the_same[schedules]",
    "test_a_run_passes_through_layouts_and_stays_the_same[experts]",
    "test_a_resume_in_the_same_layout_is_bit_exact[masters]",
    "test_the_ranks_of_a_split_run_export_it_bit_exact[tp-pp]",
    "the_other_finishes_the_same_run[folder]",
    "test_a_new_model_is_the_same_run_when_sharded[hsdp-lora]",
    "once_and_disturbs_nothing[4-{'pp': 2, 'pp_schedule': 'zbv'}]",
    "share_one_graph_without_breaks[arch2-full]",
    "within_a_tenth_of_real_ranks[dense-2-dp_shard=2 recompute=full]",
)


def pytest_itemcollected(item):
    if item.name.endswith(SLOW):
        item.add_marker(pytest.mark.slow)
