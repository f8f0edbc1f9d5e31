"""What must be equal on all nodes of a job. Paths need not be, so the data is compared by its content."""

import json
from importlib.metadata import version
from typing import Any

from meshwright import __version__
from meshwright.job.resolve import Resolved

_LOCAL: dict[str, Any] = {
    **dict.fromkeys(("run", "slurm", "profile"), True),
    "log": {"trackers", "project", "name", "hyperparameters"},
    "model": {"source", "files"},
    "data": {"train", "eval", "tokenizer", "chat_template", "cache_dir"},
    "code": {"path", "trackers", "callbacks"},
    "task": {"teacher", "reference"},
    "lora": {"init_from"},
    "samples": {"file"},
    "checkpoint": {"branch_from", "dir"},
    "export": {"dir"},
}


def job_card(resolved: Resolved) -> dict[str, Any]:
    config = resolved.config
    sections = config.model_dump(mode="json", exclude=_LOCAL).items()
    card = {f"{name}.{key}": value for name, section in sections for key, value in (section or {}).items()}
    card |= {
        "checkpoint.dir is set": bool(config.checkpoint.dir),
        "checkpoint.branch_from is set": bool(config.checkpoint.branch_from),
        "export.dir is set": bool(config.export.dir),
    }
    card |= {f"the version of {name}": version(name) for name in ("torch", "transformers")}
    card["the version of meshwright"] = __version__
    if resolved.datasets.corpus is not None:  # `check_same_data` compares a user's own datasets.
        card |= resolved.datasets.identity | {"data.eval": resolved.datasets.held_out}
    return json.loads(json.dumps(card))
