"""`init`, `prepare` and `train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from meshwright.cli.options import JobFile, Nproc, Overrides


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put the job and its text.")],
) -> None:
    """Write DIR/job.toml, a small job that runs as it is, offline."""
    import shlex

    from meshwright.tools.starter import write_starter

    job = write_starter(folder)
    print(f"Wrote {job}. Train it with:\n  meshwright train {shlex.quote(str(job))}")


def prepare(job: JobFile, overrides: Overrides = None) -> None:
    """Tokenize a job's data ahead of time, and show what the model will see."""
    from meshwright.config import load_config

    config = load_config(job, overrides or ())
    from meshwright.job.resolve import open_data, pin_source
    from meshwright.tools.prepare import report_corpus

    _, tokenizer, corpus = open_data(*pin_source(config), progress=True)
    report_corpus(corpus, tokenizer)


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
    """Download, tokenize and refuse what cannot work once, before any rank starts."""
    from meshwright.launch.ranks import start_forkserver

    if config.distributed.device in ("auto", "cpu"):
        start_forkserver()  # It imports torch while this process does.
    from meshwright.job.resolve import resolve

    return resolve(config, nproc, progress=True).config


def _fit(config: Any) -> int:
    from meshwright.train.trainer import Trainer

    with Trainer(config) as trainer:
        return 75 if trainer.fit().status == "preempted" else 0
