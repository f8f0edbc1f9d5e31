"""Muon on sharded weights.

Momentum is element-wise and stays sharded. Orthogonalisation needs a whole matrix, so each matrix is sent
to one of the ranks that hold it, and the result comes back: no rank repeats another's work.
The rule and its constants are those of `torch.optim.Muon`.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.optim.skippable import SkippableOptimizer
from meshwright.runtime.session import Runtime
from meshwright.runtime.shards import Box, Shard

_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_ROUND = 1 << 26  # Elements that a rank works on between two exchanges.


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps on the last two dims, in the dtype given."""
    a, b, c = _COEFFICIENTS
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if is_tall else matrices).reshape(-1, *sorted(matrices.shape[-2:]))
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).reshape(matrices.shape)


@dataclass(frozen=True)
class _Matrices:
    """A matrix or a stack of them, the part that each rank holds, and the rank that orthogonalizes it."""

    name: str
    box: Box
    holders: dict[int, Box]
    worker: int

    @property
    def senders(self) -> dict[int, Box]:
        """One rank to send each distinct part. The worker is preferred, since it need not send."""
        ranks = sorted(self.holders, key=lambda rank: rank == self.worker)
        return {rank: box for box, rank in {self.holders[rank]: rank for rank in ranks}.items()}


class Muon(SkippableOptimizer):
    """Muon for the shards of one stage. Creating it and `step` are collective calls among its ranks."""

    def __init__(
        self, groups: Any, shards: Mapping[Tensor, Shard], runtime: Runtime, **defaults: Any
    ) -> None:
        super().__init__(groups, defaults)
        self._axis, self._dtype, self._device = runtime.mesh.stage, runtime.dtype, runtime.device
        self._weights = {
            shards[t].name: (shards[t], group) for group in self.param_groups for t in group["params"]
        }
        boxes = runtime.all_gather_objects(
            {name: s.box for name, (s, _) in self._weights.items()}, self._axis
        )
        self._rounds = _share_out({name: s.shape for name, (s, _) in self._weights.items()}, boxes)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)  # This replaces the groups that `_weights` refers to.
        groups = {tensor: group for group in self.param_groups for tensor in group["params"]}
        self._weights = {name: (shard, groups[shard.local]) for name, (shard, _) in self._weights.items()}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        me = self._axis.rank
        for all_pieces in self._rounds:
            pieces = [piece for piece in all_pieces if self._weights[piece.name][0].local.grad is not None]
            wholes = {p.name + str(p.box): self._empty(p.box) for p in pieces if p.worker == me}

            def part(piece: _Matrices, box: Box, wholes: dict[str, Tensor] = wholes) -> Tensor:
                return wholes[piece.name + str(piece.box)][box.within(piece.box).slices]

            held = [piece for piece in pieces if me in piece.holders]
            updates = [self._momentum(piece.name) for piece in held]
            self._exchange(
                [(p.worker, update) for p, update in zip(held, updates, strict=True) if me in p.senders],
                [(rank, part(p, box)) for p in pieces if p.worker == me for rank, box in p.senders.items()],
            )
            for whole in wholes.values():
                whole.copy_(orthogonalize(whole))
            self._exchange(
                [(rank, part(p, box)) for p in pieces if p.worker == me for rank, box in p.holders.items()],
                [(piece.worker, update) for piece, update in zip(held, updates, strict=True)],
            )
            for piece, update in zip(held, updates, strict=True):
                shard, group = self._weights[piece.name]
                # The scale gives the update AdamW's size, so that one rate serves both (arXiv:2502.16982).
                rate = group["lr"] * 0.2 * math.sqrt(max(shard.shape[-2:]))
                decayed = shard.local * (1 - group["lr"] * group["weight_decay"])
                self.store(shard.local, decayed.add_(update, alpha=-rate))

    def _empty(self, box: Box) -> Tensor:
        return torch.empty(box.size, dtype=self._dtype, device=self._device)

    def _momentum(self, name: str) -> Tensor:
        shard, group = self._weights[name]
        grad, state = shard.local.grad, self.state[shard.local]
        assert grad is not None
        if not state:
            state["momentum_buffer"] = torch.zeros_like(grad)
        average = state["momentum_buffer"].lerp(grad.mul_(self.factor), 1 - group["momentum"])
        self.store(state["momentum_buffer"], average)
        return grad.lerp(average, group["momentum"]).to(self._dtype)  # Nesterov momentum.

    def _exchange(self, outgoing: list[tuple[int, Tensor]], incoming: list[tuple[int, Tensor]]) -> None:
        """Send each tensor to its rank, and fill each from its rank. Both sides list them in one order."""
        outgoing, incoming = (sorted(side, key=lambda entry: entry[0]) for side in (outgoing, incoming))
        parts = [tensor for _, tensor in outgoing]
        if self._axis.group is not None:
            send, receive = (
                [sum(t.numel() for rank, t in side if rank == peer) for peer in range(self._axis.size)]
                for side in (outgoing, incoming)
            )
            flat = torch.cat([self._empty(Box((0,), (0,))), *(part.flatten() for part in parts)])
            arrived = flat.new_empty(sum(receive))
            dist.all_to_all_single(arrived, flat, receive, send, group=self._axis.group)
            parts = list(arrived.split([tensor.numel() for _, tensor in incoming])) if incoming else []
        for (_, tensor), part in zip(incoming, parts, strict=True):
            tensor.copy_(part.view(tensor.shape) if part.ndim == 1 else part)


def _share_out(shapes: dict[str, tuple[int, ...]], boxes: list[dict[str, Box]]) -> list[list[_Matrices]]:
    """Give each piece to its holder with the least work so far, and cut the list into rounds."""
    rounds: list[list[_Matrices]] = [[]]
    work, in_round = [0] * len(boxes), [0] * len(boxes)
    for name, shape in shapes.items():
        stacks: dict[Box, dict[int, Box]] = defaultdict(dict)
        for rank, held in enumerate(boxes):
            if math.prod((box := held[name]).size):
                stacks[Box((*box.start[:-2], 0, 0), (*box.size[:-2], *shape[-2:]))][rank] = box
        for whole, holders in stacks.items():
            worker, size = min(holders, key=work.__getitem__), math.prod(whole.size)
            if in_round[worker] and in_round[worker] + size > _ROUND:
                rounds.append([])
                in_round = [0] * len(boxes)
            rounds[-1].append(_Matrices(name, whole, holders, worker))
            work[worker] += size * min(shape[-2:])
            in_round[worker] += size
    return rounds
