"""`make bench-null-gpu`: what one step of each example job queues on rank 0, at full size and compiled.

The null GPU computes nothing here, so these are counts and sizes, and not times.
"""

import sys
from pathlib import Path

from tests.null_gpu.full_size import measure

EXAMPLES = Path(__file__).parents[1] / "examples"
# A job file, the ranks, and changes to it.
JOBS = [
    ("llama3-8b", 64, ""),
    ("llama3-8b", 64, "distributed.tp=8 train.global_batch_size=64"),
    ("llama3-8b", 64, "distributed.cp=8 train.global_batch_size=64"),
    ("qwen3-30b-a3b", 64, ""),
    ("llama3-8b-lora", 1, ""),
    ("llama3-8b-qlora", 1, ""),
    ("llama3-70b", 512, ""),
]


def main(wanted=""):
    print(
        "| Job | Ranks | Launches a micro-batch | Blocking reads a step | Graphs | Peak GiB | Reserved GiB "
        "| Bytes with a product beside them |\n|---|--:|--:|--:|--:|--:|--:|---|"
    )
    for name, ranks, changes in JOBS:
        title = " ".join([name, *changes.split()[:1]]).replace("distributed.", "")
        if wanted in title:
            found = measure(EXAMPLES / f"{name}.toml", ranks, *changes.split())
            shares = ", ".join(f"{axis} {share:.0%}" for axis, share in found["overlap"].items())
            print(
                f"| {title} | {ranks} | {found['launches']:,.0f} | {found['reads']} | {found['graphs']} "
                f"| {found['peak_gib']:.1f} | {found['reserved_gib']:.1f} | {shares} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
