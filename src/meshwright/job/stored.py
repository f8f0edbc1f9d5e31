"""A run that is stored: the files that it keeps of its source, and opening its model again."""

import json
import shutil
from pathlib import Path
from typing import Any

from meshwright.checkpoint.folders import scratch_name
from meshwright.checkpoint.home import KEPT, local_run
from meshwright.checkpoint.store import Checkpoint, find_checkpoint
from meshwright.config import Config, load_config
from meshwright.config.explain import validate
from meshwright.config.paths import expanded, is_url
from meshwright.data.batches.datasets import from_user
from meshwright.errors import InputError, RunError, check_version
from meshwright.job.code import Code, load_code
from meshwright.job.pinning import pin_source, recorded_implementation
from meshwright.job.resolve import Resolved, choose_provider, open_tokenizer
from meshwright.models.language.provider import GIVES_SCORES
from meshwright.runtime.disk import flush
from meshwright.weights.adapter import CONFIG as ADAPTER_CONFIG
from meshwright.weights.index import read_json, write_json
from meshwright.weights.source import SIDE_FILES

_RECORD, _VERSION = "manifest.json", 1


def keep_files(resolved: Resolved, replace: bool) -> None:
    """Copy the source's config and the tokenizer into the run's folder, since either may be edited later."""
    folder, tokenizer = Path(resolved.config.run.dir, KEPT), resolved.tokenizer
    source = resolved.language.source if resolved.language else None
    if resolved.config.data.tokenizer == "bytes" and resolved.config.data.chat_template is None:
        tokenizer = None  # It has no files.
    if folder.exists() and not replace:
        return
    draft = scratch_name(folder)
    try:
        draft.mkdir()
        if source:
            write_json(draft / "config.json", source.config)
            for path in filter(None, map(source.side_file, SIDE_FILES)):
                shutil.copyfile(path, draft / path.name)
        if tokenizer:
            tokenizer.save(draft / "tokenizer")
        write_json(draft / _RECORD, {"format_version": _VERSION})
        for path in draft.rglob("*"):
            flush(path)
        shutil.rmtree(folder, ignore_errors=True)
        if source or tokenizer:
            draft.rename(folder)
    except OSError as error:
        raise RunError(f"Cannot write {folder}: {error.strerror}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def stored_config(checkpoint: Checkpoint, source: str | None = None) -> Config:
    """The job that wrote a checkpoint, with the files that its run kept. `source` is its base, if it moved.

    Only the run's `config.toml` can name code, never a checkpoint.
    """
    if checkpoint.trainer is None:
        raise InputError(f"{checkpoint.folder} was not written by the trainer: it records no job.")
    folder = checkpoint.folder
    run_dir = local_run((folder.absolute() if isinstance(folder, Path) else folder).parent.parent)
    job_file, kept = run_dir / "config.toml", run_dir / KEPT
    code = load_config(job_file).code.model_dump() if job_file.is_file() else {}
    config = validate(Config, {**checkpoint.trainer.config, "code": code})
    if implementation := recorded_implementation(checkpoint.run.identity, checkpoint.trainer):
        config = config.replace(model={"implementation": implementation})
    if source is not None:
        if config.model.source is None or not expanded(source).is_dir():
            raise InputError(f"--source={source!r} must be the folder that the run's model.source moved to.")
        config = config.replace(model={"source": source, "revision": None})
    if (kept / _RECORD).is_file():
        check_version(kept / _RECORD, read_json(kept / _RECORD).get("format_version"), _VERSION)
        if config.model.source and (kept / "config.json").is_file():
            config = config.replace(model={"files": str(kept)})
        if (kept / "tokenizer").is_dir():
            config = config.replace(data={"tokenizer": str(kept / "tokenizer"), "chat_template": None})
    return config


def job_of_model(path: str | Path, source: str | None = None) -> Config | None:
    """A job that holds only the model of a folder for Transformers or PEFT, or None if `path` is neither."""
    if is_url(path):
        return None
    folder = expanded(path).absolute()
    job = Config().replace(run={"dir": str(folder / "no run")})
    if (folder / ADAPTER_CONFIG).is_file():
        is_reward = read_json(folder / ADAPTER_CONFIG).get("task_type") == "SEQ_CLS"
        job = job.replace(lora={"init_from": str(folder)}, model={"source": source})
    elif (folder / "config.json").is_file():
        if source is not None:
            raise InputError(f"--source names a base model, and {path} is a whole one.")
        is_reward = "ForSequenceClassification" in str(read_json(folder / "config.json").get("architectures"))
        job = job.replace(model={"source": str(folder)})
    else:
        return None
    return job.replace(task={"name": "reward"}) if is_reward else job


def reopen(
    path: str | Path,
    checkpoint: Checkpoint | None = None,
    source: str | None = None,
    **changes: dict[str, Any],
) -> Resolved:
    """The model and tokenizer of a stored run, without its data. `path` is its folder or a checkpoint.

    The `changes` are made to its config, by section.
    """
    checkpoint = checkpoint or find_checkpoint(path)
    config = stored_config(checkpoint, source).replace(**changes)
    code = load_code(config, Code(), only=["model"])
    if checkpoint.trainer and checkpoint.trainer.own_model and code.model is None:
        raise InputError(f"The model of {path} was given to the Trainer in Python; name it as code.model.")
    config, opened = pin_source(config)
    provider = choose_provider(config, code, opened, GIVES_SCORES in checkpoint.run.identity)
    resolved = Resolved(config, provider, open_tokenizer(config, opened), code, from_user(None))
    require_same_model(resolved, checkpoint)
    return resolved


def require_same_model(resolved: Resolved, checkpoint: Checkpoint) -> None:
    """Refuse a source whose config is no longer the one that was trained. A job's own changes are its own."""
    language, state, recorded = resolved.language, checkpoint.trainer, checkpoint.run.identity
    if not (language and language.source and state):
        return
    is_same_job = state.setting("model", "config") == resolved.config.model.model_dump(mode="json")["config"]
    if not is_same_job or recorded_implementation(recorded, state) != language.implementation:
        return
    now = json.loads(json.dumps(language.architecture()))
    keys = now.keys() & recorded.keys() | {k for k in now.keys() ^ recorded.keys() if "model.config." in k}
    if changed := sorted(key for key in keys if recorded.get(key) != now.get(key)):
        lines = [f"  {key}: was {recorded.get(key)}, is {now.get(key)}" for key in changed]
        raise InputError(
            f"The config.json of {language.source.name} is not the one that {checkpoint.folder} was trained "
            "with:\n" + "\n".join(lines) + f"\nRestore it, or set model.files to the run's {KEPT} folder."
        )
