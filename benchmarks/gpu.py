"""`make bench-gpu`: meshwright beside the Transformers Trainer on one GPU, within a time budget.

Each case runs in a process of its own and gets a share of the time that is left. A case that fails or runs
out of time keeps the steps that it finished, and the others go on. The figures are written after each step.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

from benchmarks.gpu_contenders import CONTENDERS, MARK
from benchmarks.gpu_workloads import STEPS, TARGET_RATIO, WORKLOADS

# Compiling and drawing weights on the host make a start longer. The plain Trainer does neither.
SHARES = {"Trainer": 2} | dict.fromkeys(CONTENDERS.keys() - {"Trainer"}, 3)


@dataclass
class Case:
    workload: str
    contender: str
    tokens_a_step: int
    start_seconds: float | None = None
    """From the start of the process to the end of its first step."""
    step_seconds: list[float] = field(default_factory=list)
    tokens_per_s: float | None = None
    peak_bytes: int | None = None
    failure: str | None = None
    last_output: str = ""


def measure(case, command, seconds, record):
    """Run `command` for at most `seconds`. Each step that it prints goes into `case`, and is recorded."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # The Trainer would use them all.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": visible, "HF_HUB_OFFLINE": "1"}
    began, times, output = time.monotonic(), [], []
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env=environment,
        process_group=0,
    ) as process:

        def end():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # The compiler's workers too.

        timer = threading.Timer(seconds, end)
        timer.start()
        try:
            for line in process.stdout:
                if not line.startswith(MARK):
                    output += [line] if line.strip() else []
                    continue
                step = json.loads(line.removeprefix(MARK))
                times.append(step["time"])
                case.peak_bytes = step["peak_bytes"]
                if len(times) == 1:
                    case.start_seconds = time.monotonic() - began
                else:
                    case.step_seconds.append(times[-1] - times[-2])
                    case.tokens_per_s = case.tokens_a_step / statistics.median(case.step_seconds)
                record()
                if len(times) == STEPS:
                    return
        finally:
            timer.cancel()
            end()
    if time.monotonic() - began < seconds:
        case.failure = output[-1].strip() if output else f"It ended with status {process.returncode}."
    elif not case.step_seconds:
        case.failure = f"No timed step ended within {seconds:.0f} s."
    case.last_output = "".join(output[-40:])
    record()


def table(cases, has_targets):
    lines = [
        "| Workload | Contender | Tokens/s | Against the Trainer | Timed steps | Start | Peak memory | |",
        "|---|---|--:|--:|--:|--:|--:|---|",
    ]
    baselines = {case.workload: case.tokens_per_s for case in cases if case.contender == "Trainer"}
    for case in cases:
        speed, baseline = case.tokens_per_s, baselines.get(case.workload)
        notes = [f"failed: {case.failure}"] if case.failure else []
        if speed and has_targets and case.contender == "meshwright":
            target = WORKLOADS[case.workload].target
            notes.append(f"{'meets' if speed >= target else 'misses'} {target:,} (set for an H100)")
            if baseline:
                notes.append(f"{'meets' if speed >= TARGET_RATIO * baseline else 'misses'} {TARGET_RATIO} ×")
        cells = [
            case.workload,
            case.contender,
            f"{speed:,.0f}" if speed else "",
            f"{speed / baseline:.2f} ×" if speed and baseline else "",
            str(len(case.step_seconds)),
            f"{case.start_seconds:.0f} s" if case.start_seconds else "",
            f"{case.peak_bytes / 2**30:.1f} GiB" if case.peak_bytes else "",
            "; ".join(notes),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def describe_machine():
    """Asked of another process, so that this one holds none of the GPU's memory."""
    code = "import torch; print(torch.cuda.get_device_name(0))"
    asked = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    if asked.returncode:
        sys.exit("There is no GPU.")
    return {"gpu": asked.stdout.strip()} | {
        name: metadata.version(name) for name in ("torch", "transformers")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["meshwright", "Trainer"])
    parser.add_argument("--seconds", type=float, default=450, help="the budget of all cases together")
    parser.add_argument("--output", type=Path, default=Path("runs/bench-gpu.json"))
    parser.add_argument("--rehearse", action="store_true", help="use tiny shapes, as the null GPU needs")
    given = parser.parse_args()
    deadline, machine = time.monotonic() + given.seconds, describe_machine()
    workloads = {
        name: WORKLOADS[name].tiny() if given.rehearse else WORKLOADS[name] for name in given.workloads
    }
    cases = [
        Case(name, contender, workload.rows * workload.length)
        for contender, (name, workload) in itertools.product(given.contenders, workloads.items())
    ]
    given.output.parent.mkdir(parents=True, exist_ok=True)

    def record():
        figures = machine | {"rehearsal": given.rehearse, "cases": [asdict(case) for case in cases]}
        given.output.write_text(json.dumps(figures, indent=2) + "\n")

    record()
    print(*(f"{key} {value}" for key, value in machine.items()), sep=", ")
    for index, case in enumerate(cases):
        share = SHARES[case.contender] / sum(SHARES[later.contender] for later in cases[index:])
        seconds = max(deadline - time.monotonic(), 0) * share
        print(f"{case.contender} on {case.workload}, for at most {seconds:.0f} s", flush=True)
        with tempfile.TemporaryDirectory(prefix="meshwright-bench-") as folder:
            command = [
                sys.executable,
                "-m",
                "benchmarks.gpu_contenders",
                case.workload,
                case.contender,
                folder,
            ]
            measure(case, [*command, "--rehearse"] if given.rehearse else command, seconds, record)
        print(case.last_output if case.failure else f"  {case.tokens_per_s:,.0f} tokens/s", flush=True)
    print(f"\n{table(cases, not given.rehearse)}\n\nThe figures are in {given.output}.")
    sys.exit(1 if any(case.failure for case in cases) else 0)


if __name__ == "__main__":
    main()
