"""The sparse feed-forward layer, and the two ways of keeping its experts evenly loaded.

Experts are never split by tp: each tp rank routes its own share of the tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.config.architecture import Architecture
from meshwright.kernels.elementwise import swiglu
from meshwright.models.decoder.layers import Setting
from meshwright.models.decoder.stream import Positions
from meshwright.parallel.collectives import gather_over, sum_over
from meshwright.parallel.expert import run_experts
from meshwright.parallel.splits import split_parameter
from meshwright.runtime.mesh import Axis


class Router(nn.Module):
    balancing_bias: Tensor | None

    def __init__(self, arch: Architecture, biased: bool) -> None:
        super().__init__()
        self.top_k, self.normalize = arch.top_k, arch.norm_top_k
        self.weight = nn.Parameter(torch.empty(arch.experts, arch.hidden_size))
        self.register_buffer("balancing_bias", torch.empty(arch.experts) if biased else None)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Probabilities [tokens, experts], and the chosen experts and their weights [tokens, k]."""
        probabilities = F.linear(x.float(), self.weight.float()).softmax(dim=-1)
        scores = probabilities.detach()
        if self.balancing_bias is not None:  # It steers the choice and not the weight (arXiv:2408.15664).
            scores = scores + self.balancing_bias
        choices = scores.topk(self.top_k).indices
        weights = probabilities.gather(1, choices)
        return probabilities, choices, weights / weights.sum(1, keepdim=True) if self.normalize else weights


class Experts(nn.Module):
    def __init__(self, arch: Architecture, setting: Setting) -> None:
        super().__init__()
        self.grouped = setting.kernels.grouped
        self.gate_proj = nn.Parameter(torch.empty(arch.experts, arch.expert_size, arch.hidden_size))
        self.up_proj = nn.Parameter(torch.empty(arch.experts, arch.expert_size, arch.hidden_size))
        self.down_proj = nn.Parameter(torch.empty(arch.experts, arch.hidden_size, arch.expert_size))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        gate, up = self.grouped(rows, self.gate_proj, ends), self.grouped(rows, self.up_proj, ends)
        return self.grouped(swiglu(gate, up), self.down_proj, ends)


class SparseFeedForward(nn.Module):
    def __init__(self, arch: Architecture, setting: Setting, biased: bool) -> None:
        super().__init__()
        self.setting = setting
        self.gate = Router(arch, biased)
        self.experts = Experts(arch, setting)

    def split(self) -> None:
        for name in ("gate_proj", "up_proj", "down_proj"):
            split_parameter(self.experts, name, 0, self.setting.mesh.ep)

    def forward(self, x: Tensor, at: Positions) -> tuple[Tensor, Tensor]:
        """Also returns the routing [2, rows, experts]: choices and probabilities, summed over each row.

        It is returned, not recorded, so that recomputation cannot count it twice.
        """
        assert at.rows is not None
        tp = self.setting.tp
        x = x if tp.splits_tokens else tp.own_tokens(x)
        probabilities, choices, weights = self.gate(x)
        outputs = run_experts(x, choices, self.experts, probabilities.shape[1], self.setting.mesh.ep)
        out = (outputs * weights.to(x.dtype)[..., None]).sum(1)

        chosen = torch.zeros_like(probabilities).scatter_(1, choices, 1.0)
        in_row = torch.arange(at.row_count, device=x.device)[:, None] == tp.own_tokens(at.rows)
        routing = torch.stack([in_row.float() @ chosen, in_row.float() @ probabilities])
        return out if tp.splits_tokens else gather_over(out, tp.axis), routing


def balancing_loss(routing: Tensor, lengths: Tensor, sequence: Axis) -> Tensor:
    """This rank's part of each sequence's auxiliary loss, summed over layers (arXiv:2101.03961).

    `routing` is [layers, 2, rows, experts]. Under even routing a layer's loss is k, as in Transformers.
    """
    counts, probabilities = sum_over(routing[:, 0].detach(), sequence), routing[:, 1]
    return routing.shape[-1] * (counts * probabilities).sum((0, 2)) / lengths.clamp(min=1).square()
