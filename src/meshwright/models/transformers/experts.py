"""The experts of a Transformers model, as its experts interface calls them, with or without `ep`.

Experts are never split by tp: each tp rank takes its own share of the tokens to them.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.kernels.choose import Kernels
from meshwright.kernels.nf4 import quantized_product
from meshwright.models.lora.stacks import stack_term
from meshwright.models.transformers import private
from meshwright.parallel.blocks import Part
from meshwright.parallel.collectives import gather_over
from meshwright.parallel.expert import Exchange, Order
from meshwright.parallel.splits import split_parameter
from meshwright.runtime.mesh import Mesh
from meshwright.runtime.transfer import upload

NAME = "meshwright"


class ExpertRunner:
    def __init__(self, experts: Any, kernels: Kernels, mesh: Mesh) -> None:
        from transformers.integrations.moe import ExpertsInterface

        self.experts, self.count, self.grouped, self.mesh = (
            experts,
            len(experts.down_proj),
            kernels.grouped,
            mesh,
        )
        experts.runner, experts.runs_adapters = self, True
        ExpertsInterface.register(NAME, _run)
        private.choose_experts_function(experts, NAME)

    @property
    def traced_parts(self) -> list[Part]:
        """Between these the tokens are exchanged, which cannot be traced."""
        return [(self, "sort"), (self, "compute"), (self, "combine")]

    def split(self) -> None:
        for name, _ in list(self.experts.named_parameters()):
            split_parameter(self.experts, name, 0, self.mesh.ep)

    def __call__(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """`choices` and their `weights` are [tokens, k]."""
        tokens, tp, ep = len(x), self.mesh.tp, self.mesh.ep
        if tp.size > 1:
            x, choices, weights = (
                F.pad(t, (0, 0, 0, -tokens % tp.size)).chunk(tp.size)[tp.rank] for t in (x, choices, weights)
            )
        rows, order, counts, expert_of_row = self.sort(x, choices)
        if ep.size == 1:
            rows = self.compute(rows, self.grouped.ends_of(counts, x.device), expert_of_row, None)
        else:
            exchange = Exchange.agree(counts, ep)
            arriving, mine = exchange.dispatch(rows), exchange.counts
            ends = self.grouped.ends_of(torch.from_numpy(mine), x.device)
            expert_of_row = upload(torch.from_numpy(np.arange(len(mine)).repeat(mine)), x.device)
            rows = self.compute(arriving.wait(), ends, expert_of_row, exchange.order_by_expert(x.device))
            rows = exchange.send_back(rows).wait()
        out = gather_over(self.combine(rows, choices, weights, order), tp)
        return out if len(out) == tokens else out[:tokens].clone()  # FSDP's hook on a view can get lost.

    def sort(self, x: Tensor, choices: Tensor) -> tuple[Tensor, Order, Tensor, Tensor]:
        """A row for each choice, sorted by expert. A choice of no expert goes to any, and gets no weight."""
        flat = choices.flatten().long()
        numbers = torch.arange(len(flat), device=x.device)
        flat = torch.where(flat < self.count, flat, numbers % self.count)
        expert_of_row, sources = flat.sort(stable=True)
        order = Order(sources, torch.empty_like(sources).index_put_([sources], numbers))
        counts = flat.new_zeros(self.count).index_add_(0, flat, torch.ones_like(flat))
        return order.apply(x, copies=choices.shape[1]), order, counts, expert_of_row

    def compute(self, rows: Tensor, ends: Tensor, expert_of_row: Tensor, by_expert: Order | None) -> Tensor:
        experts = self.experts

        def product(x: Tensor, name: str) -> Tensor:
            weight = getattr(experts, name)
            if (out := quantized_product(experts, name, x, experts.is_transposed, ends=ends)) is None:
                out = self.grouped(x, weight.mT if experts.is_transposed else weight, ends)
            if (term := stack_term(experts, name, x, ends, self.grouped)) is not None:
                out = out + term
            return (
                out + _rows_of(getattr(experts, f"{name}_bias"), expert_of_row) if experts.has_bias else out
            )

        rows = rows if by_expert is None else by_expert.apply(rows)
        inner = private.activate(experts, product(rows, "gate_up_proj" if experts.has_gate else "up_proj"))
        out = product(inner, "down_proj")
        if private.has_output_norm(experts):
            out = private.normalize_output(experts, out, expert_of_row)
        return out if by_expert is None else by_expert.undo(out)

    def combine(self, rows: Tensor, choices: Tensor, weights: Tensor, order: Order) -> Tensor:
        weights = (weights * (choices < self.count)).to(rows.dtype)
        return (order.undo(rows).unflatten(0, weights.shape) * weights[..., None]).sum(1)


def _rows_of(bias: Tensor, expert_of_row: Tensor) -> Tensor:
    """Backward adds up thousands of rows, which bfloat16 cannot do."""
    return F.embedding(expert_of_row, bias.float()).to(bias.dtype)


def _run(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return experts.runner(hidden_states, top_k_index, top_k_weights)
