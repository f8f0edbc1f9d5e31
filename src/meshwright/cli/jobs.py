"""The commands that write or run a job."""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from meshwright.cli.options import MAX_LOCAL_RANKS, JobFile, Nproc, Overrides, overridden
from meshwright.errors import InputError


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put the job and its text.")],
    task: Annotated[str, typer.Option(help="language, dpo, kto, reward or distill.")] = "language",
) -> None:
    """Write DIR/job.toml, a small job that runs as it is, offline."""
    from meshwright.config.task import KEYS
    from meshwright.tools.starter.job import write_starter

    if (name := next((name for name in KEYS if name == task), None)) is None:
        raise InputError(f"--task={task!r} is not one of {', '.join(KEYS)}.")
    job = write_starter(folder, name)
    print(f"Wrote {job}. Train it with:\n  meshwright train {shlex.quote(str(job))}")


def prepare(
    job: JobFile,
    overrides: Overrides = None,
    row: Annotated[int | None, typer.Option(min=1, help="Show this row of each source whole.")] = None,
) -> None:
    """Tokenize a job's data ahead of time, and show what the model will see."""
    from meshwright.config import load_config

    config = load_config(job, overrides or ())
    from meshwright.job.pinning import pin_adapter, pin_source
    from meshwright.job.resolve import open_data, task_of
    from meshwright.tools.prepare import report_corpus

    _, tokenizer, corpus = open_data(*pin_source(pin_adapter(config)[0]), task_of(config), progress=True)
    report_corpus(corpus, tokenizer, row)


def train(
    job: JobFile,
    overrides: Overrides = None,
    nproc: Nproc = None,
    nnodes: Annotated[str, typer.Option(help="Nodes that each run this command: N, or MIN:MAX.")] = "1",
    rdzv_endpoint: Annotated[str | None, typer.Option(help="HOST:PORT where several nodes meet.")] = None,
    max_restarts: Annotated[int, typer.Option(min=0, help="How often to restart failed ranks.")] = 0,
) -> None:
    """Train a job. The same command again resumes it, in this layout or another."""
    from meshwright.config import load_config
    from meshwright.runtime.environment import find_place

    config = load_config(job, overrides or ())
    if find_place().launcher is None and nnodes == "1":
        config.distributed.resolve(nproc or 1)
        if nproc is not None and nproc > 1:
            config = checked_for_ranks(config, nproc)
    from meshwright.launch.job import run_job

    options: dict[str, Any] = {"nnodes": nnodes, "rdzv_endpoint": rdzv_endpoint, "max_restarts": max_restarts}
    raise typer.Exit(run_job(_fit, config, nproc=nproc, **options))


def checked_for_ranks(config: Any, nproc: int) -> Any:
    """Resolve the job before any rank starts, so that it is downloaded, tokenized or refused only once."""
    from meshwright.launch.ranks import start_forkserver

    if config.distributed.device in ("auto", "cpu"):
        start_forkserver()  # It imports torch while this process does.
    from meshwright.job.resolve import resolve

    return resolve(config, nproc, progress=True).config


def _fit(config: Any) -> int:
    from meshwright.train.trainer import Trainer

    with Trainer(config) as trainer:
        return 75 if trainer.fit().status == "preempted" else 0


def submit(
    job: JobFile,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the script, and do nothing else.")
    ] = False,
    max_restarts: Annotated[int, typer.Option(min=0, help="How often to restart failed ranks.")] = 0,
) -> None:
    """Queue a job on Slurm as its [slurm] section says. It saves before each time limit and is requeued."""
    from meshwright.config import load_config
    from meshwright.launch import slurm

    submission = slurm.plan_submission(load_config(job, overrides or ()), max_restarts)
    if dry_run:
        print(submission.script, end="")
        return
    job_id = slurm.submit(submission)
    print(f"Submitted job {job_id}. Its output goes to {submission.frozen_path.parent}/{job_id}.log")


def verify(
    job: JobFile,
    overrides: Overrides = None,
    nproc: Annotated[
        int, typer.Option(min=1, max=MAX_LOCAL_RANKS, help="The layout's ranks, all on this machine.")
    ] = 2,
    steps: Annotated[int, typer.Option(min=1, help="Steps over which loss and norm are compared.")] = 3,
    shrink: Annotated[
        bool, typer.Option("--shrink", help="First cut the model, the data and the layout to size.")
    ] = False,
) -> None:
    """Check the job's layout against one process, and its kernels against float32. Exits 1 on a fault."""
    from meshwright.config import load_config

    config = load_config(job, overrides or ())
    with tempfile.TemporaryDirectory(prefix="meshwright-shrink-") as folder:
        if shrink:
            from meshwright.tools.verify import shrink as shrinking

            config = shrinking.shrink(config, nproc, steps, Path(folder), overridden(overrides))
            print(shrinking.describe(config, nproc))
        config.distributed.resolve(nproc)
        from meshwright.tools.verify import run as verifying

        verdict = verifying.verify(config, nproc, steps)
    print(verdict)
    raise typer.Exit(0 if verdict.passed else 1)
