"""The sparse feed-forward layer: the router and the experts.

Experts are never split by tp: each tp rank routes its own share of the tokens.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.kernels.choose import Kernels
from meshwright.kernels.nf4 import quantized_product
from meshwright.models.decoder.layers import LayerContext, Positions
from meshwright.models.language.balancing import Routing
from meshwright.models.lora.stacks import stack_term
from meshwright.models.spec.architecture import Architecture
from meshwright.parallel.collectives import gather_over
from meshwright.parallel.expert import Exchange, Order, sort_by_expert
from meshwright.parallel.late_gradient import LateGradient
from meshwright.parallel.splits import split_parameter


class Routed(NamedTuple):
    """The tokens that this rank routes, and their experts. Only `x` has a gradient."""

    x: Tensor
    probabilities: Tensor
    """[tokens, experts]"""
    chosen: Tensor
    """[tokens, experts]: 1 for each expert of a token."""
    choices: Tensor
    """[tokens, k]"""
    order: Order
    """From the choices to the rows that the experts get."""
    counts: Tensor
    """How many rows each expert gets."""


class Router(nn.Module):
    """Choosing experts and weighing them are separate calls, so that backward can overlap the exchange."""

    balancing_bias: Tensor | None

    def __init__(self, arch: Architecture, kernels: Kernels, biased: bool) -> None:
        super().__init__()
        self.top_k, self.normalize, self.product = arch.top_k, arch.norm_top_k, kernels.float32_product
        self.weight = nn.Parameter(torch.empty(arch.experts, arch.hidden_size))
        self.register_buffer("balancing_bias", torch.empty(arch.experts) if biased else None)

    def choose(self, x: Tensor) -> Routed:
        scores = probabilities = self.product(x.detach(), self.weight.detach().T).softmax(dim=-1)
        if self.balancing_bias is not None:  # The bias steers the choice and not the weight.
            scores = scores + self.balancing_bias
        choices = scores.topk(self.top_k, sorted=False).indices
        chosen = _spread(1.0, choices, len(self.weight))
        return Routed(x, probabilities, chosen, choices, *sort_by_expert(choices, chosen))

    def weigh(self, routed: Routed, rows: Tensor, in_row: Tensor) -> tuple[Tensor, Tensor]:
        """The chosen experts' weights [tokens, k], and the probabilities summed over each row."""
        known = routed.probabilities, routed.choices, rows, in_row
        return _Weigh.apply(routed.x, self.weight, *known, self.normalize)


def _spread(values: Tensor | float, choices: Tensor, experts: int) -> Tensor:
    """Values for the `choices` [tokens, k] as [tokens, experts]. Unlike a scatter, this can be fused."""
    is_choice = choices[..., None] == torch.arange(experts, device=choices.device)
    return (is_choice * (values[..., None] if isinstance(values, Tensor) else values)).sum(1)


class _Weigh(torch.autograd.Function):
    """The probabilities are `softmax(x @ weight.T)`, computed earlier. Backward goes through that too."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        probabilities: Tensor,
        choices: Tensor,
        rows: Tensor,
        in_row: Tensor,
        normalize: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight, probabilities, choices, rows)
        ctx.normalize = normalize
        picked = probabilities.gather(1, choices)
        weights = picked / picked.sum(1, keepdim=True) if normalize else picked
        return weights.to(x.dtype), in_row @ probabilities

    @staticmethod
    def backward(ctx: Any, by_weights: Tensor, by_row: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, probabilities, choices, rows = ctx.saved_tensors
        by_picked = by_weights.float()
        if ctx.normalize:
            picked = probabilities.gather(1, choices)
            total = picked.sum(1, keepdim=True)
            by_picked = (by_picked - (by_picked * picked).sum(1, keepdim=True) / total) / total
        # Padding belongs to the row after the last.
        grad = _spread(by_picked, choices, len(weight)) + F.pad(by_row, (0, 0, 0, 1))[rows]
        by_logits = (probabilities * (grad - (grad * probabilities).sum(1, keepdim=True))).to(x.dtype)
        return (
            by_logits @ weight if ctx.needs_input_grad[0] else None,
            by_logits.T @ x if ctx.needs_input_grad[1] else None,
            *[None] * 5,
        )


class Experts(nn.Module):
    is_transposed, runs_adapters = False, True

    def __init__(self, arch: Architecture, context: LayerContext) -> None:
        super().__init__()
        self.kernels = context.kernels
        self.gate_proj = nn.Parameter(torch.empty(arch.experts, arch.expert_size, arch.hidden_size))
        self.up_proj = nn.Parameter(torch.empty(arch.experts, arch.expert_size, arch.hidden_size))
        self.down_proj = nn.Parameter(torch.empty(arch.experts, arch.hidden_size, arch.expert_size))

    def forward(self, rows: Tensor, counts: Tensor, exchange: Exchange | None) -> Tensor:
        """The output for each of the `rows`; with an `exchange`, for each row that it brings to this rank."""
        grouped = self.kernels.grouped
        if exchange is None:
            return self.compute(rows, grouped.ends_of(counts, rows.device))
        # FSDP reduces this module's gradients when its input has one. So the rows are sent from in here,
        # and the weights' gradients are computed while the rows' gradients travel back.
        arriving = exchange.dispatch(rows)
        mine = torch.from_numpy(exchange.counts)
        ends = grouped.ends_of(mine, rows.device)
        gradient = partial(grouped.weight_gradient, ends=ends, may_be_empty=not exchange.counts.all())
        weights = self.gate_proj, self.up_proj, self.down_proj
        late = tuple(LateGradient.of(weight, sum(exchange.receive), gradient) for weight in weights)
        by_expert = exchange.order_by_expert(rows.device)
        return self.compute(arriving.wait(), ends, by_expert, late)

    def compute(
        self,
        rows: Tensor,
        ends: Tensor,
        by_expert: Order | None = None,
        late: tuple[LateGradient | None, ...] = (None, None, None),
    ) -> Tensor:
        grouped = self.kernels.grouped

        def product(x: Tensor, name: str, late: LateGradient | None) -> Tensor:
            if (out := quantized_product(self, name, x, False, ends=ends)) is not None:
                return out
            if late is None:
                return grouped(x, getattr(self, name), ends)
            return late.attach(grouped(x, getattr(self, name).detach(), ends), x)

        rows = rows if by_expert is None else by_expert.apply(rows)
        gate, up = product(rows, "gate_proj", late[0]), product(rows, "up_proj", late[1])
        if (term := stack_term(self, "gate_up_proj", rows, ends, grouped)) is not None:
            gate, up = gate + term[:, : gate.shape[1]], up + term[:, gate.shape[1] :]
        out = product(inner := self.kernels.swiglu(gate, up), "down_proj", late[2])
        if (term := stack_term(self, "down_proj", inner, ends, grouped)) is not None:
            out = out + term
        return out if by_expert is None else by_expert.undo(out)


class SparseFeedForward(nn.Module):
    """The router and the experts. It has no `forward`: `SparseBlock` calls its methods one by one."""

    def __init__(self, arch: Architecture, context: LayerContext, biased: bool) -> None:
        super().__init__()
        self.context = context
        self.gate = Router(arch, context.kernels, biased)
        self.experts = Experts(arch, context)

    def split(self) -> None:
        for name, _ in list(self.experts.named_parameters()):
            split_parameter(self.experts, name, 0, self.context.mesh.ep)

    def route(self, x: Tensor) -> tuple[Tensor, Routed]:
        """A row for each choice of each token, sorted by expert, and how they were chosen."""
        tp = self.context.tp
        routed = self.gate.choose(x if tp.splits_tokens else tp.own_tokens(x))
        return routed.order.apply(routed.x, copies=self.gate.top_k), routed

    def weigh(self, routed: Routed, at: Positions) -> tuple[Tensor, Routing]:
        assert at.rows is not None and at.in_row is not None
        weights, probabilities = self.gate.weigh(routed, at.rows, at.in_row)
        return weights, Routing(at.in_row @ routed.chosen, probabilities)

    def combine(self, rows: Tensor, weights: Tensor, order: Order) -> Tensor:
        """The weighted sum of each token's rows."""
        out = (order.undo(rows).unflatten(0, weights.shape) * weights[..., None]).sum(1)
        return out if self.context.tp.splits_tokens else gather_over(out, self.context.tp.axis)
