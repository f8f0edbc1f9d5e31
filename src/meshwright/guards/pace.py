"""Naming a rank that is steadily slower than its peers. All ranks take equally long, since they wait for it.

So a thread samples how much of the time each rank is not waiting, which finds a slow host. On an accelerator
every host waits, so there a fixed product is timed too.
"""

import logging
import socket
import statistics
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from meshwright.guards.stacks import calls_in
from meshwright.runtime.device import is_accelerator
from meshwright.runtime.session import Runtime

logger = logging.getLogger(__name__)
WINDOW_SEC, WINDOWS = 10.0, 3
"""A rank is named once it was slow in so many windows in a row."""
_SAMPLE_SEC = 0.02
_WAITS = ("torch/distributed/", "meshwright/runtime/", "meshwright/checkpoint/background.py")


class Reading(NamedTuple):
    host: str
    stage: int
    busy: float
    """The share of the time in which the rank waited neither for others nor for its device."""
    product_ms: float


class Pace:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._watched = runtime, threading.get_ident()
        self._samples, self._streaks, self._began = Counter[bool](), Counter[int](), time.monotonic()
        self._events: list[Any] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="pace", daemon=True)
        if runtime.mesh.stage.size > 1:
            self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()  # If it outlived us, it would free the events, and do that on device 0.

    def _sample(self) -> None:
        while not self._stopped.wait(_SAMPLE_SEC):
            files = [call.file for call in calls_in(self._watched, 3)]
            self._samples[any(path in file for file in files for path in _WAITS)] += 1

    @property
    def is_due(self) -> bool:
        """By this rank's clock. The ranks must agree before they call `compare`."""
        return self._runtime.mesh.stage.size > 1 and time.monotonic() - self._began >= WINDOW_SEC

    def compare(self) -> None:
        """End a window. It is a collective call on the hosts, and does not wait for the device."""
        samples, self._samples, self._began = self._samples, Counter(), time.monotonic()
        busy = samples[False] / max(samples.total(), 1)
        mine = Reading(socket.gethostname(), self._runtime.mesh.pp.rank, busy, self._time_product())
        readings = self._runtime.all_gather_objects(mine)
        slow = slow_ranks(readings)
        self._streaks = Counter({rank: self._streaks[rank] + 1 for rank in slow})
        for rank in (rank for rank in slow if self._streaks[rank] == WINDOWS):
            logger.warning(
                "Rank %d on %s is steadily slower than its peers: %s.", rank, readings[rank].host, slow[rank]
            )

    def _time_product(self) -> float:
        """Queue this window's product, and return the time of the last one's."""
        device, earlier = self._runtime.device, self._events
        if not is_accelerator(device):
            return 0.0
        matrix = torch.ones(4096, 4096, dtype=self._runtime.dtype, device=device)
        self._events = [torch.Event(device, enable_timing=True) for _ in range(2)]
        for event in self._events:  # The first product keeps the device busy while the second is queued.
            _ = matrix @ matrix
            event.record()
        return earlier[0].elapsed_time(earlier[1]) if earlier and earlier[1].query() else 0.0


def slow_ranks(readings: Sequence[Reading]) -> dict[int, str]:
    """Each rank that holds up the others of its pipeline stage, with the evidence."""
    slow = {}
    for stage in {reading.stage for reading in readings}:
        peers = {rank: reading for rank, reading in enumerate(readings) if reading.stage == stage}
        busy = statistics.median_low(reading.busy for reading in peers.values())
        product = statistics.median_low(reading.product_ms for reading in peers.values())
        for rank, reading in peers.items():
            if reading.busy > max(0.6, busy + 0.25):
                slow[rank] = f"it works for {reading.busy:.0%} of the time, and they for {busy:.0%}"
            elif reading.product_ms > 1.25 * product > 0:
                slow[rank] = (
                    f"its device takes {reading.product_ms / product:.1f} times as long for a product"
                )
    return slow
