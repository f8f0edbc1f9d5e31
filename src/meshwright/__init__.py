"""Distributed training for PyTorch that gives the same run in any layout.

Each name is imported when it is first used, so that `import meshwright` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshwright.config import Config, DistributedConfig, load_config
    from meshwright.data.batches.datasets import Data
    from meshwright.errors import InputError, RunError
    from meshwright.models.init import init_normal, init_uniform
    from meshwright.models.provider import ModelProvider, Stage
    from meshwright.observe.callbacks import Callback
    from meshwright.observe.metrics import Accuracy, Max, Mean, Metric, Min, Sum
    from meshwright.observe.trackers import Tracker
    from meshwright.own_loop.runtime import LoopRuntime, setup_distributed
    from meshwright.parallel.collectives import exchange_over, gather_over, scatter_sum_over, sum_over
    from meshwright.parallel.splits import split_parameter
    from meshwright.parallel.tensor import split_columns, split_rows
    from meshwright.runtime.environment import get_local_rank, get_rank, get_world_size, is_main_process
    from meshwright.runtime.mesh import Axis
    from meshwright.runtime.session import Runtime
    from meshwright.runtime.shards import Shard
    from meshwright.tasks.language import LanguageTask
    from meshwright.tasks.task import Context, Loss, Task
    from meshwright.train.loop import Result
    from meshwright.train.trainer import Trainer
    from meshwright.weights.mappers import (
        Cast,
        Chain,
        Concatenate,
        Mapper,
        Rename,
        SideBySide,
        Split,
        Stack,
        Transpose,
        Unstack,
    )

__version__ = "0.1.0"  # Not read from the metadata, which a source tree lacks.

_HOMES = {
    "config": "Config DistributedConfig load_config",
    "data.batches.datasets": "Data",
    "errors": "InputError RunError",
    "models.init": "init_normal init_uniform",
    "models.provider": "ModelProvider Stage",
    "observe.metrics": "Accuracy Max Mean Metric Min Sum",
    "observe.trackers": "Tracker",
    "parallel.collectives": "exchange_over gather_over scatter_sum_over sum_over",
    "parallel.splits": "split_parameter",
    "parallel.tensor": "split_columns split_rows",
    "runtime.environment": "get_local_rank get_rank get_world_size is_main_process",
    "runtime.mesh": "Axis",
    "runtime.session": "Runtime",
    "runtime.shards": "Shard",
    "observe.callbacks": "Callback",
    "tasks.language": "LanguageTask",
    "train.loop": "Result",
    "own_loop.runtime": "LoopRuntime setup_distributed",
    "tasks.task": "Context Loss Task",
    "train.trainer": "Trainer",
    "weights.mappers": "Cast Chain Concatenate Mapper Rename SideBySide Split Stack Transpose Unstack",
}
__all__ = [
    "Accuracy", "Axis", "Callback", "Cast", "Chain", "Concatenate", "Config", "Context", "Data",
    "DistributedConfig", "InputError", "LanguageTask", "LoopRuntime", "Loss", "Mapper", "Max", "Mean",
    "Metric", "Min", "ModelProvider", "Rename", "Result", "RunError", "Runtime", "Shard", "SideBySide",
    "Split", "Stack", "Stage", "Sum", "Task", "Tracker", "Trainer", "Transpose", "Unstack", "__version__",
    "exchange_over", "gather_over", "get_local_rank", "get_rank", "get_world_size", "init_normal",
    "init_uniform", "is_main_process", "load_config", "scatter_sum_over", "setup_distributed",
    "split_columns", "split_parameter", "split_rows", "sum_over",
]  # fmt: skip

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
