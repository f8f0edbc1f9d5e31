"""A model as `plan` and `inspect` see it: its sizes, its parameters and the layouts that it takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from meshwright.config import DistributedConfig
from meshwright.config.lora import LoraConfig
from meshwright.models.spec import parameters
from meshwright.models.spec.architecture import Architecture, Sizes
from meshwright.models.spec.layout import check_layout
from meshwright.models.spec.parameters import Parameter


@dataclass(frozen=True, eq=False)
class Outline:
    name: str
    sizes: Sizes
    layers: Sequence[Sequence[Parameter]]
    tables: Sequence[Parameter]
    """The embedding and, unless it is tied, the output layer."""
    others: Sequence[Parameter]
    layer_flops: Sequence[float]
    head_flops: float
    check: Callable[[DistributedConfig], None]
    """It raises an `InputError` for a layout that the model does not take."""
    notes: Callable[[DistributedConfig], list[str]] = lambda _: []
    why_not_packed: str | None = None
    is_specialised: bool = True
    """Whether it has sequence parallel, a backward in two parts, and lean norms and gates even uncompiled."""
    splits_heads: bool = True
    splits_feed_forward: bool = True
    """Whether tp divides these activations too, and not only the weights."""

    @property
    def parameters(self) -> list[Parameter]:
        return [*self.tables, *(found for layer in self.layers for found in layer), *self.others]


def decoder_outline(arch: Architecture, lora: LoraConfig | None, seq_len: int) -> Outline:
    return Outline(
        f"{arch.model_type} in the built-in decoder",
        arch,
        [parameters.layer_parameters(arch, layer, lora) for layer in range(arch.layers)],
        parameters.table_parameters(arch),
        parameters.decoder_parameters(arch)[-1:],
        parameters.layer_flops(arch, seq_len),
        parameters.head_flops(arch),
        partial(check_layout, arch),
    )
