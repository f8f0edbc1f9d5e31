import gc
import threading

import torch

from meshwright.checkpoint import writing
from meshwright.checkpoint.background import BackgroundWriter
from meshwright.checkpoint.snapshot import Snapshot
from meshwright.checkpoint.store import find_checkpoint
from meshwright.runtime.session import start_runtime
from meshwright.runtime.shards import Shard
from meshwright.train.saving import Saver
from meshwright.train.trainer import Trainer
from tests.null_gpu import control
from tests.null_gpu.support import cpu_job, history, on_gpu, on_ranks
from tests.support import stored_tensors


def pinned_bytes():
    return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)


def test_a_snapshot_pins_little_more_than_it_holds_and_waits_for_the_device_once():
    # Each has 3 MiB, which torch's allocator would round up to 4.
    values = [torch.randn(6, 256, 512) for _ in range(23)]
    shards = [Shard(str(n), (6, 256, 512), (0, 0, 0), value.cuda()) for n, value in enumerate(values)]
    gc.collect()
    torch.accelerator.empty_host_cache()  # Earlier tests' blocks would be used again, and not counted.
    snapshot, before = Snapshot(), pinned_bytes()
    snapshot.take(shards)
    held, reads = pinned_bytes() - before, control.blocking_reads()
    assert 23 * 3 * 2**20 <= held < 24 * 3 * 2**20
    copies = snapshot.take(shards)
    assert (pinned_bytes() - before, control.blocking_reads() - reads) == (held, 1)
    assert sum(copy.local.numel() for copy in copies) == sum(value.numel() for value in values)
    for copy in copies:
        assert copy.local.is_pinned() and torch.equal(copy.local, values[int(copy.name)][copy.box.slices])


def reads_while_polling(config):
    go, save_file = threading.Event(), writing.save_file
    writing.save_file = lambda *args: go.wait() and save_file(*args)
    with start_runtime(config) as runtime, BackgroundWriter(runtime) as writer:
        saver = Saver(config, writer, total_steps=9, identity={})
        ones = torch.ones(3, device=runtime.device)
        saver.save(1, [Shard("w", (3 * runtime.world_size,), (3 * runtime.rank,), ones)], {})
        before = control.blocking_reads()
        writer.poll()
        go.set()
        return control.blocking_reads() - before


def train_in_legs_and_poll(whole, parts, polled):
    for config in (whole, parts.replace(train={"stop_at": 2}), parts):
        with Trainer(config) as trainer:
            trainer.fit()
    return reads_while_polling(polled)


def test_replicas_write_equal_shares_resume_exactly_and_poll_without_a_read(tmp_path):
    job = cpu_job(tmp_path, checkpoint={"every": 2})
    jobs = [on_gpu(job, tmp_path / name, dp_replicate=2, dp_shard=2) for name in ("whole", "parts", "polled")]
    assert on_ranks(train_in_legs_and_poll, 4, *jobs) == [0] * 4
    assert not any("skipped" in line for line in history(jobs[0]))
    for step in ("step-000002", "step-000003"):  # The first is from a snapshot, the last from the device.
        entries = find_checkpoint(tmp_path / "whole/checkpoints" / step).tensors.values()
        boxes = [(name, torch.Size(box.size).numel()) for entry in entries for name, box in entry.boxes]
        written = [sum(size for name, size in boxes if name == f"rank-{n:05d}.safetensors") for n in range(4)]
        assert max(written) < 1.1 * min(written)
    whole, parts = (stored_tensors(tmp_path / name) for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
