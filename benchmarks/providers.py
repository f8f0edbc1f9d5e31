"""One Qwen3 in the built-in decoder and in Transformers' code: a step's time, and its activations.

python -m benchmarks.providers --rounds 10
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.workloads import SMALL, Workload, job_of, write_rows
from meshwright.config import Config
from meshwright.job.fill import fill_model
from meshwright.job.resolve import resolve
from meshwright.runtime.session import start_runtime
from meshwright.step.engine import Engine

QWEN3 = SMALL | {"model_type": "qwen3", "hidden_size": 512, "intermediate_size": 1024, "head_dim": 64}


def step(engine, batch):
    began = time.perf_counter()
    engine.update(engine.compute_gradients(batch))
    return time.perf_counter() - began


def saved_bytes(engine, batch):
    """Each storage that autograd saves counts once. The weights' do not count."""
    weights, saved = {shard.local.untyped_storage().data_ptr() for shard in engine.model.shards}, {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step(engine, batch)
    return sum(size for address, size in saved.items() if address not in weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds, workload = parser.parse_args().rounds, Workload(8, 256, 1, config=QWEN3)
    with tempfile.TemporaryDirectory() as folder:
        write_rows(workload, rows := Path(folder, "rows.jsonl"))
        config = Config.model_validate(job_of(workload, rows, folder))
        runtime, runs = start_runtime(config), {}
        for name in ("builtin", "transformers"):
            engine = Engine(resolve(config.replace(model={"implementation": name}), 1), runtime)
            fill_model(engine.model, 0, runtime)
            runs[name] = engine, next(engine.batches(1))
        memory = {name: saved_bytes(*run) for name, run in runs.items()}
        times = [{name: step(*run) for name, run in runs.items()} for _ in range(rounds)]
    for name in runs:
        seconds = statistics.median(one[name] for one in times)
        print(f"{name}: {seconds:.2f} s a step, {memory[name] / 2**20:.0f} MiB saved for backward")
    ratios = [one["transformers"] / one["builtin"] for one in times]
    spread = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
    print(f"Time: {spread}. Memory: {memory['transformers'] / memory['builtin']:.2f}×.")


if __name__ == "__main__":
    main()
