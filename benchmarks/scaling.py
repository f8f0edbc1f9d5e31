"""How speed holds up: on two ranks, beside the overhead, at ten times the work, and at start-up."""

import argparse
import contextlib
import io
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.workloads import SMALL, WORKLOADS, job_of, write_rows
from meshwright import Config, Trainer
from meshwright.launch.local import launch
from meshwright.observe.history import read_history

# For each dimension: the workload, the layout, and the rows of a micro-batch.
LAYOUTS = {
    "dp_shard": ("small", {"dp_shard": 2, "reshard_after_forward": False}, 16),
    "tp": ("small", {"tp": 2}, 16),
    "cp": ("small", {"cp": 2, "reshard_after_forward": False}, 16),
    "pp": ("small", {"pp": 2}, 2),
    "ep": ("experts", {"ep": 2, "reshard_after_forward": False}, 16),
}
CONTROL, LOCKSTEP = "two unrelated jobs", "two bare loops in lockstep"
TINY = SMALL | {"hidden_size": 64, "intermediate_size": 128, "head_dim": 8}


def fit(config, threads):
    torch.set_num_threads(threads)
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), Trainer(config) as trainer:
        trainer.fit()
    lines = list(read_history(Path(config.run.dir)))
    outside = time.perf_counter() - start - sum(line["time/step"] for line in lines)
    return lines[2:], outside


def run(workload, ranks=1, threads=1, data=1, **sections):
    """The lines of the warm steps, and the seconds outside all steps, with the data prepared before."""
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        write_rows(replace(workload, steps=data * workload.steps), rows)
        config = Config.model_validate(job_of(workload, rows, folder)).replace(**sections)
        with contextlib.redirect_stderr(io.StringIO()):
            Trainer(config.model_copy(update={"distributed": Config().distributed})).close()
        return launch(fit, ranks, config, threads)[0]


def median(lines, key="time/step"):
    return statistics.median(line[key] for line in lines)


def side_by_side(workload):
    """Seconds a step of each of two one-thread jobs: what the machine itself allows two ranks."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        return statistics.mean(median(lines) for lines, _ in pool.map(run, [workload] * 2))


def products(pipe=None):
    """Seconds for a loop of products that meets its partner, if it has one, 40 times in a step's work."""
    torch.set_num_threads(1)
    a, b, out = torch.ones(4096, 256), torch.ones(256, 768), torch.empty(4096, 768)
    for index in range(205):
        if index == 5:
            start = time.perf_counter()
        torch.mm(a, b, out=out)
        if pipe:
            pipe.send(None)
            pipe.recv()
    return time.perf_counter() - start


def lockstep():
    """What the machine allows two processes that wait for each other, with no trainer and nothing sent."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(products).result() / max(pool.map(products, multiprocessing.Pipe()))


def ranks(rounds):
    print("| Dimension | Workload | Share of twice one rank |\n|---|---|--:|")
    shares = {name: [] for name in (*LAYOUTS, CONTROL, LOCKSTEP)}
    for _ in range(rounds):
        alone = {}
        for name, (kind, layout, rows) in LAYOUTS.items():
            workload = replace(WORKLOADS[kind], steps=5)
            alone[kind] = alone.get(kind) or median(run(workload)[0])
            lines, _ = run(workload, 2, distributed=layout, train={"micro_batch_size": rows})
            shares[name].append(alone[kind] / median(lines) / 2)
        shares[CONTROL].append(alone["small"] / side_by_side(replace(WORKLOADS["small"], steps=5)))
        shares[LOCKSTEP].append(lockstep())
    for name, found in shares.items():
        spread = f" ({min(found):.0%}–{max(found):.0%})" * (rounds > 1)
        print(f"| {name} | {LAYOUTS.get(name, ['small'])[0]} | {statistics.median(found):.0%}{spread} |")


def overhead():
    lines, _ = run(replace(WORKLOADS["small"], steps=20), threads=os.cpu_count())
    rest = [1 - (x["time/forward_backward"] + x["time/optimizer"]) / x["time/step"] for x in lines]
    print(f"Outside forward, backward and the optimizer: {statistics.mean(rest):.2%} of a step")


def growth():
    base = replace(WORKLOADS["small"], config=TINY, rows=2, length=64, steps=200)
    cases = {
        "base": (base, 1),
        "10 × data": (base, 10),
        "10 × steps": (replace(base, steps=2000), 1),
        "10 × layers": (replace(base, config=TINY | {"num_hidden_layers": 40}, steps=40), 1),
    }
    print("| | Start-up and last save | Step | Memory after a tenth | At the end |\n|---|--:|--:|--:|--:|")
    for name, (workload, data) in cases.items():
        lines, outside = run(workload, data=data)
        early, late = (lines[index]["memory_bytes"] / 1e6 for index in (len(lines) // 10, -1))
        print(f"| {name} | {outside:.2f} s | {1e3 * median(lines):.1f} ms | {early:.0f} MB | {late:.0f} MB |")


def startup():
    def seconds(*arguments, until=None):
        start, command = time.perf_counter(), [Path(sys.executable).with_name("meshwright"), *arguments]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process:
            seen = [time.perf_counter() for line in process.stdout if until and line.startswith(until)]
        return (seen[0] if until else time.perf_counter()) - start

    print(f"--help: {statistics.median(seconds('--help') for _ in range(5)):.2f} s")
    for nproc in ("1", "2"):
        with tempfile.TemporaryDirectory() as folder:
            seconds("init", folder)
            arguments = (
                f"{folder}/job.toml",
                "--nproc",
                nproc,
                f"data.cache_dir={folder}/cache",
                "train.stop_at=1",
            )
            print(f"First step, {nproc} rank(s): {seconds('train', *arguments, until='step 1/'):.1f} s")


def main():
    studies = {study.__name__: study for study in (ranks, overhead, growth, startup)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(studies)}; default: all")
    parser.add_argument("--rounds", type=int, default=3, help="of ranks")
    arguments = parser.parse_args()
    studies["ranks"] = partial(ranks, arguments.rounds)
    for name in arguments.studies or studies:
        studies[name]()
        print(flush=True)


if __name__ == "__main__":
    main()
