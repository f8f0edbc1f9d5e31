"""Running a job where it was started: in this process, or on ranks that this process launches."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousError,
    RendezvousTimeoutError,
)

from meshwright.config import Config
from meshwright.config.paths import expanded
from meshwright.errors import InputError, RunError
from meshwright.guards.failures import Failure
from meshwright.guards.signals import EXITS_AFTER_TRAINING, handling_stop_signals
from meshwright.launch.agent import Agent, Stopped
from meshwright.launch.local import check_nproc
from meshwright.launch.nodes import JOIN_SEC, nodes_at, nodes_in, one_node, parse_nnodes
from meshwright.launch.slurm import note_preemption
from meshwright.runtime.device import device_count, device_type
from meshwright.runtime.environment import Place, find_place

logger = logging.getLogger(__name__)
PREEMPTED = 75
RankFunction = Callable[[Config], int]


def run_job(
    function: RankFunction,
    config: Config,
    *,
    nproc: int | None = None,
    nnodes: str = "1",
    rdzv_endpoint: str | None = None,
    max_restarts: int = 0,
) -> int:
    """Have every rank call `function(config)`, and return the exit status. Call it from the main thread."""
    place, (least, most) = find_place(), parse_nnodes(nnodes)
    if max_restarts < 0:
        raise InputError(f"--max-restarts {max_restarts} must be 0 or more.")
    if rdzv_endpoint is not None and most == 1:
        raise InputError("--rdzv-endpoint is where several nodes meet; give --nnodes too, or leave it out.")
    asked = nproc is not None or most > 1 or max_restarts > 0
    if place.launcher == "torchrun" or place.local_world_size > 1:
        if asked:
            raise InputError(
                f"{'srun' if place.launcher == 'slurm' else 'torchrun'} has started the ranks already: leave "
                "out --nproc, --nnodes and --max-restarts, or start one task on each node."
            )
        return _run_here(function, config, place)
    kind = device_type(config.distributed.device)
    nproc = _ranks_here(nproc, kind, take_all=most > 1 or place.launcher == "slurm")
    if nproc == most == 1 and not max_restarts:
        return _run_here(function, config, place)
    is_host = None
    if most == 1 and place.world_size > 1:  # srun has started one task on each node.
        least = most = place.world_size
        rdzv_endpoint, is_host = f"{place.host}:{place.port}", place.rank == 0
    for count in (least, most):
        config.distributed.resolve(nproc * count)
    agent_for = functools.partial(
        Agent, _as_rank, (function, config), nproc, fork=kind == "cpu", max_restarts=max_restarts
    )
    if most == 1:
        with one_node() as nodes:
            return _supervise(agent_for(nodes))
    in_folder = functools.partial(nodes_in, expanded(config.run.dir), least, most)
    with _explaining_rendezvous(rdzv_endpoint or config.run.dir, least):
        if rdzv_endpoint is None:
            return _supervise(agent_for(in_folder()))
        agent = agent_for(nodes_at(rdzv_endpoint, least, most, is_host=is_host))
        try:
            return _supervise(agent)
        except (RendezvousConnectionError, dist.DistNetworkError):
            if least == most:
                raise
        logger.warning("The node at %s is gone. The others meet in the run's folder.", rdzv_endpoint)
        return _supervise(agent_for(in_folder(), max_restarts=agent.restarts_left))


def _ranks_here(nproc: int | None, kind: str, take_all: bool) -> int:
    devices = device_count(kind)
    if nproc is None:
        return devices if devices and take_all else 1
    check_nproc(nproc)
    if devices is not None and nproc > devices:
        raise InputError(
            f"--nproc {nproc} is more than this host's {devices} {kind} devices; use fewer, "
            'or distributed.device="cpu".'
        )
    return nproc


@contextlib.contextmanager
def _explaining_rendezvous(where: str, least: int) -> Iterator[None]:
    try:
        yield
    except RendezvousTimeoutError:
        raise RunError(f"Fewer than {least} nodes came together at {where} within {JOIN_SEC} s.") from None
    except (RendezvousError, dist.DistError) as error:
        raise RunError(f"No contact with the other nodes at {where}: {error.__cause__ or error}") from None


def _supervise(agent: Agent) -> int:
    try:
        with agent.passing_on_signals():
            return max(agent.results())
    except Stopped:
        logger.warning("Stopped by a signal outside training. The last checkpoint stands.")
        return PREEMPTED


def _run_here(function: RankFunction, config: Config, place: Place) -> int:
    with handling_stop_signals(
        lambda *_: sys.exit(PREEMPTED)
    ):  # Until training begins, nothing needs saving.
        try:
            return _as_rank(function, config)
        except Exception as error:
            Failure.of(error, place.rank).tell_launcher()
            raise


def _as_rank(function: RankFunction, config: Config) -> int:
    token = EXITS_AFTER_TRAINING.set(True)
    try:
        status = function(config)
    finally:
        EXITS_AFTER_TRAINING.reset(token)
    if status == PREEMPTED and find_place().rank == 0:
        note_preemption(config)
    return status
