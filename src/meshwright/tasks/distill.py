"""Distillation (arXiv:1503.02531): a student learns a teacher's distribution of each supervised token."""

from typing import Any

from meshwright.observe.metrics import Mean
from meshwright.tasks.language import LanguageTask
from meshwright.tasks.task import Context, Frozen, Loss, Pass, Traits


class DistillTask(LanguageTask):
    """The mean divergence from the teacher, and optionally the language loss."""

    traits = Traits(dropout=False)

    def __init__(
        self,
        teacher: str,
        divergence: str = "forward",
        temperature: float = 1,
        language_weight: float = 0,
        revision: str | None = None,
    ) -> None:
        self.teacher, self.language_weight = Frozen(teacher, revision), language_weight
        self.comparison = {"divergence": divergence, "temperature": temperature}

    def forward_passes(self) -> dict[str, Pass]:
        return {
            "teacher": Pass(lambda outputs, *_: outputs["distribution"], self.teacher, self.teacher_inputs)
        }

    def teacher_inputs(self, batch: Any, context: Context) -> dict[str, Any]:
        return super().inputs(batch, context) | {"output": "distribution"}

    def inputs(self, batch: Any, context: Context) -> dict[str, Any]:
        inputs = super().inputs(batch, context)
        if context.mode == "predict":
            return inputs
        # The language loss costs a second pass through the output layer, so training skips it if it can.
        wants_both = self.language_weight or context.mode == "evaluate"
        output = ("divergence_sum", "loss_sum") if wants_both else "divergence_sum"
        return inputs | self.comparison | {"output": output, "teacher": context.kept.get("teacher")}

    def loss(self, outputs: Any, batch: Any, context: Context) -> Loss:
        mixed = {
            f"loss_{form}": outputs[f"divergence_{form}"]
            + self.language_weight * outputs.get(f"loss_{form}", 0)
            for form in ("sum", "by_token")
            if f"divergence_{form}" in outputs
        }
        loss = super().loss(outputs | mixed, batch, context)
        for name, output in (("divergence", "divergence_sum"), ("language_loss", "loss_sum")):
            if output in outputs and loss.weight:
                context.metrics[name].update(outputs[output] / loss.weight, loss.weight)
        return loss

    def metrics(self) -> Any:
        return {"divergence": Mean(), "language_loss": Mean()}
