"""How a job's launchers find each other: not at all, at an address, or through the run's folder."""

import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from meshwright.errors import InputError

LOOPBACK = "127.0.0.1"
JOIN_SEC = 900
"""How long the first node waits for the minimum number of nodes."""
LAST_CALL_SEC = 10
"""How long those nodes then wait for more to join."""


@dataclass(frozen=True)
class Nodes:
    handler: RendezvousHandler
    least: int = 1
    most: int = 1
    env: dict[str, str] = field(default_factory=dict)
    """Defaults for the ranks' environment."""


def parse_nnodes(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,7})(?::([0-9]{1,7}))?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise InputError(f"--nnodes {text!r} must be a number of nodes, or MIN:MAX with 1 <= MIN <= MAX.")
    return int(match[1]), int(match[2] or match[1])


@contextmanager
def one_node() -> Iterator[Nodes]:
    """Start a store on a free port that only this machine can reach."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    server = dist.TCPStore(LOOPBACK, port, None, True, multi_tenant=True, master_listen_fd=listener.detach())
    env = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    yield Nodes(StaticTCPRendezvous(LOOPBACK, server.port, 0, 1, "meshwright", JOIN_SEC), env=env)


def nodes_at(endpoint: str, least: int, most: int, *, is_host: bool | None = None) -> Nodes:
    """Meet the other nodes at an address. The launcher on that host serves the store."""
    try:
        host, _ = parse_rendezvous_endpoint(endpoint, default_port=0)
    except ValueError:
        raise InputError(f"--rdzv-endpoint {endpoint!r} must have the form HOST:PORT.") from None
    return _meet(
        endpoint, least, most, LOOPBACK if host in ("localhost", LOOPBACK) else None, is_host=is_host
    )


def nodes_in(run_dir: Path, least: int, most: int) -> Nodes:
    """Meet the other nodes in a file, so that the job survives the loss of any node."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use run.dir={str(run_dir)!r}: {error.strerror}.") from None
    # Elastic unpickles this file. Named after the inode, one that came with a copied folder is not read.
    path = run_dir / f".nodes-{run_dir.stat().st_ino}"
    return _meet(str(path), least, most, None, store_type="file")


def _meet(endpoint: str, least: int, most: int, address: str | None, **options: object) -> Nodes:
    # Elastic would otherwise keep sending ranks to the store of the node that was first in round one.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    options |= {"join_timeout": JOIN_SEC, "last_call_timeout": LAST_CALL_SEC}
    parameters = RendezvousParameters("c10d", endpoint, "meshwright", least, most, address, **options)
    return Nodes(get_rendezvous_handler(parameters), least, most)
