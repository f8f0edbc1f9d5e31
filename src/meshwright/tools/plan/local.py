"""`--hardware local`: this machine's figures, measured now."""

import socket
import threading
import time
from collections.abc import Callable

import psutil
import torch

from meshwright.config import Config
from meshwright.config.hardware import Hardware, data_sheet_flops
from meshwright.errors import InputError
from meshwright.kernels.choose import peak_flops
from meshwright.runtime.device import compute_dtype, device_count, device_type, has_float8

_BYTES = 1 << 26


def measure_hardware(config: Config, ranks: int) -> Hardware:
    """Measure what each rank gets. On CPU the ranks share the cores, the free memory and the loopback."""
    device = torch.device(device_type(config.distributed.device))
    count = device_count(device.type)
    if count is not None and ranks > count:
        raise InputError(f"--hardware local has {count} devices, not {ranks}; describe a cluster in a file.")
    flops = peak_flops(device, compute_dtype(config.distributed.param_dtype, device))
    memory_rate = 2 * _copy_rate(device, device)  # A copy reads and writes.
    if count is None:
        name, sharers, memory, link = "CPU", ranks, psutil.virtual_memory().available, _loopback_rate()
    else:
        properties = torch.get_device_module(device).get_device_properties(device)
        name, sharers, memory = properties.name, 1, properties.total_memory
        link = _copy_rate(torch.device(device.type, 0), torch.device(device.type, min(count - 1, 1)))
    figures = {"tflops": flops / 1e3, "memory_gb": memory, "memory_gb_per_s": memory_rate}
    figures |= {"link_gb_per_s": link, "network_gb_per_s": link}
    return Hardware.model_validate(
        {key: value / 1e9 / sharers for key, value in figures.items()}
        | {"name": name, "accelerator": count is not None, "gpus_per_node": max(ranks, 8)}
        | {"float8_speedup": 2 if has_float8(device) else 1}
        | ({} if data_sheet_flops(name) == flops else {"sustained": 1})
    )


def _best_rate(move: Callable[[], object]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        move()
        return time.perf_counter() - start

    return _BYTES / min(seconds() for _ in range(4))


def _copy_rate(source: torch.device, target: torch.device) -> float:
    a, b = (torch.zeros(_BYTES, dtype=torch.uint8, device=device) for device in (source, target))
    return _best_rate(lambda: b.copy_(a)[0].item())


def _loopback_rate() -> float:
    sender, receiver = socket.socketpair()
    data, room = bytes(_BYTES), bytearray(_BYTES)

    def move() -> None:
        thread = threading.Thread(target=sender.sendall, args=(data,))
        thread.start()
        left = _BYTES
        while left:
            left -= receiver.recv_into(room, left)
        thread.join()

    with sender, receiver:
        return _best_rate(move)
