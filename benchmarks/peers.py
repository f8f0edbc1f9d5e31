"""meshwright against its peers: fresh processes in alternation, on the same model, rows, dtype and cores.

The first round runs every setting of each peer. Later rounds run the default one and the fastest.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS, job_of, write_rows
from meshwright.config import Config
from meshwright.job.resolve import resolve
from meshwright.kernels.choose import peak_flops

PRETRAINING = ["Trainer", "Trainer, compiled", "Trainer, 2 ranks", "FSDP2 loop, 2 ranks"]
PEERS = {
    "small": PRETRAINING,
    "135m": PRETRAINING,
    "experts": ["Trainer", "Trainer, 2 ranks"],
    "gemma3": PRETRAINING,
    "lora": ["TRL, padded", "TRL, padding-free"],
    "dpo": ["TRL's DPO", "TRL's DPO, a pair at a time"],
}


def measure(name, contender, rows_file):
    ranks = CONTENDERS[contender][1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    command = [
        sys.executable,
        *torchrun * (ranks > 1),
        "-m",
        "benchmarks.contenders",
        name,
        contender,
        rows_file,
    ]
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // ranks, 1))}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | threads, check=False)
    results = [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("RESULT ")]
    if not results:
        sys.exit(f"{contender} failed on {name}:\n{done.stderr[-3000:]}")
    rate = peak_flops(torch.device("cpu"), torch.float32)
    return {"seconds": results[0]["seconds"], "memory": ranks * results[0]["memory"], "rate": rate}


def compare(name, rounds, gsm8k, folder):
    workload, rows_file = WORKLOADS[name], str(Path(folder, f"{name}.jsonl"))
    write_rows(workload, rows_file, gsm8k)
    provider = resolve(Config.model_validate(job_of(workload, rows_file, folder)), 1).provider
    runs, peers = defaultdict(list), PEERS[name]
    for _ in range(rounds):
        for contender in ("meshwright", *peers):
            runs[contender].append(measure(name, contender, rows_file))
            print(name, contender, runs[contender][-1], file=sys.stderr, flush=True)
        peers = dict.fromkeys([peers[0], min(peers, key=lambda peer: runs[peer][0]["seconds"])]).keys()
        peers = list(peers)

    items = workload.rows * (1 if workload.lora else workload.length)
    flops = items * provider.flops_per_token(workload.length)
    rates = [result["rate"] / 1e9 for results in runs.values() for result in results]
    print(f"\n{name}: after each run, products ran at {min(rates):.0f} to {max(rates):.0f} GFLOP/s\n")
    unit = "Examples" if workload.lora else "Tokens"
    print(f"| | Runs | {unit}/s | meshwright's lead | Peak memory | Of that rate |")
    print("|---|--:|--:|--:|--:|--:|")
    for contender, results in runs.items():
        seconds, memory = (statistics.median(r[key] for r in results) for key in ("seconds", "memory"))
        leads = [
            theirs["seconds"] / ours["seconds"]
            for theirs, ours in zip(results, runs["meshwright"], strict=False)
        ]
        lead = f"{statistics.median(leads):.2f}×" + f" ({min(leads):.2f}–{max(leads):.2f})" * (len(leads) > 1)
        cells = [
            contender,
            len(results),
            f"{items / seconds:,.{2 if workload.lora else 0}f}",
            lead * (contender != "meshwright"),
        ]
        share = statistics.median(flops / result["seconds"] / result["rate"] for result in results)
        cells += [f"{memory / 1e9:.2f} GB", "" if workload.lora else f"{share:.0%}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gsm8k", help="GSM8K's training rows as JSONL, for lora and dpo")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.workloads or WORKLOADS:
            if WORKLOADS[name].lora and not arguments.gsm8k:
                print(f"\n{name} is left out: it needs GSM8K's rows (make bench GSM8K=train.jsonl).")
            else:
                compare(name, arguments.rounds, arguments.gsm8k, folder)


if __name__ == "__main__":
    main()
