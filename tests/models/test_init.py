import hashlib
import threading

import numpy as np
import pytest
import torch

from meshwright.models import init as initializers
from meshwright.models.init import init_normal, init_uniform
from meshwright.runtime.shards import Box, Shard


def drawn(shape, box=None, name="w", seed=0, init=init_normal):
    box = box or Box.whole(shape)
    shard = Shard(name, shape, box.start, torch.empty(box.size))
    init(shard, seed, 0.5)
    return shard.local


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ((700, 300), Box((217, 100), (300, 7))),
        ((200_000,), Box((65_000,), (70_000,))),
        ((4, 300, 300), Box((1, 150, 0), (2, 150, 300))),
        ((3, 5), Box((3, 0), (0, 5))),
        ((), Box((), ())),
    ],
)
def test_a_part_is_the_same_as_that_part_of_the_whole(shape, box):
    assert torch.equal(drawn(shape, box), drawn(shape)[box.slices])


def test_blocks_names_and_seeds_differ_and_the_spread_is_right():
    whole = drawn((2, 1 << 16))
    assert not torch.equal(whole[0], whole[1])
    assert not torch.equal(whole, drawn((2, 1 << 16), name="v"))
    assert not torch.equal(whole, drawn((2, 1 << 16), seed=1))
    assert whole.std().item() == pytest.approx(0.5, rel=0.01)
    assert drawn((1 << 16,), init=init_uniform).aminmax() == pytest.approx((-0.5, 0.5), abs=1e-3)


def test_a_seed_means_the_same_weights_in_every_release():
    assert drawn((3,)).tolist() == pytest.approx([0.66011089, -0.44350097, 0.87071186], rel=1e-6)


def block_by_block(shape, draw):
    """The definition, as the first release computed it."""
    name = int.from_bytes(hashlib.sha256(b"w").digest()[:16], "little")
    rows = max((1 << 16) // int(np.prod(shape[1:])), 1)
    blocks = [
        draw(np.random.default_rng([name, block, 0]), (min(rows, shape[0] - top), *shape[1:]))
        for block, top in enumerate(range(0, shape[0], rows))
    ]
    return torch.from_numpy(np.concatenate(blocks) * np.float32(0.5))


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    ("shape", "box"),
    [((9001, 300), Box((217, 100), (8500, 7))), ((9, 300, 300), Box((1, 150, 0), (7, 150, 300)))],
)
def test_any_number_of_threads_draws_the_same_bits(monkeypatch, threads, shape, box):
    monkeypatch.setattr(initializers, "_threads", lambda: threads)
    normal = block_by_block(shape, lambda random, size: random.standard_normal(size, dtype=np.float32))
    uniform = block_by_block(shape, lambda random, size: 2 * random.random(size, dtype=np.float32) - 1)
    assert torch.equal(drawn(shape), normal)
    assert torch.equal(drawn(shape, box), normal[box.slices])
    assert torch.equal(drawn(shape, box, init=init_uniform), uniform[box.slices])


def test_blocks_are_drawn_at_the_same_time(monkeypatch):
    monkeypatch.setattr(initializers, "_threads", lambda: 3)
    all_three, default_rng = threading.Barrier(3, timeout=60), np.random.default_rng
    expected = drawn((3, 1 << 16))
    monkeypatch.setattr(np.random, "default_rng", lambda seed: (all_three.wait(), default_rng(seed))[1])
    assert torch.equal(drawn((3, 1 << 16)), expected)
