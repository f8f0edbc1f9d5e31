"""A reward model, trained on pairs with the Bradley-Terry loss."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from meshwright.tasks.dpo import note_rewards, reward_metrics
from meshwright.tasks.language import LanguageTask
from meshwright.tasks.task import Context, Loss, Traits


class RewardTask(LanguageTask):
    """It scores the chosen answer above the rejected one, by the pair's margin."""

    traits = Traits(rows="pairs", dropout=False, scores=True)

    def inputs(self, batch: Any, context: Context) -> dict[str, Any]:
        return super().inputs(batch, context) | {"output": "scores"}

    def loss(self, outputs: Any, batch: Any, context: Context) -> Loss:
        rewards = self.predict(outputs, batch, context)
        note_rewards(context, rewards)
        losses = -F.logsigmoid(rewards[:, 0] - rewards[:, 1] - batch.get("margin", 0))
        aux = outputs.get("aux_loss")
        return Loss(losses, aux=None if aux is None else aux.mean(1))

    def predict(self, outputs: Any, batch: Any, context: Context) -> Tensor:
        """The scores of the chosen and the rejected answer, each read at its last token."""
        last = (batch["attention_mask"] != 0).cumsum(-1).argmax(-1, keepdim=True)
        return outputs["scores"].gather(-1, last)[..., 0]

    def metrics(self) -> Any:
        return reward_metrics()
