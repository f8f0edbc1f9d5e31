"""`meshwright checkpoints`: what a run has saved, and whether it is intact. No torch."""

from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

from meshwright.checkpoint.folders import list_checkpoints, storage_of
from meshwright.checkpoint.home import follow
from meshwright.checkpoint.manifest import Damaged, Manifest, Pruned, check_sizes, checked_copy, read_manifest
from meshwright.errors import InputError
from meshwright.tools.tables import format_table


def print_checkpoints(path: str | Path, verify: bool) -> bool:
    """Print a line for each checkpoint, and return whether all are intact."""
    run_dir = follow(path)
    if isinstance(run_dir, Path) and not run_dir.is_dir():
        raise InputError(f"{run_dir} is not a folder; give a run's folder or one of its checkpoints.")
    if storage_of(run_dir).holds_files(run_dir):
        folders = [run_dir.resolve() if isinstance(run_dir, Path) else run_dir]
    else:
        listed = list_checkpoints(run_dir) + list_checkpoints(run_dir, set_aside=True)
        folders = [folder for _, folder in sorted(listed)]
    found: dict[str, Manifest | Damaged] = {}
    for folder in folders:
        try:
            found[folder.name] = manifest = read_manifest(folder)
            check_sizes(folder, manifest.files)
            for name, expected in manifest.files.items() if verify else ():
                with ExitStack() as resources:
                    checked_copy(folder, name, expected, resources)
        except Damaged as damage:
            found[folder.name] = damage
        except Pruned:
            found.pop(folder.name, None)
    intact = [manifest for manifest in found.values() if isinstance(manifest, Manifest)]
    kept = intact[-1].run.kept if intact else {}
    if not found:
        print(f"{run_dir} has no checkpoints.")
        return True
    print(format_table([(name, _describe(outcome, kept)) for name, outcome in found.items()]))
    checked = "checksums" if verify else "sizes only (--verify checks the contents)"
    print(f"{len(intact)} of {len(found)} intact, by {checked}.")
    return len(intact) == len(found)


def _describe(manifest: Manifest | Damaged, kept: dict[str, list[str]]) -> str:
    if isinstance(manifest, Damaged):
        return f"DAMAGED: {manifest.reason}"
    run, size = manifest.run, sum(file.size for file in manifest.files.values())
    parts = [f"{datetime.fromtimestamp(run.time):%Y-%m-%d %H:%M}", f"{size / 1e6:,.1f} MB", run.layout]
    if run.eval_loss is not None:
        parts.append(f"eval/loss {run.eval_loss:.4f}")
    if reasons := kept.get(str(manifest.state.get("step"))):
        parts.append(f"kept: {', '.join(reasons)}")
    return "  ".join(parts)
