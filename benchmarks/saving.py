"""How long a save stalls training, against blocking saves of the same tensors, in alternation.

python -m benchmarks.saving [--rounds 3] [--dir FOLDER_ON_THE_DISK_TO_TEST]
"""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch

from meshwright.checkpoint.folders import flush
from meshwright.checkpoint.store import find_checkpoint
from meshwright.checkpoint.writing import write_checkpoint
from meshwright.observe.callbacks import Callback
from meshwright.runtime.shards import Shard
from meshwright.train.trainer import Trainer

SMOLLM2_135M = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
ROWS, LENGTH = 4, 512


class Stopwatch(Callback):
    """Even steps end in a save, so odd steps run beside a write. The first save is cold, and is set apart."""

    def __init__(self, folder):
        self.folder = folder
        self.seconds, self.tensors, self.clock = defaultdict(list), {}, time.perf_counter()

    def lap(self, name=None):
        self.seconds[name].append(time.perf_counter() - self.clock)
        self.clock = time.perf_counter()

    def on_step(self, trainer, metrics):
        self.lap(None if trainer.step < 4 else "step beside a write" if trainer.step % 2 else "step")
        if trainer.step >= 4 and trainer.step % 2 == 0:
            self.save_blocking(trainer)

    def on_checkpoint(self, trainer, step):
        self.lap("cold stall" if step == 2 else "warm stall" if step % 2 == 0 else None)

    def save_blocking(self, trainer):
        if not self.tensors:
            checkpoint = find_checkpoint(trainer.config.run.dir)
            self.tensors = {key: checkpoint.read(key) for key in checkpoint.tensors}
        shards = [Shard(key, tuple(t.shape), (0,) * t.ndim, t) for key, t in self.tensors.items()]
        self.lap()
        write_checkpoint(self.folder, shards, {}, trainer.runtime)
        self.lap("blocking save")
        torch.save(self.tensors, self.folder / "plain.pt")
        flush(self.folder / "plain.pt")
        self.lap("torch.save and fsync")
        shutil.rmtree(self.folder)
        self.lap()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.dir) as name:
        folder, draw, steps = Path(name), random.Random(0), 2 * options.rounds + 3
        rows = ({"input_ids": draw.choices(range(49152), k=LENGTH)} for _ in range(ROWS * steps))
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        job = {
            "run": {"dir": str(folder / "run")},
            "model": {"config": SMOLLM2_135M},
            "data": {
                "train": str(folder / "rows.jsonl"),
                "seq_len": LENGTH,
                "cache_dir": str(folder / "cache"),
            },
            "train": {"steps": steps, "global_batch_size": ROWS, "micro_batch_size": ROWS, "compile": False},
            "checkpoint": {"every": 2, "keep": 1},
        }
        watch = Stopwatch(folder / "blocking")
        with Trainer(job, callbacks=[watch]) as trainer:
            trainer.fit()
    median = {name: statistics.median(laps) for name, laps in watch.seconds.items() if name}
    size = sum(tensor.nbytes for tensor in watch.tensors.values())
    print(f"\n{size / 1e9:.2f} GB a checkpoint; medians of {options.rounds} rounds")
    for name, seconds in median.items():
        print(f"  {name:22}{seconds:7.2f} s")
    for plain in ("blocking save", "torch.save and fsync"):
        print(f"warm stall / {plain}: {median['warm stall'] / median[plain]:.2f}")


if __name__ == "__main__":
    main()
