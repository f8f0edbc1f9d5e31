"""Writing and submitting a Slurm batch script. No torch."""

import hashlib
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from meshwright.config import Config, dump_config
from meshwright.config.paths import expanded
from meshwright.config.slurm import SlurmConfig
from meshwright.errors import InputError, RunError
from meshwright.runtime.disk import write_atomically

# The script asks for a requeue only if rank 0 has left this file, which it does after the last barrier.
# srun's own status will not do: it is 75 as soon as one task's is, whatever became of the others.
_SAVED = "{job}-{restart}.saved"
# Many clusters give a job one core and a few GB unless it asks. A rank on a GPU needs cores for its loader
# and NCCL's threads, and room for a snapshot of its state.
_CORES_PER_GPU, _GIB_PER_GPU = 8, 64
_CORES_PER_CPU_RANK, _GIB_PER_CORE = 4, 2
_SCRIPT = """\
#!/bin/bash
{directives}

restart=${{SLURM_RESTART_COUNT:-0}}
if [ "$restart" -gt {max_requeues} ]; then
    echo "Requeued more than slurm.max_requeues={max_requeues} times. Submit the job again to continue." >&2
    exit 1
fi

set -e
{setup}status=0
{command} || status=$?

if [ -e {folder}/"{saved}" ]; then
    if [ "$restart" -ge {max_requeues} ]; then
        echo "Saved, with slurm.max_requeues={max_requeues} used up. Submit the job again to continue." >&2
    elif [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then  # Not after scancel.
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
"""


@dataclass(frozen=True)
class Submission:
    """A batch script, and a copy of the config for it to run, so that later edits of the job do not count."""

    script: str
    frozen: str
    frozen_path: Path


def plan_submission(config: Config, max_restarts: int = 0) -> Submission:
    slurm, folder, frozen = config.slurm, _folder(config), dump_config(config)
    nproc = slurm.ranks_per_node or slurm.gpus_per_node or 1
    config.distributed.resolve(slurm.nodes * nproc)
    if nproc > slurm.gpus_per_node > 0:
        raise InputError(
            f"slurm.ranks_per_node={nproc} is more than slurm.gpus_per_node={slurm.gpus_per_node}."
        )
    for path in (folder, Path.cwd()):
        if "\\" in str(path) or not str(path).isprintable():
            raise InputError(f"Slurm cannot use {str(path)!r}: it has a backslash or a control character.")
    frozen_path = folder / f"job-{hashlib.sha256(frozen.encode()).hexdigest()[:12]}.toml"
    cores, memory = _cores_and_memory(slurm, nproc)
    options = {
        "job-name": folder.parent.name,
        "account": slurm.account,
        "partition": slurm.partition,
        "qos": slurm.qos,
        "nodes": slurm.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": slurm.gpus_per_node or None,
        "cpus-per-task": cores,
        "mem": memory,
        "time": slurm.time,
        "signal": f"USR1@{slurm.margin_sec}",
        "chdir": Path.cwd(),
        "output": f"{str(folder).replace('%', '%%')}/%j.log",
        "open-mode": "append",
    }
    directives = [f"--{name}={value}" for name, value in options.items() if value is not None]
    directives += ["--requeue" if slurm.max_requeues else "--no-requeue", *slurm.options]
    # --kill-on-bad-exit would take the first task's 75 for a failure and kill the tasks that still save.
    command = ["srun", "--kill-on-bad-exit=0", "--wait=120"]
    command += [f"--cpus-per-task={cores}"] if cores else []
    command += [sys.executable, "-m", "meshwright", "train", str(frozen_path), f"--nproc={nproc}"]
    command += [f"--max-restarts={max_restarts}"] if max_restarts else []
    script = _SCRIPT.format(
        directives="\n".join(f"#SBATCH {_quote_directive(directive)}" for directive in directives),
        max_requeues=slurm.max_requeues,
        setup="".join(f"{line}\n" for line in slurm.setup),
        command=shlex.join(command),
        folder=shlex.quote(str(folder)),
        saved=_SAVED.format(job="$SLURM_JOB_ID", restart="$restart"),
    )
    return Submission(script, frozen, frozen_path)


def submit(submission: Submission) -> str:
    """Write the files into the run's folder and queue the script. Returns the job's id."""
    script_path = submission.frozen_path.with_suffix(".sbatch")
    try:
        script_path.parent.mkdir(parents=True, exist_ok=True)
        if not submission.frozen_path.exists():  # Named after its contents; a queued job may be reading it.
            write_atomically(submission.frozen_path, submission.frozen.encode())
        script_path.write_text(submission.script, encoding="utf-8")
    except OSError as error:
        raise RunError(f"Cannot write to {script_path.parent}: {error.strerror}.") from None
    try:
        done = subprocess.run(["sbatch", "--parsable", str(script_path)], capture_output=True, text=True)
    except OSError as error:
        raise RunError(f"Cannot run sbatch ({error.strerror}). The script is {script_path}.") from None
    if done.returncode:
        hint = ""
        if re.search(r"(?i)cpu|memory|node configuration", done.stderr):
            hint = "\nTo ask for less, set slurm.cpus_per_node, or add --mem=SIZE to slurm.options."
        raise RunError(f"sbatch refused {script_path}:\n{done.stderr.strip()}{hint}")
    sys.stderr.write(done.stderr)
    return done.stdout.strip().partition(";")[0]


def note_preemption(config: Config) -> None:
    """Tell the batch script, if there is one, that the job has saved and may be requeued."""
    job, restart = os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_RESTART_COUNT", "0")
    if job.isdecimal() and restart.isdecimal() and _folder(config).is_dir():
        (_folder(config) / _SAVED.format(job=job, restart=restart)).touch()


def _cores_and_memory(slurm: SlurmConfig, nproc: int) -> tuple[int | None, str | None]:
    """The cores and memory to ask for on each node. Either is None if `slurm.options` set it."""
    given = {option.partition("=")[0] for option in slurm.options}
    whole_node, gpus = "--exclusive" in slurm.options, slurm.gpus_per_node
    cores = slurm.cpus_per_node or (_CORES_PER_GPU * gpus if gpus else _CORES_PER_CPU_RANK * nproc)
    # A whole node comes with all its cores, but with all its memory only for --mem=0.
    memory = "0" if whole_node else f"{_GIB_PER_GPU * gpus if gpus else _GIB_PER_CORE * cores}G"
    has_cores = whole_node or bool(given & {"--cpus-per-task", "--cpus-per-gpu"})
    has_memory = bool(given & {"--mem", "--mem-per-cpu", "--mem-per-gpu"})
    return slurm.cpus_per_node if has_cores else cores, None if has_memory else memory


def _folder(config: Config) -> Path:
    return expanded(config.run.dir).resolve() / "slurm"


def _quote_directive(option: str) -> str:
    """sbatch reads quotes as a shell does, but takes a backslash for an escape inside them too."""
    name, equals, value = option.partition("=")
    return name + equals + (shlex.quote(value.replace("\\", "\\\\")) if equals else "")
