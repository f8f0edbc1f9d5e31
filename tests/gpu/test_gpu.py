"""What only a GPU can show. `make test-gpu` runs these on one GPU or many."""

import pytest
import torch

from meshwright.kernels.attention import flash_attention
from meshwright.runtime.session import start_runtime
from meshwright.train.assemble import fill_model
from meshwright.train.job import Job
from meshwright.train.resolve import resolve
from tests.reference import attention_case, plain_attention
from tests.support import DENSE, SPARSE, assert_same_run, curve, tiny_job, train

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="There is no GPU.")
ALIGNED = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 4}
ARCHS = {"dense": DENSE | ALIGNED, "sparse": SPARSE | ALIGNED | {"moe_intermediate_size": 32}}
CUDA = {"device": "cuda"}


@pytest.mark.parametrize("window", [None, 3])
def test_flash_attention_keeps_to_its_spans(window):
    inputs, spans = attention_case(torch.bfloat16, "cuda")
    outputs = (
        flash_attention(*inputs, spans, window).float(),
        plain_attention(*(t.float() for t in inputs), spans, window),
    )
    upstream = torch.randn_like(outputs[0])
    torch.testing.assert_close(
        *((out, *torch.autograd.grad(out, inputs, upstream)) for out in outputs), rtol=0.05, atol=0.05
    )


@pytest.mark.parametrize(
    ("arch", "sections"),
    [
        ("dense", {}),
        ("sparse", {}),
        ("dense", {"train": {"float8": "tensorwise", "recompute": "selective"}}),
        ("dense", {"train": {"compile": False}, "optimizer": {"name": "muon"}}),
        ("dense", {"train": {"compile": False}, "optimizer": {"fp32_main_params": False}}),
    ],
    ids=str,
)
def test_the_gpu_path_follows_float32_on_cpu(tmp_path, arch, sections):
    config = tiny_job(tmp_path / "cpu", ARCHS[arch], **sections)
    expected = train(config.replace(train={"float8": None, "compile": False}))
    found = train(config.replace(run={"dir": str(tmp_path / "gpu")}, distributed=CUDA))
    assert curve(found, "loss") == pytest.approx(curve(expected, "loss"), rel=2e-2)


@pytest.mark.parametrize("arch", ARCHS)
def test_forward_and_backward_never_make_the_host_wait(arch):
    config = tiny_job(arch=ARCHS[arch], distributed=CUDA, train={"compile": False})
    with start_runtime(config) as runtime:
        job = Job(resolve(config, 1), runtime)
        fill_model(job.model, 0, runtime)
        torch.cuda.set_sync_debug_mode("error")
        try:
            outcome = job.passes.run(next(job.batches(1)), 1, "train", job.metrics)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert outcome.sums.isfinite().all()


@pytest.mark.skipif(GPUS < 2, reason="Needs two GPUs.")
@pytest.mark.parametrize(
    "layout", [{}, {"tp": 2}, {"cp": 2}, {"ep": 2}, {"pp": 2}, {"pp": 2, "pp_schedule": "zbv"}], ids=str
)
def test_layouts_over_nccl_are_the_same_run(layout):
    assert_same_run(tiny_job(arch=ARCHS["sparse"], distributed=CUDA | layout), 4 if GPUS >= 4 else 2)
