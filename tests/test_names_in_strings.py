"""Strings that name the package's own files, modules and operators would break silently on a move."""

import importlib.util
from pathlib import Path

import pytest
import torch
import torch.nn.attention.varlen

import meshwright
from meshwright.guards.watchdog import _WAITS
from meshwright.launch.ranks import _PRELOAD
from meshwright.parallel.blocks import KEPT_OPERATORS


@pytest.mark.parametrize("path", _WAITS)
def test_the_files_in_which_a_rank_waits_exist(path):
    assert any((Path(package.__file__).parents[1] / path).exists() for package in (meshwright, torch))


@pytest.mark.parametrize("module", _PRELOAD)
def test_the_modules_that_ranks_start_with_exist(module):
    assert importlib.util.find_spec(module) is not None


def test_the_operators_that_recomputation_keeps_exist():
    importlib.import_module("meshwright.kernels.choose")
    spaces = [torch.ops.aten, torch.ops.meshwright, torch.ops.torch_attn, torch.ops._c10d_functional]
    assert [name for name in KEPT_OPERATORS if not any(hasattr(space, name) for space in spaces)] == []
