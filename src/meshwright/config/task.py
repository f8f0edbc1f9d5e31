"""The `[task]` section, and the defaults that follow from it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from meshwright.config.section import NonNegative, Number, Section, fill_defaults

TaskName = Literal["language", "dpo", "kto", "reward", "distill"]
RowKind = Literal["documents", "pairs", "labelled"]
Divergence = Literal["forward", "reverse", "jsd"]
AboveZero = Annotated[Number, Field(gt=0)]

KEYS: dict[TaskName, dict[str, Any]] = {
    "language": {},
    "dpo": {"beta": 0.1, "loss": "sigmoid", "language_weight": 0.0, "reference": None, "revision": None},
    "kto": {
        "beta": 0.1,
        "desirable_weight": 1.0,
        "undesirable_weight": 1.0,
        "reference": None,
        "revision": None,
    },
    "reward": {},
    "distill": {
        "teacher": None,
        "revision": None,
        "divergence": "forward",
        "temperature": 1.0,
        "language_weight": 0.0,
    },
}
"""The keys that each task uses, with their defaults."""
RATES: dict[TaskName, float] = {"dpo": 1e-6, "kto": 1e-6, "reward": 1e-4}
"""The default of `optimizer.lr`, where it is not that of the language task."""


class TaskConfig(Section):
    """What is learned. A key that the named task does not use is refused."""

    name: TaskName = "language"
    """Next-token prediction, DPO, KTO, a reward model, or distillation."""
    beta: AboveZero | None = None
    """`dpo`, `kto`: how strongly the model is held to the reference. Default: 0.1."""
    loss: Literal["sigmoid", "hinge", "ipo"] | None = None
    """`dpo`: the loss of a pair. Default: `sigmoid`."""
    desirable_weight: NonNegative | None = None
    """`kto`: the weight of a row whose label is true. Default: 1."""
    undesirable_weight: NonNegative | None = None
    """`kto`: the weight of a row whose label is false. Default: 1."""
    reference: str | None = Field(None, min_length=1)
    """`dpo`, `kto`: a Hub id or a folder. Default: the weights that the run began with."""
    teacher: str | None = Field(None, min_length=1)
    """`distill`: a Hub id or a folder, of a model with the student's tokens. Required."""
    revision: str | None = None
    """A branch, tag or commit of a reference or teacher on the Hub. The run keeps to the commit."""
    divergence: Divergence | None = None
    """`distill`: KL(teacher ‖ student), KL(student ‖ teacher) or Jensen-Shannon. Default: `forward`."""
    temperature: AboveZero | None = None
    """`distill`: both models' logits are divided by it. Default: 1."""
    language_weight: NonNegative | None = None
    """`dpo`, `distill`: the weight of the language loss that is added. Default: 0."""

    @model_validator(mode="after")
    def _fits_the_task(self) -> Self:
        for key in self.model_dump(exclude={"name"}, exclude_none=True):
            if key not in KEYS[self.name]:
                users = " and ".join(name for name, keys in KEYS.items() if key in keys)
                raise ValueError(f"{key} would have no effect on {self.name}; it is for {users}")
        if self.name == "distill" and self.teacher is None:
            raise ValueError("distill needs a teacher: a Hub id or a folder")
        if self.revision is not None and self.frozen_source is None:
            raise ValueError("revision needs a reference or a teacher")
        fill_defaults(self, {key: v for key, v in KEYS[self.name].items() if getattr(self, key) is None})
        return self

    @property
    def frozen_source(self) -> str | None:
        return self.teacher or self.reference

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of the task's class."""
        return self.model_dump(include=set(KEYS[self.name]))
