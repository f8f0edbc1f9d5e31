"""Tiny jobs whose sizes suit the GPU's kernels, and ways to run them on the null GPU."""

import os
from pathlib import Path

import pytest

from meshwright.launch.local import launch
from meshwright.observe.history import read_history
from meshwright.train.trainer import Trainer
from tests import support
from tests.null_gpu import control

_ALIGNED = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_attention_heads": 4}
DENSE = support.DENSE | _ALIGNED | {"num_hidden_layers": 2}
SPARSE = support.SPARSE | _ALIGNED | {"num_hidden_layers": 2, "moe_intermediate_size": 32}


def cpu_job(folder, arch=DENSE, **sections):
    """Three steps, uncompiled, since compiling takes longer than they do."""
    return support.tiny_job(folder, arch, train={"steps": 3, "compile": False}).replace(**sections)


def on_gpu(config, folder, **layout):
    return config.replace(run={"dir": str(folder)}, distributed={"device": "cuda", **layout})


def on_ranks(function, nproc, *args):
    """`launch` for the null GPU. Each rank is a new Python, which takes some seconds to import torch."""
    return launch(function, nproc, *args, device="cuda")


def fit_each(configs):
    """On a rank: train one job after another. Each leaves this rank's trace in its run's folder."""
    for config in configs:
        (folder := Path(config.run.dir)).mkdir(parents=True, exist_ok=True)
        with control.tracing(folder / f"{os.environ.get('RANK', 0)}.trace"), Trainer(config) as trainer:
            trainer.fit()
    return control.devices_in_use()


def assert_follows(found, expected, tolerance=1e-2):
    """bfloat16 keeps the losses of float32 within `tolerance`, and gradient norms within five times it."""
    assert not any(line.get("skipped") for line in found)
    assert support.curve(found, "loss") == pytest.approx(support.curve(expected, "loss"), rel=tolerance)
    assert found[-1]["eval/loss"] == pytest.approx(expected[-1]["eval/loss"], rel=tolerance)
    norms = [support.curve(lines, "grad_norm") for lines in (found, expected)]
    assert norms[0] == pytest.approx(norms[1], rel=5 * tolerance)


def history(config):
    return list(read_history(Path(config.run.dir)))
