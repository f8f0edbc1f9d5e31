"""`meshwright submit`."""

from typing import Annotated

import typer

from meshwright.cli.options import JobFile, Overrides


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
