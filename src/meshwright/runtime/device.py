"""Choosing and setting up a rank's device, its backend and its dtype."""

import ctypes
import os
import resource
import sys
import warnings

import torch
import torch.distributed as dist

from meshwright.errors import InputError
from meshwright.runtime.environment import Place


def device_type(wanted: str) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's MPS has neither collectives nor float64.
    found = accelerator.type if accelerator is not None and accelerator.type != "mps" else "cpu"
    if wanted not in ("auto", "cpu", found):
        usable = " or ".join(dict.fromkeys(["'cpu'", repr(found), "'auto'"]))
        raise InputError(f"distributed.device={wanted!r} is not available on this machine; use {usable}.")
    return found if wanted == "auto" else wanted


def device_count(kind: str) -> int | None:
    """How many local ranks the device type can serve; None for any number."""
    return None if kind == "cpu" else torch.accelerator.device_count()


def claim_device(wanted: str, place: Place) -> torch.device:
    """Choose this rank's device and make it the current one."""
    kind = device_type(wanted)
    _share_cores(place)
    if (count := device_count(kind)) is None:
        _tune_host(place)
        return torch.device("cpu")
    # Slurm can bind each task to one device, which that task then sees as device 0.
    index = 0 if place.launcher == "slurm" and count == 1 else place.local_rank
    if index >= count:
        raise InputError(
            f"Local rank {index} has no device: this host has {count} of type {kind}. Start fewer ranks "
            'on it, or set distributed.device="cpu".'
        )
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_of_rank(place: Place) -> int:
    """This rank's share of the host's cores."""
    if place.launcher == "slurm" and (granted := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        return min(int(granted), _count_cores())  # srun may have bound the task to its share already.
    return max(_count_cores() // max(place.local_world_size, 1), 1)


def _share_cores(place: Place) -> None:
    """Limit torch to this rank's share of the cores. Otherwise each rank starts a thread for every core."""
    if place.local_world_size == 1:
        return
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]  # A list gives the nested levels.
    torch.set_num_threads(int(chosen) if chosen.isdecimal() and int(chosen) else cores_of_rank(place))


def _tune_host(place: Place) -> None:
    if sys.platform != "linux":
        return
    if place.local_world_size > _count_cores():
        # Fewer preemptions make small collectives 2 to 3 times faster.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # glibc returns each large tensor to the kernel, and every step pays the page faults again.
        trim_threshold, mmap_threshold = -1, -3
        mallopt(mmap_threshold, 1 << 30)
        mallopt(trim_threshold, (1 << 31) - 1)


def choose_backend(wanted: str, device: torch.device) -> str:
    if wanted == "auto":
        return dist.get_default_backend_for_device(device)
    by_device = dict(entry.partition(":")[::2] for entry in wanted.split(",")) if ":" in wanted else {}
    if by_device and device.type not in by_device:
        raise InputError(f"distributed.backend={wanted!r} names no backend for the device {device.type!r}.")
    backend = by_device.get(device.type, wanted)
    if device.type == "cpu" and "nccl" in wanted:
        backend = "gloo" if backend == "nccl" else backend
        warnings.warn(
            f"distributed.backend={wanted!r}: NCCL needs GPUs; using {backend} on CPU.", stacklevel=2
        )
    if backend not in dist.Backend.backend_list or not dist.is_backend_available(backend):
        default = dist.get_default_backend_for_device(device)
        raise InputError(f"distributed.backend={wanted!r} is not in this torch; use 'auto' or {default!r}.")
    return backend if device.type == "cpu" else wanted


def compute_dtype(wanted: str, device: torch.device) -> torch.dtype:
    if wanted != "auto":
        return getattr(torch, wanted)
    lacks_bfloat16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float32 if device.type == "cpu" or lacks_bfloat16 else torch.bfloat16


def has_float8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: by tensors on an accelerator, by the whole process on CPU."""
    if is_accelerator(device):
        return torch.accelerator.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
