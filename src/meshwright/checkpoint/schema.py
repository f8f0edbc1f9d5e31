"""What a checkpoint holds: the prefixes of its tensors' keys, and the types of its state. No torch.

The names of the fields are a stored format. A new field needs a default for the checkpoints that lack it.
"""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from meshwright.errors import InputError

MODEL, OPTIMIZER, TASK = "model/", "optimizer/", "task/"
T = TypeVar("T")


@dataclass(frozen=True)
class AnyState:
    """The part of the state that the trainer and a hand-written loop both write."""

    step: NonNegativeInt


@dataclass
class CourseState:
    """What `train.skip_spikes` and `train.rollback` decide from."""

    recent: list[tuple[float, float]] = field(default_factory=list)
    """The loss and the gradient norm of the last ordinary steps."""
    streak: int = 0
    """How many steps in a row were not ordinary."""
    passed: list[tuple[int, int]] = field(default_factory=list)
    """For each rollback, the first and the last step that it passes over."""


@dataclass(frozen=True)
class TrainerState(AnyState):
    config: dict[str, Any]
    """The job, without its `[code]` section."""
    own_model: bool
    """Whether the model came from the user's code instead of the config."""
    base: Any
    """The fingerprint of `model.source`, or None."""
    has_frozen: bool
    """False if the checkpoint leaves out the frozen weights."""
    position: tuple[NonNegativeInt, ...]
    """How many sequences the run has taken from each source."""
    tokens: int
    packed: Any
    """The fields of a `TaskState`, as `tree.pack` writes them."""
    trackers: dict[str, Any] = field(default_factory=dict)
    lowest_loss: float | None = None
    stale_evaluations: int = 0
    """What `train.patience` has counted."""
    mixture: tuple[tuple[float, ...], tuple[NonNegativeInt, ...]] | None = None
    """The weights of the last step's sources, and the position from which they have held."""
    course: CourseState = field(default_factory=CourseState)

    def setting(self, section: str, key: str) -> Any:
        try:
            return self.config[section][key]
        except (KeyError, TypeError):
            raise InputError(f"The job in the checkpoint's state lacks {section}.{key}.") from None


@dataclass(frozen=True)
class TaskState:
    task: Any
    """What `Task.state_dict` returned."""
    metrics: Any
    """The tensor of the metrics that are waiting for the next logging step."""


@dataclass(frozen=True)
class LoopState:
    """The state of a hand-written loop, which is stored under `loop` as `tree.pack` writes it."""

    state: dict[Any, Any]
    """The user's own values, and the step."""
    groups: list[dict[Any, Any]] = field(default_factory=list)
    """The optimizer's parameter groups, with the names of the weights as `params`."""
    rest: dict[str, dict[Any, Any]] = field(default_factory=dict)
    """For each weight, the optimizer's state that has no `optimizer/` key."""


def parse_state(kind: type[T], values: Any, folder: object) -> T:
    """Check stored `values` against one of the classes above."""
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        raise foreign_state(folder, first_problem(error)) from None


def trainer_state(state: dict[str, Any], folder: object) -> TrainerState | None:
    """A manifest's `state` with its types, or None if a hand-written loop wrote it."""
    return None if "loop" in state else parse_state(TrainerState, state, folder)


def foreign_state(folder: object, problem: str) -> InputError:
    return InputError(f"The state in {folder} is not one that meshwright writes: {problem}.")


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
