"""The commands that read a run's folder."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from meshwright.cli.options import Nproc, Overrides, RunDir
from meshwright.errors import InputError

MovedSource = Annotated[str | None, typer.Option(help="The folder of the base model, if it has moved.")]


def evaluate(
    path: Annotated[
        str, typer.Argument(help="A run, a checkpoint, a job file, or a model's or adapter's folder.")
    ],
    overrides: Overrides = None,
    nproc: Nproc = None,
    source: MovedSource = None,
) -> None:
    """Print the held-out loss and metrics as JSON, in any layout. Of a run or a job, at its newest step."""
    from meshwright.checkpoint.store import find_checkpoint
    from meshwright.cli.jobs import checked_for_ranks
    from meshwright.config import DistributedConfig, load_config
    from meshwright.config.load import override
    from meshwright.job.stored import job_of_model, stored_config
    from meshwright.launch.local import launch
    from meshwright.runtime.device import device_type

    folder, is_model = None, False
    if path.lower().endswith((".toml", ".yaml", ".yml")) and not Path(path).is_dir():
        config = load_config(path)
        config = config.replace(model={"source": source}) if source else config
    elif model := job_of_model(path, source):
        config, is_model = model, True
    else:
        checkpoint = find_checkpoint(path)
        config, folder = stored_config(checkpoint, source), str(checkpoint.folder)
    config = config.replace(train={"compile": False})
    config = override(config.model_copy(update={"distributed": DistributedConfig()}), overrides or ())
    if config.data.eval is None and config.data.train is None and config.code.data is None:
        raise InputError("There is nothing to evaluate on: add data.eval=FILE.")
    if is_model and config.task.name in ("dpo", "kto") and config.task.reference is None:
        raise InputError(f"{path} would be compared with itself: add task.reference=MODEL.")
    if nproc is None or nproc == 1:
        _print_evaluation(config, folder)
    else:
        device = device_type(config.distributed.device)
        launch(_print_evaluation, nproc, checked_for_ranks(config, nproc), folder, device=device)


def _print_evaluation(config: Any, checkpoint: str | None) -> None:
    from meshwright.train.trainer import Trainer

    with Trainer(config) as trainer:
        if checkpoint is not None:
            trainer.load(checkpoint)
        values = trainer.evaluate()
        if trainer.runtime.is_main_process:
            print(json.dumps({"step": trainer.step, **values}), flush=True)


def generate(
    path: Annotated[str, typer.Argument(help="A run, a checkpoint, or a model's or adapter's folder.")],
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to write.")] = 200,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=0, help="Choose among this many tokens; 0 for all.")] = 50,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seeds the choices.")] = 0,
    chat: Annotated[
        bool, typer.Option("--chat", help="Make the prompt a user's turn, and print the reply.")
    ] = False,
    device: Annotated[str, typer.Option(help="A device type such as cpu or cuda.")] = "auto",
    source: MovedSource = None,
) -> None:
    """Sample text from a run's newest checkpoint, or from a model."""
    from meshwright.config.samples import Sampling
    from meshwright.data.progress import printable
    from meshwright.tools import generate as generating

    sampling = Sampling.model_construct(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, chat=chat
    )
    text = generating.generate(path, prompt, sampling, seed, device, source)
    print(printable(text if chat else prompt + text))


def export(
    run_dir: RunDir,
    out_dir: Annotated[str, typer.Argument(help="A new folder or URL, or an earlier export of this run.")],
    dtype: Annotated[
        str | None,
        typer.Option(
            help="float32, bfloat16 or float16. Default: the source's; float32 for adapters and new models."
        ),
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Add LoRA adapters to the weights.")] = False,
    checkpoint: Annotated[str, typer.Option(help="Which of the run's: last, best or a step.")] = "last",
    average: Annotated[
        int, typer.Option(min=1, help="Export the mean of this many checkpoints up to that one.")
    ] = 1,
    source: MovedSource = None,
) -> None:
    """Write a folder that Transformers loads, or PEFT if the run trained adapters."""
    from meshwright.export.run import export_run

    export_run(
        run_dir, out_dir, dtype=dtype, merge=merge, checkpoint=checkpoint, source=source, average=average
    )


def report(
    run_dirs: Annotated[list[str], typer.Argument(metavar="RUN_DIR...", help="Runs, finished or live.")],
    out: Annotated[Path | None, typer.Option(help="Default: report.html in the first run's folder.")] = None,
) -> None:
    """Write one self-contained HTML page of charts. Several runs overlay."""
    from meshwright.checkpoint.home import local_run
    from meshwright.config.paths import expanded, is_url
    from meshwright.runtime.urls import locate
    from meshwright.tools.report.page import write_report

    out = expanded(out or Path("" if is_url(run_dirs[0]) else run_dirs[0], "report.html"))
    write_report([local_run(locate(path)) for path in run_dirs], out)
    print(f"Wrote {out}.")


def checkpoints(
    run_dir: RunDir,
    verify: Annotated[bool, typer.Option("--verify", help="Read every file and check its checksum.")] = False,
) -> None:
    """List a run's checkpoints. Exits 1 if one is damaged."""
    from meshwright.tools.listing import print_checkpoints

    raise typer.Exit(0 if print_checkpoints(run_dir, verify) else 1)


def status(run_dir: Annotated[str, typer.Argument(help="A run's folder or URL.")]) -> None:
    """Say whether a run is alive, and how far it is."""
    from meshwright.tools.status import describe_status

    print(describe_status(run_dir))


def replay(
    run_dir: Annotated[str, typer.Argument(help="A run's folder or URL.")],
    step: Annotated[int, typer.Option(min=1, help="The step to take again.")],
    overrides: Overrides = None,
    nproc: Nproc = None,
    data_only: Annotated[bool, typer.Option("--data-only", help="Only list the step's rows.")] = False,
) -> None:
    """Take a step of a run again, in any layout, and show its rows. Exits 1 if it differs from the log."""
    from meshwright.cli.jobs import checked_for_ranks
    from meshwright.launch.local import launch
    from meshwright.runtime.device import device_type
    from meshwright.tools.replay import run, show
    from meshwright.tools.replay.job import open_replay

    if data_only and nproc is not None:
        raise InputError("--nproc would have no effect with --data-only.")
    job = open_replay(run_dir, step, overrides or ())
    if data_only:
        show.print_rows(run.list_rows(job))
        return
    if nproc is None or nproc == 1:
        found = run.replay_step(job)
    else:
        checked_for_ranks(job.config, nproc)
        found = launch(run.replay_step, nproc, job, device=device_type(job.config.distributed.device))[0]
    raise typer.Exit(int(show.print_findings(job, found)))
