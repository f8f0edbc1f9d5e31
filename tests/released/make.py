"""Make the runs of a release with that release's own code, and record what it gets from them.

    mkdir /tmp/release && git archive 371c187 src | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release/src python tests/released/make.py tests/released/0.1.0

A release's folder is never made again to get a test to pass: it stands for what users have on their disks.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jobs
import tomli_w

import meshwright as mw

HOME = Path(jobs.HOME)
COMMON = {
    "data": {"train": "text.jsonl", "eval_fraction": 0.2, "seq_len": 24, "cache_dir": "cache"},
    "train": {"steps": 20, "stop_at": jobs.SAVED, "global_batch_size": 4, "micro_batch_size": 2},
    "optimizer": {"lr": 0.01},
}


def python(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def train(name, ranks, sections):
    job = {key: COMMON.get(key, {}) | sections.get(key, {}) for key in COMMON | sections}
    Path(f"{name}.toml").write_text(tomli_w.dumps(job))
    python("meshwright", "train", f"{name}.toml", "--nproc", ranks)


def observe(name):
    run = HOME / "runs" / name
    python("meshwright", "export", run, f"exports/{name}")
    return {
        "evaluation": json.loads(python("meshwright", "eval", run).splitlines()[-1]),
        "export": jobs.digests(HOME / "exports" / name),
        "sample": jobs.sample(run),
        "curve": jobs.resume(run),
    }


def main(destination):
    if not mw.__file__.startswith(tuple(os.environ["PYTHONPATH"].split(os.pathsep))):
        sys.exit(f"PYTHONPATH must hold the release, but meshwright is {mw.__file__}.")
    HOME.mkdir()
    os.chdir(HOME)
    rows = [{"text": f"The mill turns {n} times on day {n * n % 7}, and rests."} for n in range(20)]
    Path("text.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, (ranks, sections) in jobs.JOBS.items():
        train(name, ranks, sections)
        if name == "dense":
            python("meshwright", "export", "runs/dense", "base")
    python("torch.distributed.run", "--standalone", "--nproc-per-node=2", jobs.__file__, "runs/own-loop")
    shutil.copytree(HOME, destination, ignore=shutil.ignore_patterns("logs", "lock", ".lock"))
    for name in jobs.JOBS:
        (destination / f"{name}.toml").unlink()

    expected = {name: observe(name) for name in jobs.JOBS}
    expected["own-loop"] = jobs.own_loop(HOME / "runs/own-loop", jobs.CONTINUED)[1]
    text = (HOME / "text.jsonl").stat()
    expected["text's times"] = [text.st_mtime_ns, text.st_ctime_ns]  # They name its entry in the cache.
    (destination / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree(HOME)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
