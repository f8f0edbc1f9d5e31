"""The kernels and the allocator that a CUDA device gets."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import attention as torch_attention

from meshwright.kernels import flash_versions
from meshwright.kernels.choose import choose_kernels
from tests.null_gpu import compute, control, references
from tests.null_gpu.support import SPARSE, assert_follows, cpu_job, history, on_gpu, on_ranks
from tests.support import train

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("counts", [[3, 0, 5, 0], [0, 0, 0, 0]])
def test_an_expert_without_tokens_gets_a_gradient_of_zero(counts):
    x, weights = (torch.randn(s).bfloat16().cuda().requires_grad_() for s in ((sum(counts), 16), (4, 8, 16)))
    grouped = choose_kernels(CUDA, torch.bfloat16).grouped
    ends = grouped.ends_of(torch.tensor(counts).cuda(), CUDA)
    if sum(counts):  # The null GPU has the fault.
        assert torch.nn.functional.grouped_mm(x.T, x, offs=ends)[1].isnan().all()
    grouped(x, weights, ends).sum().backward()
    expected = torch.stack([rows.sum(0).expand(8, 16) for rows in x.detach().cpu().split(counts)])
    torch.testing.assert_close(weights.grad.cpu(), expected)


def _reads_of_each_step(config):
    from meshwright import Callback, Trainer

    reads = []

    class Counting(Callback):
        def on_step(self, trainer, metrics):
            reads.append(control.blocking_reads())

    Trainer(config, callbacks=[Counting()]).fit()
    return reads[1] - reads[0]


def test_an_a100_reads_the_experts_sizes_once_in_a_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("NULL_GPU_MAJOR", "8")
    config = cpu_job(tmp_path / "cpu", SPARSE)
    gpu, sparse_layers, micro_batches = on_gpu(config, tmp_path / "gpu"), 1, 4
    assert on_ranks(_reads_of_each_step, 1, gpu) == [sparse_layers * micro_batches + 1]
    assert_follows(history(gpu), train(config))


@pytest.fixture
def flash_packages(tmp_path, monkeypatch):
    """Stand-ins for both packages, under torch's real registry. Each can be made to misbehave."""
    (tmp_path / "flash_attn").mkdir()
    for module in ("flash_attn_interface", "flash_attn/__init__", "flash_attn/cute"):
        (tmp_path / f"{module}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    faults, right = {}, references.REFERENCES["_varlen_attn"]

    def attention(window_size, **arguments):
        fault = faults.get(torch_attention.current_flash_attention_impl())
        if fault == "refuses":
            raise RuntimeError("windowed attention not supported")
        return right(window_size=(-1, 0) if fault == "ignores windows" else window_size, **arguments)

    monkeypatch.setitem(compute.REFERENCES, "_varlen_attn", attention)
    for version in ("FA3", "FA4"):
        handle = SimpleNamespace(remove=lambda: None)
        monkeypatch.setitem(torch_attention._registry._FLASH_ATTENTION_IMPLS, version, lambda h=handle: h)
    yield faults
    torch_attention.restore_flash_attention_impl(False)


@pytest.mark.parametrize(
    ("major", "faults", "expected"),
    [
        (9, {}, "FA3"),
        (10, {}, "FA4"),
        (8, {}, None),
        (9, {"FA3": "refuses"}, "FA4"),
        (10, {"FA4": "ignores windows"}, None),
    ],
)
def test_the_newest_flash_attention_that_works_is_used(flash_packages, monkeypatch, major, faults, expected):
    flash_packages.update(faults)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (major, 0))
    flash_versions.activate_newest_flash.__wrapped__(CUDA, 32)
    assert torch_attention.current_flash_attention_impl() == expected


def test_a_flash_attention_that_the_user_chose_is_kept(flash_packages):
    torch_attention.activate_flash_attention_impl("FA4")
    flash_versions.activate_newest_flash.__wrapped__(CUDA, 32)
    assert torch_attention.current_flash_attention_impl() == "FA4"


@pytest.mark.parametrize(
    ("variables", "code", "expected"),
    [
        ({}, "", True),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, "", False),
        ({}, "torch._C._accelerator_setAllocatorSettings('expandable_segments:False');", False),
    ],
    ids=["default", "environment", "code"],
)
def test_segments_expand_unless_the_user_set_the_allocator(variables, code, expected):
    program = (
        f"import torch; {code} from meshwright.runtime.session import start_runtime;"
        "kept = torch.empty(1, device=start_runtime().device);"
        "print(torch.cuda.memory_snapshot()[0]['is_expandable'])"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables, text=True)
    assert output.split() == [str(expected)]
