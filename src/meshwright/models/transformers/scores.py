"""A Transformers model that gives a score for each token in place of logits, as a reward model does."""

import copy
from typing import Any

import torch
from torch import nn

from meshwright.errors import InputError
from meshwright.models.language.head import SCORE


def classifier_for(settings: Any, causal: Any) -> Any:
    """The family's `ForSequenceClassification` on the meta device, if it is the causal body and one score."""
    from transformers import AutoModelForSequenceClassification

    settings = copy.deepcopy(settings)
    settings.num_labels = 1
    try:
        with torch.device("meta"):
            classifier = AutoModelForSequenceClassification.from_config(settings, trust_remote_code=False)
    except ValueError:
        classifier = None
    body = {name for name in causal.state_dict() if name.startswith(f"{causal.base_model_prefix}.")}
    if classifier is None or classifier.state_dict().keys() != {*body, SCORE}:
        raise InputError(
            f"{type(causal).__name__} cannot be a reward model: Transformers has no class for sequence "
            "classification that adds one score layer to the same body, so nothing could load the result."
        )
    return classifier


def use_scores(model: Any, width: int, is_last: bool) -> None:
    """Remove the output layer's weights. The last stage gets the score layer."""
    layer = model.get_output_embeddings()
    layer.weight = layer.bias = None
    model.gives_scores, model.always_trained = True, [SCORE]
    if is_last:
        model.score = nn.Linear(width, 1, bias=False)
