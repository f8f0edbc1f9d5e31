"""`meshwright checkpoints`: what a run has saved, and whether it is whole. No torch."""

from datetime import datetime
from pathlib import Path

from meshwright.checkpoint.folders import list_checkpoints
from meshwright.checkpoint.manifest import MANIFEST, Damaged, Manifest, check_files, read_manifest
from meshwright.errors import InputError
from meshwright.tools.tables import format_table


def print_checkpoints(run_dir: Path, verify: bool) -> bool:
    """Print a line for each checkpoint, and return whether all are whole."""
    if not run_dir.is_dir():
        raise InputError(f"{run_dir} is not a folder; give a run's folder or one of its checkpoints.")
    if (run_dir / MANIFEST).exists() or any(run_dir.glob("rank-*.safetensors")):
        folders = [run_dir.resolve()]
    else:
        listed = list_checkpoints(run_dir) + list_checkpoints(run_dir, set_aside=True)
        folders = [folder for _, folder in sorted(listed)]
    found: dict[str, Manifest | Damaged] = {}
    for folder in folders:
        try:
            found[folder.name] = manifest = read_manifest(folder)
            check_files(folder, manifest.files, checksums=verify)
        except Damaged as damage:
            found[folder.name] = damage
            if not folder.exists() and not folder.is_symlink():  # A live job has just pruned it.
                del found[folder.name]
    whole = [manifest for manifest in found.values() if isinstance(manifest, Manifest)]
    kept = whole[-1].run.kept if whole else {}
    if not found:
        print(f"{run_dir} has no checkpoints.")
        return True
    print(format_table([(name, _describe(outcome, kept)) for name, outcome in found.items()]))
    checked = "checksums" if verify else "sizes only (--verify checks the contents)"
    print(f"{len(whole)} of {len(found)} whole, by {checked}.")
    return len(whole) == len(found)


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
