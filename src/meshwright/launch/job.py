"""Running a job where it was started: in this process, or on ranks that this process launches."""

import contextlib
import functools
import logging
import os
import pickle
import socket
import sys
import uuid
from collections.abc import Callable
from typing import Any

from meshwright.checkpoint.home import home_of
from meshwright.config import Config
from meshwright.errors import InputError
from meshwright.guards.failures import Failure
from meshwright.guards.signals import EXITS_AFTER_TRAINING, handling_stop_signals
from meshwright.job.card import job_card
from meshwright.job.resolve import resolve
from meshwright.launch import boards
from meshwright.launch.group import PREEMPTED, Group, Stopped
from meshwright.launch.local import check_nproc, run_alone
from meshwright.launch.nodes import Node, parse_nnodes
from meshwright.launch.roster import Notice, Roster
from meshwright.launch.slurm import note_preemption
from meshwright.runtime.device import device_count, device_type
from meshwright.runtime.environment import Place, find_place

logger = logging.getLogger(__name__)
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
    group = Group(pickle.dumps((_as_rank, (function, config))), nproc, fork=kind == "cpu")
    endpoint = None if rdzv_endpoint is None else boards.parse_endpoint(rdzv_endpoint)
    try:
        with group.passing_on_signals():
            if most == 1:
                config.distributed.resolve(nproc)
                return max(run_alone(group, max_restarts, may_stop=True))
            home, host = home_of(config), socket.gethostname()
            address = boards.own_address(endpoint, os.environ.get("GLOO_SOCKET_IFNAME"))
            roster = Roster(
                Notice(uuid.uuid4().hex, host),
                boards.in_home(home),
                endpoint and boards.at_endpoint(*endpoint),
            )
            fits = functools.partial(_fits, config, nproc)
            node = Node(group, roster, (least, most), max_restarts, address, rdzv_endpoint or str(home), fits)
            with boards.serving(*endpoint, is_host) if endpoint else contextlib.nullcontext():
                return node.run(functools.partial(_card, config, nproc, least, most))
    except Stopped:
        logger.warning("Stopped by a signal. The last checkpoint stands.")
        return PREEMPTED


def _fits(config: Config, nproc: int, nodes: int) -> bool:
    try:
        config.distributed.resolve(nproc * nodes)
    except InputError:
        return False
    return True


def _card(config: Config, nproc: int, least: int, most: int) -> dict[str, Any]:
    """Prepare the job on this node before it joins, so that its bad input cannot end a job that runs."""
    config.distributed.resolve(nproc * most)
    resolved = resolve(config, nproc * least, progress=True)
    card = job_card(resolved) | {"model.source": resolved.provider.identity().get("model.source")}
    card["lora.init_from"] = resolved.adapter and resolved.adapter.identity
    if least < most:  # Each regrouping is a resume, which compares this path with the checkpoint's.
        card["checkpoint.branch_from"] = resolved.config.checkpoint.branch_from
    for companion in resolved.companions.values():
        card |= companion.identity
    return card | {"--nproc": nproc, "--nnodes": f"{least}:{most}"}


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


def _run_here(function: RankFunction, config: Config, place: Place) -> int:
    # Until training begins, nothing needs saving.
    with handling_stop_signals(lambda *_: sys.exit(PREEMPTED)):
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
