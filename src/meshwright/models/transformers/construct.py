"""Making a plain Transformers model on the meta device."""

import copy
from typing import Any

import torch

from meshwright.errors import InputError
from meshwright.models.transformers.families import family_of
from meshwright.models.transformers.towers import class_with_towers, remove_towers


def construct(settings: Any, text_only: bool, attention: str | None = "eager", whole: bool = False) -> Any:
    """`text_only` removes any towers. With `whole`, the class is the one that a source with towers has."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    name, is_causal = settings.model_type, type(settings) in MODEL_FOR_CAUSAL_LM_MAPPING
    with_towers = class_with_towers(settings) if text_only or whole else None
    if not is_causal and with_towers is None:
        raise InputError(f"model_type={name!r} is not a causal language model in Transformers.")
    factory = AutoModelForCausalLM if is_causal and not whole else AutoModelForImageTextToText
    settings = copy.deepcopy(settings)
    # On some GPUs, Transformers' grouped products leave garbage in the gradient of an expert without tokens.
    options = {"attn_implementation": attention, "experts_implementation": "eager"}
    try:
        for part in (settings, settings.get_text_config()):
            part.update(dict(family_of(part.model_type).changes))
            if getattr(part, "output_router_logits", False):  # `routing.py` watches the routers instead.
                part.output_router_logits = False
        if is_causal and not whole:
            settings = _causal_part(settings)
        with torch.device("meta"):
            model = factory.from_config(settings, dtype=torch.float32, trust_remote_code=False, **options)
    except Exception as error:  # Models check their settings with every kind of exception.
        raise InputError(f"Transformers cannot build this {name} model: {error!r}") from error
    if type(model) is with_towers and not whole:
        remove_towers(model)
    return model


def _causal_part(settings: Any) -> Any:
    """The text model's settings, if the causal class takes those. Transformers 5.6 passes it the whole."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING as classes

    takes_text = classes[type(settings)].config_class is settings.sub_configs.get("text_config")
    return settings.get_text_config() if takes_text else settings
