"""A source with a vision or audio tower, of which only the text model is trained.

The towers stay off the devices and out of checkpoints. An export takes them from the source, unchanged.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from meshwright.models.transformers.weights import TransformersMapper, pretrained_tensors
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.load import saved_shapes, tied_names
from meshwright.weights.mappers import Tensors
from meshwright.weights.source import Source


def class_with_towers(settings: Any) -> Any:
    """The class that holds a text model together with its towers, or None if the config has no towers."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as classes

    has_towers = "text_config" in settings.sub_configs and not settings.is_encoder_decoder
    return classes[type(settings)] if has_towers and type(settings) in classes else None


def text_parts(model: Any) -> tuple[str, str]:
    """The names of the module that holds the embedding and the blocks, and of the output layer."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]


def remove_towers(model: Any) -> None:
    """Keep the text model and the output layer, under the names that they have."""
    parts = text_parts(model)

    def prune(module: nn.Module, prefix: str) -> None:
        for name, _ in list(module.named_parameters(recurse=False)):
            setattr(module, name, None)
        for name, child in list(module.named_children()):
            if any(part.startswith(f"{prefix}{name}.") for part in parts):
                prune(child, f"{prefix}{name}.")
            elif prefix + name in parts:
                continue
            elif isinstance(getattr(child, "embedding", None), nn.Embedding):
                child.requires_grad_(False)  # Gemma 3n looks every token up in these, also in plain text.
            else:
                setattr(module, name, None)

    prune(model, "")
    model.adaptable = (f"{parts[0]}.*", parts[1])


class Towers:
    """It translates between the `text` model that is trained and the source's `whole` model."""

    def __init__(self, whole: Any, text: Any) -> None:
        self.whole, self._text = whole, text
        self._prefixes = list(zip(text_parts(text), text_parts(whole), strict=True))

    def whole_name(self, name: str) -> str:
        """The name in the whole model of one of the text model's tensors or modules."""
        for ours, theirs in self._prefixes:
            if f"{name}.".startswith(f"{ours}."):
                return theirs + name.removeprefix(ours)
        return name

    def left_out(self) -> list[str]:
        """The whole model's modules that have weights, and are not in the text model."""
        built = {self.whole_name(name) for name in self._text.state_dict()}
        names = (name for name in self.whole.state_dict() if name not in built)
        return sorted({name.rpartition(".")[0] for name in names})

    def text_tensors(self, source: Source, grow: Callable[[Tensors], Tensors]) -> dict[str, LazyTensor]:
        """The source's tensors that lie in the text model, under that model's names."""

        def grow_text(tensors: Tensors) -> Tensors:
            ours = {
                name: tensors[theirs]
                for name in self._text.state_dict()
                if (theirs := self.whole_name(name)) in tensors
            }
            return {**tensors, **{self.whole_name(name): tensor for name, tensor in grow(ours).items()}}

        found = pretrained_tensors(source, self.whole, grow_text)
        names = {name: self.whole_name(name) for name in saved_shapes(self._text)}
        return {name: found[theirs] for name, theirs in names.items() if theirs in found}

    def join(self, trained: Tensors, source: Tensors) -> dict[str, LazyTensor]:
        """The source's files' tensors, with those of the text model replaced by the `trained` ones."""
        new = {self.whole_name(name): tensor for name, tensor in trained.items()}
        ties = {
            self.whole_name(alias): self.whole_name(name) for alias, name in tied_names(self._text).items()
        }
        mapper, joined, to_convert = TransformersMapper(self.whole), dict[str, LazyTensor](), dict(new)
        for keys, made in mapper.changes(source):
            names = [ties.get(name, name) for name in made]
            if new.keys().isdisjoint(names):
                joined |= {key: source[key] for key in keys}
            elif list(made.values()) == [source[key] for key in keys]:  # It was only renamed.
                joined |= dict.fromkeys(keys, new[names[0]])
                to_convert.pop(names[0], None)
        return joined | mapper.inverse()(to_convert)
