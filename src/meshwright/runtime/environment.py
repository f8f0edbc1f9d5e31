"""Which rank this process is, as torchrun or Slurm says in the environment. No torch."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from meshwright.errors import InputError

JOB_VARIABLE = "MESHWRIGHT_ATTEMPT"
"""Set by meshwright's launcher to `JOB/NUMBER`: which job this is, and which start of its ranks."""


@dataclass(frozen=True)
class Place:
    """One process among the ranks of a job."""

    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    host: str | None = None
    """Where the ranks meet."""
    port: int | None = None
    launcher: str | None = None
    """`torchrun` (also for our launcher, which sets the same variables), `slurm`, or None when alone."""


def find_place(env: Mapping[str, str] | None = None) -> Place:
    env = os.environ if env is None else env
    host, port = env.get("MASTER_ADDR"), _number(env, "MASTER_PORT", 0) or None
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, world_size = _number(env, "RANK"), _number(env, "WORLD_SIZE")
        local_rank, local_size = _number(env, "LOCAL_RANK", 0), _number(env, "LOCAL_WORLD_SIZE", 1)
        place = Place(rank, local_rank, world_size, local_size, host, port, "torchrun")
    elif "SLURM_PROCID" in env and "SLURM_STEP_NUM_TASKS" in env:
        # A batch script sees SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks are ranks.
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "")
        job, step = _number(env, "SLURM_JOB_ID", 0), _number(env, "SLURM_STEP_ID", 0)
        per_node = re.match(r"\d+", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
        place = Place(
            rank=_number(env, "SLURM_PROCID"),
            local_rank=_number(env, "SLURM_LOCALID", 0),
            world_size=_number(env, "SLURM_STEP_NUM_TASKS"),
            local_world_size=int(per_node[0]) if per_node else 1,
            host=host or first_host(nodes),
            port=port or 15000 + (job * 7 + step) % 15000,  # Below the ports that Linux hands out.
            launcher="slurm",
        )
    else:
        return Place()
    if not 0 <= place.rank < place.world_size:
        raise InputError(f"The environment makes this rank {place.rank} of {place.world_size}.")
    return place


def first_host(nodes: str) -> str | None:
    """The first name of a Slurm node list: `gpu[01-03,7],cpu1` gives `gpu01`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0] or None


def get_rank() -> int:
    """This process's rank. Safe before start-up and after teardown."""
    dist = sys.modules.get("torch.distributed")
    return dist.get_rank() if dist and dist.is_initialized() else find_place().rank


def get_world_size() -> int:
    """The number of ranks. Safe before start-up and after teardown."""
    dist = sys.modules.get("torch.distributed")
    return dist.get_world_size() if dist and dist.is_initialized() else find_place().world_size


def get_local_rank() -> int:
    """This process's rank on its host."""
    return find_place().local_rank


def is_main_process() -> bool:
    return get_rank() == 0


def _number(env: Mapping[str, str], name: str, default: int | None = None) -> int:
    try:
        return int(env.get(name, str(default)))
    except ValueError:
        raise InputError(
            f"The environment variable {name}={env.get(name)!r} is not a whole number."
        ) from None
