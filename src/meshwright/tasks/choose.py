"""The task that a job's `[task]` section names."""

from collections.abc import Callable

from meshwright.config.task import TaskConfig, TaskName
from meshwright.tasks.distill import DistillTask
from meshwright.tasks.dpo import DPOTask
from meshwright.tasks.kto import KTOTask
from meshwright.tasks.language import LanguageTask
from meshwright.tasks.reward import RewardTask
from meshwright.tasks.task import Task

_CLASSES: dict[TaskName, Callable[..., Task]] = {
    "language": LanguageTask,
    "dpo": DPOTask,
    "kto": KTOTask,
    "reward": RewardTask,
    "distill": DistillTask,
}


def named_task(config: TaskConfig) -> Task:
    return _CLASSES[config.name](**config.settings)
