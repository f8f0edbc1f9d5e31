"""From the loss that a task returns to the sums that a step adds up."""

import torch
from torch import Tensor

from meshwright.errors import InputError
from meshwright.runtime.transfer import upload
from meshwright.tasks.task import Loss


def weigh(loss: Loss, real: int, size: int, saw_real: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Σ value·weight, Σ aux·weight and Σ weight over a micro-batch's real rows."""
    if not isinstance(loss.value, Tensor) or loss.value.shape not in ((), (size,)):
        found = f"shape {tuple(loss.value.shape)}" if isinstance(loss.value, Tensor) else repr(loss.value)
        raise InputError(
            f"A task's loss is a tensor with one number, or one for each of {size} rows; not {found}."
        )
    if loss.aux is not None and getattr(loss.aux, "shape", None) != loss.value.shape:
        raise InputError(f"Loss.aux must be a tensor of the loss's shape, {tuple(loss.value.shape)}.")
    by_row = loss.value.ndim == 1
    if not by_row and 0 < real < size and not saw_real:
        raise InputError(
            "The task's loss is one number over rows of which some are filler. Return one loss for each row "
            "(reduction='none'), or leave out the rows where context.real is false."
        )
    weight = torch.as_tensor((1 if by_row else real) if loss.weight is None else loss.weight).detach()
    if weight.shape not in ((), loss.value.shape) or (by_row and loss.weight is not None and not weight.ndim):
        raise InputError(
            f"A loss of shape {tuple(loss.value.shape)} has a weight of shape {tuple(weight.shape)}."
        )
    weight = upload(weight, loss.value.device).float().expand_as(loss.value)
    weight = weight * (torch.arange(size, device=weight.device) < real if by_row else real > 0)

    def weighted(values: Tensor) -> Tensor:
        return (torch.where(weight != 0, values.float(), 0) * weight).sum()

    return (
        weighted(loss.value),
        weight.new_zeros(()) if loss.aux is None else weighted(loss.aux),
        weight.sum(),
    )


def terms_of(loss: Loss) -> tuple[Tensor, Tensor] | None:
    """Value·weight and the weight, with an entry for each row, as far as the task has told them."""
    if loss.terms is not None:
        return loss.terms[0].detach(), loss.terms[1].detach()
    if loss.value.ndim == 0:
        return None
    weight = upload(torch.as_tensor(1 if loss.weight is None else loss.weight).detach(), loss.value.device)
    return torch.where(weight != 0, loss.value.detach().float() * weight, 0), weight.expand_as(loss.value)
