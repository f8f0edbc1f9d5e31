"""Writing into a job what its defaults stand for, so that a run keeps to the model that it began with."""

import logging
from contextlib import ExitStack
from typing import Any

from meshwright.checkpoint.folders import list_checkpoints, storage_of
from meshwright.checkpoint.home import home_of
from meshwright.checkpoint.manifest import Damaged, Pruned, read_manifest
from meshwright.checkpoint.schema import TrainerState, trainer_state
from meshwright.checkpoint.store import find_checkpoint
from meshwright.config import Config, load_config
from meshwright.errors import InputError
from meshwright.job.adapter import with_adapter
from meshwright.job.companions import naming
from meshwright.models.choose import model_keys
from meshwright.models.spec.spellings import with_original_context
from meshwright.runtime.urls import Location
from meshwright.weights.adapter import Adapter
from meshwright.weights.source import Source, open_source

logger = logging.getLogger(__name__)
REFERENCE = "checkpoint.branch_from, the reference model"
FIRST_WEIGHTS = "checkpoint.branch_from, of the first parent"


def pin_source(config: Config) -> tuple[Config, Source | None]:
    """Keep to the commit that the run began with, wherever the Hub's branch has moved since."""
    name, revision = config.model.source, config.model.revision
    if name is None:
        for key, value in config.model.model_dump(include={"revision", "files"}, exclude_none=True).items():
            raise InputError(f"model.{key}={value!r} needs model.source.")
        return config, None
    if revision is None and (model := _earlier(config).model).source == name:
        revision = model.revision
    source = open_source(name, revision, config.model.files)
    return config.replace(model={"source": source.name, "revision": source.revision}), source


def pin_task(config: Config) -> Config:
    """The same for the reference or the teacher."""
    key, name, revision = (
        "teacher" if config.task.teacher else "reference",
        config.task.frozen_source,
        config.task.revision,
    )
    if name is None:
        return config
    if revision is None and (task := _earlier(config).task).frozen_source == name:
        revision = task.revision
    with naming(key):
        source = open_source(name, revision)
    return config.replace(task={key: source.name, "revision": source.revision})


def pin_adapter(config: Config) -> tuple[Config, Adapter | None]:
    """The same for `lora.init_from`."""
    if config.lora is None or config.lora.init_from is None:
        return config, None
    earlier = _earlier(config).lora
    is_same = earlier is not None and earlier.init_from == config.lora.init_from
    return with_adapter(config, config.lora.revision or (earlier.revision if earlier and is_same else None))


def began_without_new_tokens(config: Config) -> bool:
    """Whether the job is that of a run, here or stored elsewhere, whose source did not grow."""
    recorded, _ = _newest_record(home_of(config))
    return not recorded.get("model.new_tokens") if recorded else config.model.files is not None


def first_weights(config: Config) -> str | None:
    """The checkpoint whose weights the run began with.

    A branch that continues its parent's task began as its parent did.
    """
    branch = config.checkpoint.branch_from
    if branch is None or config.checkpoint.branch_mode != "continue":
        return branch
    if recorded := _newest_record(home_of(config))[0]:
        return recorded.get(FIRST_WEIGHTS)
    parent = find_checkpoint(branch, checksums=False)
    task = parent.run.identity.get("task.name", "language"), parent.run.identity.get("code.task")
    if task != (config.task.name, config.code.task):
        return branch
    has_continued = parent.trainer and parent.trainer.config["checkpoint"].get("branch_mode") == "continue"
    return parent.run.identity.get(FIRST_WEIGHTS if has_continued else "checkpoint.branch_from")


def pin_warmup(config: Config) -> Config:
    """A branch that continues keeps its parent's warm-up, whose default follows the run's length."""
    branch, schedule = config.checkpoint, config.schedule
    if branch.branch_from is None or branch.branch_mode != "continue" or schedule.warmup_steps is not None:
        return config
    recorded = _newest_record(home_of(config))[0]
    recorded = recorded or find_checkpoint(branch.branch_from, checksums=False).run.identity
    steps = recorded.get("schedule.warmup_steps")  # The first release did not record the default.
    return config.replace(
        schedule={"warmup_steps": schedule.warmup(recorded.get("train.steps", 0)) if steps is None else steps}
    )


def _earlier(config: Config) -> Config:
    """The job that has run in the same folder, or else an empty one."""
    path = home_of(config) / "config.toml"
    if not path.exists():
        return Config()
    with ExitStack() as resources:
        return load_config(storage_of(path).local_copy(path, resources))


def pin_model(config: Config, source: Source | None) -> Config:
    """Pin the implementation of a run that has begun, and the context that a new RoPE scaling extends."""
    recorded, state = _newest_record(home_of(config))
    # `plan` and `verify` may try another model on a job whose folder holds a run.
    same_family = recorded.get("model.config.model_type") == model_keys(config, source).get("model_type")
    was_in_transformers = same_family and recorded_implementation(recorded, state) == "transformers"
    if was_in_transformers and config.model.implementation == "auto":
        config = config.replace(model={"implementation": "transformers"})
    if was_in_transformers:
        config = _as_it_began(config, recorded)
    # The first release did not pin the context, and its runs go on as they began.
    began_so = state is not None and state.setting("model", "config") == config.model.config
    if source is None or began_so:
        return config
    return config.replace(model={"config": with_original_context(source.config, config.model.config)})


def _as_it_began(config: Config, recorded: dict[str, Any]) -> Config:
    """The first release balanced no experts of a Transformers model, and packed fewer of these models.

    A job that names either setting, and allows changes, gets what it names.
    """
    may_change = config.checkpoint.allow_changes
    is_named = "balancing" in config.model.model_fields_set
    if (
        config.model.balancing == "aux_loss"
        and "model.balancing" not in recorded
        and not (may_change and is_named)
    ):
        if any("expert" in key for key in recorded):
            logger.warning("The run began without balancing its experts, and goes on without it.")
        config = config.replace(model={"balancing": "none"})
    is_wanted = may_change and "pack" in config.data.model_fields_set
    if config.data.pack and recorded.get("data.pack") is False and not is_wanted:
        logger.warning("The run began without packing, and goes on without it.")
        config = without_packing(config)
    return config


def without_packing(config: Config) -> Config:
    overlong = "split" if config.data.overlong == "truncate" else config.data.overlong  # No text is lost.
    return config.replace(data={"pack": False, "overlong": overlong})


def recorded_implementation(recorded: dict[str, Any], state: TrainerState | None) -> str | None:
    """The `model.implementation` that trained a checkpoint, or None if the model was the user's own."""
    if state is None or state.own_model:
        return None
    # In the first release, only the names of the provider's keys told the two apart.
    return recorded.get(
        "model.implementation", "builtin" if "model model_type" in recorded else "transformers"
    )


def _newest_record(run_dir: Location) -> tuple[dict[str, Any], TrainerState | None]:
    for _, folder in reversed(list_checkpoints(run_dir)):
        try:
            manifest = read_manifest(folder)
        except (Damaged, Pruned):  # The resume reports it.
            continue
        return manifest.run.identity, trainer_state(manifest.state, folder)
    return {}, None
