"""Checking that each rank has a GPU of its own, before NCCL fails on it with an obscure error."""

import socket
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from meshwright.errors import InputError

_ADVICE = (
    "Start one rank for each GPU, and let each see all of its node's: under Slurm, use --gpus-per-node "
    "without --gpus-per-task or --gpu-bind."
)


@dataclass(frozen=True)
class Seat:
    """A rank and the GPU that it uses."""

    rank: int
    host: str
    gpu: str
    """The UUID. An index says nothing, since each process numbers the GPUs that it sees from 0."""
    visible: int
    """How many GPUs the rank sees."""


def find_seat(rank: int, device: torch.device) -> Seat:
    gpu = str(torch.cuda.get_device_properties(device).uuid)
    return Seat(rank, socket.gethostname(), gpu, torch.cuda.device_count())


def check_seats(seats: Sequence[Seat], *, warn: bool) -> None:
    """Refuse two ranks on one GPU. With `warn`, also say if ranks on one host cannot see each other's."""
    first: dict[tuple[str, str], int] = {}
    for seat in seats:
        is_known = bool(seat.gpu.strip("0-"))
        if is_known and (other := first.setdefault((seat.host, seat.gpu), seat.rank)) != seat.rank:
            raise InputError(
                f"Ranks {other} and {seat.rank} on {seat.host} have the same GPU ({seat.gpu}), and NCCL "
                f"needs one for each. {_ADVICE}"
            )
    ranks_on = Counter(seat.host for seat in set(seats))
    if warn and (bound := next((s for s in seats if s.visible == 1 and ranks_on[s.host] > 1), None)):
        warnings.warn(
            f"Rank {bound.rank} is one of {ranks_on[bound.host]} on {bound.host} and sees only its own GPU. "
            "That often breaks NCCL's peer-to-peer transfers, with 'invalid device ordinal' or a slow run. "
            f"{_ADVICE}",
            stacklevel=2,
        )
