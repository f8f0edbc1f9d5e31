"""The user's own objects, given to the trainer or named in the job's `[code]` section."""

import importlib
import inspect
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from meshwright.config import Config
from meshwright.errors import InputError
from meshwright.observe.callbacks import Callback
from meshwright.observe.trackers import Tracker
from meshwright.optim.optimizers import OptimizerFactory, ScheduleFactory
from meshwright.runtime.seeds import seed_host
from meshwright.tasks.task import Task

_CLASSES = {"task": Task, "callbacks": Callback, "trackers": Tracker}
_FACTORIES = {
    "optimizer": "from parameter groups to an optimizer",
    "schedule": "from an optimizer and the total steps to a scheduler",
}


@dataclass(frozen=True)
class Code:
    """The user's objects for one job. Where a field is None, the built-in object is used."""

    model: Any = None
    task: Any = None
    data: Any = None
    optimizer: OptimizerFactory | None = None
    schedule: ScheduleFactory | None = None
    callbacks: Sequence[Any] = ()
    trackers: Sequence[Any] = ()


def load_code(config: Config, given: Code, only: Sequence[str] | None = None) -> Code:
    """Add the objects that the job names to those that were `given`, and build each from its factory."""
    values: dict[str, Any] = {}
    for key in only or [field.name for field in fields(Code)]:
        named, value = getattr(config.code, key), getattr(given, key)
        if isinstance(named, list):
            if not isinstance(value, Sequence):
                raise InputError(f"{key} must be a list, not a {type(value).__name__}.")
            items = [*value, *(_find(config, key, name) for name in named)]
            values[key] = [_checked(key, _built(item, config)) for item in items]
            continue
        if named is not None and value is not None:
            raise InputError(
                f"code.{key}={named!r} and the trainer's argument {key} are both given; give one."
            )
        value = value if named is None else _find(config, key, named)
        values[key] = _checked(key, value if key in _FACTORIES else _built(value, config))
    return replace(given, **values)


def _checked(key: str, value: Any) -> Any:
    if value is not None and key in _FACTORIES and not callable(value):
        raise InputError(f"{key} must be a function {_FACTORIES[key]}, not a {type(value).__name__}.")
    if value is not None and key in _CLASSES and not isinstance(value, _CLASSES[key]):
        raise InputError(f"{key}: a {type(value).__name__} is not a {_CLASSES[key].__name__}.")
    return value


def _find(config: Config, key: str, reference: str) -> Any:
    module_name, _, name = reference.partition(":")
    if config.code.path not in sys.path:
        sys.path.insert(0, config.code.path)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"code.{key}={reference!r}: {error}; code.path is {config.code.path}.") from None
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise InputError(f"code.{key}={reference!r}: {module.__file__} has no {name!r}.") from None


def _built(value: Any, config: Config) -> Any:
    if not (inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, partial)):
        return value
    seed_host(config.train.seed, "code")  # Random weights or data come out alike in every process.
    arguments = {"config": config} if "config" in inspect.signature(value).parameters else {}
    try:
        inspect.signature(value).bind(**arguments)
    except TypeError as error:
        raise InputError(f"{value!r} is called with no argument but `config`: {error}.") from None
    return value(**arguments)
