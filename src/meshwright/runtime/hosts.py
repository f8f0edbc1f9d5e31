"""One gloo group of all ranks, over which the hosts communicate without waiting for their devices."""

import socket
from datetime import timedelta

import torch.distributed as dist

from meshwright.errors import RunError

GLOO_ADVICE = (
    "Set GLOO_SOCKET_IFNAME on each node to the network interface by which the other nodes reach it "
    "(`ip -brief address` lists them), and let TCP connections between the nodes through."
)
_CONNECT_SEC = 30


def connect(world: dist.ProcessGroup, timeout: timedelta) -> dist.ProcessGroup:
    """Return `world` if it takes host tensors, and else a new group. Every rank calls this.

    If gloo cannot connect one rank, every rank raises the same `RunError`.
    """
    if "cpu:" in dist.get_backend_config(world):
        return world
    store, group, failure = world.get_group_store(), None, None
    try:  # A group of one shows a wrong interface at once. In the real one, the others would wait for it.
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timeout)
    except RuntimeError as error:
        failure = error
    # This also brings the ranks together, so that the short timeout below covers only connecting.
    _meet_or_raise(failure, dist.PrefixStore("interface", store), max(timeout, timedelta(minutes=5)))
    patience = timedelta(seconds=_CONNECT_SEC + world.size() / 10)
    try:
        group = dist.new_group(backend="gloo", timeout=patience)
        dist.barrier(group)  # Gloo can be told to put off connecting until it is first used.
    except RuntimeError as error:
        failure = error
    try:
        _meet_or_raise(failure, dist.PrefixStore("connect", store), max(timeout, 10 * patience))
    except RunError:
        if group is not None:
            dist.destroy_process_group(group)
        raise
    assert group is not None
    group.set_timeout(timeout)
    return group


def _meet_or_raise(failure: Exception | None, store: dist.Store, patience: timedelta) -> None:
    """Wait for all ranks in the store, which needs neither gloo nor a device, and raise the first failure."""
    rank = dist.get_rank()
    # An adopted group's store outlives a runtime, so each start has keys of its own.
    store = dist.PrefixStore(str(store.add(f"starts/{rank}", 1)), store)
    if failure is not None:
        cause = str(failure).strip().partition("\n")[0]
        store.compare_set("failure", "", f"rank {rank} on {socket.gethostname()} ({cause})")
    if store.add("arrived", 1) == dist.get_world_size():
        store.set("all", "")
    store.wait(["all"], patience)
    if store.check(["failure"]):
        raise RunError(f"Gloo cannot connect {store.get('failure').decode()}. {GLOO_ADVICE}")
