import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.config import DistributedConfig
from meshwright.config.batches import plan_batches
from meshwright.errors import InputError
from meshwright.models.spec.architecture import read_architecture
from meshwright.models.spec.layout import check_layout, split_layers
from tests.support import DENSE, SPARSE


def test_resolve_returns_a_copy_with_the_ranks_that_are_left():
    layout = DistributedConfig(tp=2, pp=2)
    assert (layout.resolve(24).dp_shard, layout.dp_shard) == (6, -1)
    assert DistributedConfig(dp_shard=2, dp_replicate=-1).resolve(6).dp_replicate == 3
    assert DistributedConfig(tp=2, ep=2).resolve(8).edp_shard == 4


@pytest.mark.parametrize(
    ("degrees", "world", "message"),
    [
        ({"tp": 3}, 4, "tp=3 does not divide the world size 4"),
        ({"dp_shard": 2}, 4, "set distributed.dp_shard=4"),
        ({"dp_shard": 2, "ep": 4}, 8, "ep takes no ranks of its own: set distributed.dp_shard=8"),
        ({"ep": 3}, 4, "use 1, 2 or 4"),
        ({"edp_shard": 3}, 4, "edp_shard=3"),
        ({"dp_replicate": -1}, 4, "both -1"),
        ({"pp": 2, "pp_split": [1, 2, 3]}, 2, "has 2 stages"),
        ({"pp": 2, "pp_stages_per_rank": 2}, 2, "interleaved"),
        ({"pp": 2, "reshard_after_forward": True}, 2, "leave it out"),
    ],
)
def test_an_impossible_mesh_is_refused_with_one_that_works(degrees, world, message):
    with pytest.raises(InputError, match=message):
        DistributedConfig(**degrees).resolve(world)


@pytest.mark.parametrize(
    ("arch", "degrees", "message"),
    [
        (DENSE, {"tp": 4}, "tp=4 does not divide the model's 6 attention heads; use 1, 2, 3 or 6"),
        (DENSE, {"pp": 4, "pp_schedule": "zbv"}, "8 stages, more than the model's 5 layers"),
        (DENSE, {"pp": 2, "pp_split": [1, 1]}, "add up to the model's 5 layers"),
        (DENSE, {"ep": 2}, "has none"),
        (SPARSE, {"ep": 8}, "12 experts"),
    ],
)
def test_a_layout_that_the_model_does_not_divide_is_refused(arch, degrees, message):
    with pytest.raises(InputError, match=message):
        check_layout(read_architecture(arch), DistributedConfig(**degrees).resolve(8))


def test_the_stage_with_the_output_layer_gets_fewer_layers():
    assert split_layers([1.0] * 10, DistributedConfig(pp=2), head_cost=4) == [range(7), range(7, 10)]


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=4, max_size=8), st.integers(2, 4))
def test_no_split_has_a_cheaper_costliest_stage(costs, stages):
    best = min(
        max(sum(costs[a:b]) for a, b in itertools.pairwise((0, *cuts, len(costs))))
        for cuts in itertools.combinations(range(1, len(costs)), stages - 1)
    )
    split = split_layers(costs, DistributedConfig(pp=stages))
    assert max(sum(costs[layer] for layer in stage) for stage in split) == best


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 40),
    st.integers(1, 9),
    st.integers(1, 5),
    st.integers(1, 4),
    st.sampled_from(["1f1b", "zbv"]),
)
def test_every_sequence_is_dealt_once_within_the_limit(size, limit, dp, pp, schedule):
    plan = plan_batches(size, limit, DistributedConfig(pp=pp, pp_schedule=schedule).resolve(dp * pp))
    dealt = [places for rank in range(dp) for places in plan.deal(size, rank)]
    assert [place for places in dealt for place in places] == list(range(size))
    assert len(dealt) == dp * plan.count >= dp * pp
    assert max(map(len, dealt)) <= plan.rows <= limit
