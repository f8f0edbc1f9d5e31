import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import meshwright as mw
from meshwright.checkpoint import snapshot
from meshwright.checkpoint.shares import share_to_write
from meshwright.checkpoint.store import find_checkpoint
from meshwright.checkpoint.writing import write_checkpoint
from meshwright.errors import RunError
from meshwright.launch.local import launch
from meshwright.runtime.session import alone_on_cpu
from meshwright.runtime.shards import Copies, Shard
from tests.support import SPARSE, stored_tensors, tiny_job, train

SHAPES = st.lists(st.lists(st.integers(0, 9), max_size=3).map(tuple), max_size=8)
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)


def shards_of(shapes, index=0, count=1):
    """Each begins at 1 in every dim of its tensor."""
    return [
        Shard(
            f"w{number}",
            tuple(size + 1 for size in shape),
            (1,) * len(shape),
            torch.arange(math.prod(shape)).view(shape).to(DTYPES[number % 4]),
            owner=index == 0,
            copies=Copies(("dp_replicate",), index, count),
        )
        for number, shape in enumerate(shapes)
    ]


def assert_each_element_once(parts, shards):
    for shard in shards:
        times = torch.zeros(shard.local.shape)
        for part in (part for part in parts if part.name == shard.name):
            within = part.box.within(shard.box).slices
            assert torch.equal(part.local, shard.local[within])
            times[within] += 1
        assert (times == 1).all() and any(part.name == shard.name for part in parts)


@settings(deadline=None, derandomize=True)
@given(SHAPES, st.integers(1, 7))
def test_the_copies_write_each_element_once_and_add_a_box_each_at_most(shapes, count):
    shares = [share_to_write(shards_of(shapes, index, count)) for index in range(count)]
    parts = [part for share in shares for part in share]
    assert_each_element_once(parts, shards_of(shapes))
    assert sum(part.local.numel() > 0 for part in parts) < len(shapes) + count


@settings(deadline=None, derandomize=True)
@given(SHAPES)
def test_a_snapshot_holds_each_element_once_however_its_slabs_fall(shapes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(snapshot, "SMALL_BYTES", 64)
        taker, live = snapshot.Snapshot(), shards_of(shapes)
        taker.take(shards_of(shapes[1:]))
        copies = taker.take(live)
    for shard in live:
        shard.local.zero_()
    assert_each_element_once(copies, shards_of(shapes))


def test_a_snapshot_of_experts_wastes_little_in_sizes_that_torch_does_not_round_up():
    experts = [
        Shard(f"w{n}", (128, 768, 2048), (0, 0, 0), torch.empty(2, 768, 2048, device="meta"))
        for n in range(432)
    ]
    sizes = [size for size, _ in snapshot._pack(experts)]
    assert all(size & (size - 1) == 0 for size in sizes) and len(sizes) < 12
    assert sum(sizes) < 1.01 * sum(shard.local.nbytes for shard in experts)


def test_a_snapshot_reuses_its_memory():
    taker = snapshot.Snapshot()
    first, second = (taker.take(shards_of([(3, 4), (5,)])) for _ in range(2))
    assert [shard.local.data_ptr() for shard in first] == [shard.local.data_ptr() for shard in second]


def test_a_shard_that_its_copies_leave_unwritten_is_noticed(tmp_path):
    shards = [
        Shard(name, (4,), (0,), torch.ones(4), copies=Copies(("dp_replicate",), 0, 2)) for name in ("a", "b")
    ]
    with pytest.raises(RunError, match="each element of b exactly once"):
        write_checkpoint(tmp_path / "saved", shards, {}, alone_on_cpu())


def elements_by_file(run_dir):
    elements = Counter()
    for entry in find_checkpoint(run_dir).tensors.values():
        for name, box in entry.boxes:
            elements[name] += math.prod(box.size)
    return list(elements.values())


def test_all_copies_of_dense_weights_and_experts_write_equal_shares(tmp_path):
    # Step 1 is written from a snapshot, and step 2 from the live tensors.
    job = tiny_job(tmp_path / "one", SPARSE, train={"steps": 2}, checkpoint={"every": 1})
    train(job)
    train(
        job.replace(run={"dir": str(tmp_path / "four")}, distributed={"dp_replicate": 2, "tp": 2, "ep": 2}), 4
    )
    for step in ("checkpoints/step-000001", "checkpoints/step-000002"):
        elements = elements_by_file(tmp_path / "four" / step)
        assert len(elements) == 4 and max(elements) < 1.05 * min(elements)
        found, expected = (stored_tensors(tmp_path / run / step) for run in ("four", "one"))
        assert found.keys() == expected.keys()
        for key, tensor in expected.items():
            assert (found[key] - tensor).norm() <= 2e-3 * tensor.norm(), key


def save_replicas(folder):
    with mw.setup_distributed({"distributed": {"device": "cpu"}}) as runtime:
        model = runtime.wrap_model(nn.Sequential(nn.Linear(5, 200), nn.BatchNorm1d(200)), strategy="none")
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.randn(4, 5) + runtime.rank).square().sum().backward()
        optimizer.step()
        runtime.save_checkpoint(folder, 1, model, optimizer)
        return model[0].weight.full_tensor().tolist(), model[1].running_mean.tolist()


def test_the_replicas_of_a_hand_written_loop_share_its_weights_but_not_its_buffers(tmp_path):
    (weight, mean), (_, other_mean) = launch(save_replicas, 2, tmp_path)
    checkpoint, (first, second) = find_checkpoint(tmp_path), elements_by_file(tmp_path)
    assert checkpoint.read("model/0.weight").tolist() == weight
    assert checkpoint.read("model/1.running_mean").tolist() == mean != other_mean
    assert 0 < first - second < 420, "The main rank also writes the buffers and the counts of steps."
