"""The commands that read a run's folder."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from meshwright.cli.options import Nproc, Overrides, RunDir

MovedSource = Annotated[str | None, typer.Option(help="The folder of the base model, if it has moved.")]


def evaluate(
    run_dir: RunDir, overrides: Overrides = None, nproc: Nproc = None, source: MovedSource = None
) -> None:
    """Print the held-out loss and metrics of a run's newest checkpoint as JSON, in any layout."""
    from meshwright.checkpoint.store import find_checkpoint
    from meshwright.cli.jobs import checked_for_ranks
    from meshwright.config import DistributedConfig
    from meshwright.config.load import override
    from meshwright.job.stored import stored_config
    from meshwright.launch.local import launch
    from meshwright.runtime.device import device_type

    checkpoint = find_checkpoint(run_dir)
    config = stored_config(checkpoint, source).replace(train={"compile": False})
    config = override(config.model_copy(update={"distributed": DistributedConfig()}), overrides or ())
    if nproc is None or nproc == 1:
        _print_evaluation(config, checkpoint.folder)
    else:
        device = device_type(config.distributed.device)
        launch(_print_evaluation, nproc, checked_for_ranks(config, nproc), checkpoint.folder, device=device)


def _print_evaluation(config: Any, checkpoint: Path) -> None:
    from meshwright.train.trainer import Trainer

    with Trainer(config) as trainer:
        trainer.load(checkpoint)
        values = trainer.evaluate()
        if trainer.runtime.is_main_process:
            print(json.dumps({"step": trainer.step, **values}), flush=True)


def generate(
    run_dir: RunDir,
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
    """Sample text from a run's newest checkpoint."""
    from meshwright.data.progress import printable
    from meshwright.tools import generate as generating

    text = generating.generate(
        run_dir, prompt, generating.Sampling(max_tokens, temperature, top_k, seed), chat, device, source
    )
    print(printable(text if chat else prompt + text))


def export(
    run_dir: RunDir,
    out_dir: Annotated[Path, typer.Argument(help="A new folder, or an earlier export of this run.")],
    dtype: Annotated[
        str | None,
        typer.Option(
            help="float32, bfloat16 or float16. Default: the source's; float32 for adapters and new models."
        ),
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Add LoRA adapters to the weights.")] = False,
    checkpoint: Annotated[str, typer.Option(help="Which of the run's: last, best or a step.")] = "last",
    source: MovedSource = None,
) -> None:
    """Write a folder that Transformers loads, or PEFT if the run trained adapters."""
    from meshwright.export.run import export_run

    export_run(run_dir, out_dir, dtype=dtype, merge=merge, checkpoint=checkpoint, source=source)


def report(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="Runs, finished or live.")],
    out: Annotated[Path | None, typer.Option(help="Default: report.html in the first run's folder.")] = None,
) -> None:
    """Write one self-contained HTML page of charts. Several runs overlay."""
    from meshwright.tools.report.page import write_report

    out = out or run_dirs[0] / "report.html"
    write_report(run_dirs, out)
    print(f"Wrote {out}.")


def checkpoints(
    run_dir: RunDir,
    verify: Annotated[bool, typer.Option("--verify", help="Read every file and check its checksum.")] = False,
) -> None:
    """List a run's checkpoints. Exits 1 if one is damaged."""
    from meshwright.tools.listing import print_checkpoints

    raise typer.Exit(0 if print_checkpoints(run_dir, verify) else 1)
