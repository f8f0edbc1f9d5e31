"""`verify`, `eval` and `generate`."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from meshwright.cli.options import MAX_LOCAL_RANKS, JobFile, Nproc, Overrides, RunDir, overridden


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


def evaluate(run_dir: RunDir, overrides: Overrides = None, nproc: Nproc = None) -> None:
    """Print the held-out loss and metrics of a run's newest checkpoint as JSON, in any layout."""
    from meshwright.checkpoint.store import find_checkpoint
    from meshwright.cli.train import checked_for_ranks
    from meshwright.config import DistributedConfig
    from meshwright.config.load import override
    from meshwright.job.resolve import stored_config
    from meshwright.launch.local import launch
    from meshwright.runtime.device import device_type

    checkpoint = find_checkpoint(run_dir)
    config = stored_config(checkpoint).replace(train={"compile": False})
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
) -> None:
    """Sample text from a run's newest checkpoint."""
    from meshwright.data.progress import printable
    from meshwright.tools import generate as generating

    text = generating.generate(
        run_dir, prompt, generating.Sampling(max_tokens, temperature, top_k, seed), chat, device
    )
    print(printable(text if chat else prompt + text))
