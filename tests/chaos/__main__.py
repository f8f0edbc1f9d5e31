"""The sweep of faults: `python -m tests.chaos [--seed N] [--faults N]`."""

import argparse
import functools
import random
import shutil
import tempfile
import time
from pathlib import Path

from tests.chaos.faults import KINDS, Fault
from tests.chaos.runs import assert_same_end, chaos_job, finish, land

LAYOUTS = {"fsdp 2": (2, {}), "fsdp 3": (3, {}), "pp 2": (2, {"pp": 2}), "tp 2": (2, {"tp": 2})}
FAULTS_A_RUN = 4
STEPS = 46  # More than the faults of one run can get through.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=120)
    options = parser.parse_args()
    draw, began, root = random.Random(options.seed), time.monotonic(), Path(tempfile.mkdtemp(prefix="chaos-"))
    kinds = [KINDS[number % len(KINDS)] for number in range(options.faults)]
    draw.shuffle(kinds)
    print(f"Seed {options.seed}. If a check fails, the runs stay in {root}.")

    @functools.cache
    def reference(layout):
        nproc, degrees = LAYOUTS[layout]
        finish(chaos_job(root / layout, STEPS, **degrees), nproc)
        return root / layout

    starts = range(0, len(kinds), FAULTS_A_RUN)
    for start in starts:
        layout = draw.choice(list(LAYOUTS))
        nproc, degrees = LAYOUTS[layout]
        config = chaos_job(root / f"run-{start}", STEPS, **degrees)
        mine = kinds[start : start + FAULTS_A_RUN]
        for kind in mine:
            fault = Fault(kind, draw.randrange(nproc), draw.randint(1, 4), draw.random())
            land(fault, config, nproc, restart=draw.random() < 0.3)
        finish(config, nproc)
        assert_same_end(config.run.dir, reference(layout))
        print(f"{time.monotonic() - began:4.0f} s  {layout:6}  bit-exact after {'; '.join(mine)}", flush=True)
    print(f"{len(kinds)} faults of {len(set(kinds))} kinds landed on {len(starts)} runs, which all ended as")
    print("the undisturbed ones did, with each step once in metrics.jsonl and no process left.")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
