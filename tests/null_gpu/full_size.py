"""One step of rank 0 of a job at full size, compiled, among peers that do not exist. Nothing is computed."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from meshwright.config import load_config
from meshwright.parallel.expert import Exchange
from meshwright.parallel.pipeline import Pipeline
from meshwright.runtime.session import Runtime, start_runtime
from meshwright.step.engine import Engine
from meshwright.tools.plan.trace import with_made_up_data
from tests.null_gpu import control, traces

LEAST_FLOPS = 1e9
"""A smaller product is over too soon to hide any part of a collective."""


def measure(job_file, ranks, *overrides, races=""):
    """The figures of `_measure`, from a process of its own.

    With `races="look"` it runs under torch's stream sanitizer, and with "plant" it also has a race.
    """
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, folder, races, str(job_file), str(ranks), *overrides]
        # NCCL would otherwise wait for every 128th rank to name a large communicator.
        alone = {"NULL_GPU_COMPUTES": "0", "TORCH_NCCL_RANKS_PER_ROOT": str(ranks)}
        subprocess.run(command, env=os.environ | alone, check=True)
        return json.loads(Path(folder, "figures.json").read_text())


def _measure(config, ranks, trace):
    """The first step compiles and makes the communicators. The second is measured."""
    resolved = with_made_up_data(config.replace(distributed={"device": "cuda"}), ranks)
    with _as_rank_zero_of(ranks):
        job = Engine(resolved, start_runtime(resolved.config))
        job.optimizers.allocate()
        batch = next(job.batches(1))
        for _ in range(2):
            reads = control.blocking_reads()
            with control.tracing(trace):
                totals = job.compute_gradients(batch)
                job.update(totals)
                _ = totals.on_host
        reads, entries = control.blocking_reads() - reads, traces.read_trace(trace)
        kernels, collectives = traces.kernel_names(entries), traces.collectives(entries)
        first_read = next(index for index, (kind, _) in enumerate(entries) if kind.startswith("sync"))
        return {
            "launches": len(kernels) / job.plan.count,
            "reads": reads,
            "launches_after_first_read": len(traces.kernel_names(entries[first_read:])),
            "gathers_without_overlap": sum(
                c.calls[0].kind == "all_gather" and not c.flops_beside for c in collectives
            ),
            "graphs": counters["stats"]["unique_graphs"],
            "graph_breaks": list(counters["graph_break"]),
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
            "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
            "overlap": _overlap_by_axis(collectives, job.runtime, trace),
            "kernels": {name: count / job.plan.count for name, count in Counter(kernels).most_common()},
        }


def _overlap_by_axis(collectives, runtime, trace):
    shares = {}
    for name in ("fsdp", "tp", "cp", "ep"):
        if (group := runtime.mesh[name].group) is not None:
            with control.tracing(trace):  # To learn what NCCL calls the axis.
                dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
            communicator = traces.collectives(traces.read_trace(trace))[0].calls[0].communicator
            chosen = [c for c in collectives if c.calls[0].communicator == communicator]
            shares[name] = traces.overlapped_share(chosen, LEAST_FLOPS)
    return shares


def _sanitize(plant):
    from torch.cuda import _sanitizer  # Importing it already turns on hooks into every CUDA call.

    _sanitizer.enable_cuda_sanitizer()
    update = Engine.update

    def update_without_waiting_for_the_gradients(job, totals):
        with torch.cuda.stream(torch.cuda.Stream()):
            update(job, totals)

    if plant:
        Engine.update = update_without_waiting_for_the_gradients


def _as_rank_zero_of(ranks):
    """Whatever the host would learn from its peers is made up: they say what it says, and route evenly."""
    stack, agree, sent = ExitStack(), Exchange.agree, []

    def echo(runtime, value, group=None):
        return [value] * (1 if group == "pp" else runtime._axis(group).size)

    def agree_on_even_routing(counts, axis):
        agree(counts, axis)  # For its collective and its read.
        rows = sys._getframe(1).f_locals["rows"].shape[0]
        each = np.full((axis.size, len(counts) // axis.size), rows // len(counts))
        return Exchange(axis, each.sum(1).tolist(), each)

    if ranks > 1:
        dist.init_process_group("nccl", rank=0, world_size=ranks, store=dist.HashStore())
    for patch in (
        mock.patch("meshwright.runtime.hosts.connect", lambda world, _: world),
        mock.patch("meshwright.runtime.seats.check_seats"),
        mock.patch("meshwright.job.build._check_stages"),
        mock.patch.object(Runtime, "all_gather_objects", echo),
        mock.patch.object(Exchange, "agree", agree_on_even_routing),
        mock.patch.object(Pipeline, "_send", lambda _, tensors, rank: sent.append(tensors)),
        mock.patch.object(Pipeline, "_receive", lambda *_: sent.pop()),
    ):
        stack.enter_context(patch)
    return stack


if __name__ == "__main__":
    folder, races, job_file, ranks, *overrides = sys.argv[1:]
    if races:
        _sanitize(plant=races == "plant")
    try:
        figures = _measure(load_config(job_file, overrides), int(ranks), Path(folder, "trace")) | {
            "races": None
        }
    except Exception as found:
        if type(found).__name__ != "CUDASanitizerErrors":
            raise
        figures = {"races": str(found.errors[0])}
    Path(folder, "figures.json").write_text(json.dumps(figures))
    os._exit(0)  # Teardown would wait for the peers.
