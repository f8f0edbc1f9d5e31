"""Cutting a parameter over an axis, and remembering where this rank's part lies in the whole."""

from dataclasses import dataclass

from torch import nn

from meshwright.config.batches import share
from meshwright.errors import InputError
from meshwright.runtime.mesh import Axis


@dataclass(frozen=True)
class LocalPart:
    """A rank's part of a parameter begins at `start` along `dim`, whose full size is `whole`."""

    axis: str
    dim: int
    start: int
    whole: int


def split_parameter(module: nn.Module, name: str, dim: int, axis: Axis, multiple: int = 1) -> None:
    """Keep only this rank's part of a parameter: a run along `dim`, in whole units of `multiple`.

    The part is a plain tensor, so the module's `forward` holds whatever collectives the cut needs.
    A cut over `ep` also marks the module as experts, which FSDP shards over the ranks that `ep` leaves.
    """
    if axis.name not in ("tp", "ep"):
        raise InputError(f"A parameter is split over tp or ep, not {axis.name!r}.")
    whole = module.get_parameter(name)
    if whole.shape[dim] % multiple or whole.shape[dim] // multiple < axis.size:
        raise InputError(
            f"distributed.{axis.name}={axis.size} cannot split the {whole.shape[dim]} elements of "
            f"{type(module).__name__}.{name} in units of {multiple}."
        )
    units = share(whole.shape[dim] // multiple, axis.size, axis.rank)
    part = whole.detach().narrow(dim, units.start * multiple, len(units) * multiple).clone()
    path, _, leaf = name.rpartition(".")
    owner = module.get_submodule(path)
    setattr(owner, leaf, nn.Parameter(part, whole.requires_grad))
    splits_of(owner)[leaf] = LocalPart(axis.name, dim % whole.ndim, units.start * multiple, whole.shape[dim])


def splits_of(module: nn.Module) -> dict[str, LocalPart]:
    """The cuts of a module's own parameters. They live on the module, since FSDP replaces parameters."""
    return vars(module).setdefault("parameter_splits", {})


def holds_experts(module: nn.Module) -> bool:
    return any(split.axis == "ep" for split in splits_of(module).values())
