"""What only a GPU can show. `make test-gpu` runs these on one GPU or many."""

from dataclasses import replace

import pytest
import torch

from meshwright.job.fill import fill_model
from meshwright.job.resolve import resolve
from meshwright.kernels.attention import flash_attention
from meshwright.kernels.choose import choose_kernels
from meshwright.kernels.sinks import FLASH_PASSES
from meshwright.parallel.loss import OutputLayer, cross_entropy_loss, summed_loss
from meshwright.runtime.mesh import Axis
from meshwright.runtime.session import start_runtime
from meshwright.step.engine import Engine
from tests.reference import attention_case, plain_attention
from tests.support import DENSE, SPARSE, assert_same_run, curve, tiny_job, train

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="There is no GPU.")
ALIGNED = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 4}
ARCHS = {"dense": DENSE | ALIGNED, "sparse": SPARSE | ALIGNED | {"moe_intermediate_size": 32}}
CUDA = {"device": "cuda"}


@pytest.mark.parametrize("window", [None, 3])
def test_flash_attention_takes_sinks(window):
    inputs, spans = attention_case(torch.bfloat16, "cuda")
    sinks = torch.randn(4, device="cuda", requires_grad=True)
    outputs = (
        FLASH_PASSES(*inputs, spans, window, sinks).float(),
        plain_attention(*(t.float() for t in inputs), spans, window, sinks=sinks),
    )
    upstream = torch.randn_like(outputs[0])
    torch.testing.assert_close(
        *((out, *torch.autograd.grad(out, [*inputs, sinks], upstream)) for out in outputs),
        rtol=0.05,
        atol=0.05,
    )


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
def test_the_host_never_waits_before_the_update_is_queued(arch):
    if arch == "sparse" and choose_kernels(torch.device("cuda", 0), torch.bfloat16).grouped.loops:
        pytest.skip("This GPU loops over the experts, and reads their sizes.")
    config = tiny_job(arch=ARCHS[arch], distributed=CUDA, train={"compile": False})
    with start_runtime(config) as runtime:
        job = Engine(resolve(config, 1), runtime)
        fill_model(job.model, 0, runtime)
        torch.cuda.set_sync_debug_mode("error")
        try:
            job.update(totals := job.compute_gradients(next(job.batches(1))))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert totals.on_host.is_applied


@pytest.mark.skipif(GPUS < 2, reason="Needs two GPUs.")
@pytest.mark.parametrize(
    "layout", [{}, {"tp": 2}, {"cp": 2}, {"ep": 2}, {"pp": 2}, {"pp": 2, "pp_schedule": "zbv"}], ids=str
)
def test_layouts_over_nccl_are_the_same_run(layout):
    assert_same_run(tiny_job(arch=ARCHS["sparse"], distributed=CUDA | layout), 4 if GPUS >= 4 else 2)


@pytest.mark.parametrize("counts", [[162, 0, 2577, 0, 83], [0] * 5])
def test_grouped_products_give_an_expert_without_tokens_a_gradient_of_zero(counts):
    torch.manual_seed(0)
    device = torch.device("cuda", 0)
    grouped = choose_kernels(device, torch.bfloat16).grouped
    exact = [
        torch.randn(shape).bfloat16().float().requires_grad_() for shape in ((sum(counts), 256), (5, 96, 256))
    ]
    x, weights = (tensor.detach().to(device, torch.bfloat16).requires_grad_() for tensor in exact)
    torch.full_like(weights, torch.nan)  # The gradient will get this memory.
    found = grouped(x, weights, grouped.ends_of(torch.tensor(counts, device=device), device))
    expected = torch.cat(
        [rows @ weight.T for rows, weight in zip(exact[0].split(counts), exact[1], strict=True)]
    )
    upstream = torch.randn_like(expected).bfloat16()
    found, expected = (
        (out, *torch.autograd.grad(out, inputs, upstream.to(out)))
        for out, inputs in ((found, (x, weights)), (expected, exact))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.cpu().float() - theirs).norm() <= 0.01 * theirs.norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_the_chunked_loss_follows_plain_cross_entropy(compiled):
    torch.manual_seed(0)
    device, targets = torch.device("cuda", 0), torch.randint(1000, (300,))
    kernels = replace(choose_kernels(device, torch.bfloat16, compiled), loss_chunk=128)
    exact = [(0.3 * torch.randn(rows, 64)).bfloat16().float().requires_grad_() for rows in (300, 1000)]
    rounded = [tensor.detach().to(device, torch.bfloat16).requires_grad_() for tensor in exact]
    loss = cross_entropy_loss(targets.to(device), kernels, Axis())
    found = summed_loss(rounded[0], OutputLayer(rounded[1]), loss, kernels, Axis())
    expected = torch.nn.functional.cross_entropy(exact[0] @ exact[1].T, targets, reduction="sum")
    assert found.item() == pytest.approx(expected.item(), rel=1e-3)
    for ours, theirs in zip(
        torch.autograd.grad(found, rounded), torch.autograd.grad(expected, exact), strict=True
    ):
        assert (ours.cpu().float() - theirs).norm() < 0.01 * theirs.norm()
