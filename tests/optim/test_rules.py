import pytest
import torch

from meshwright.config import Config
from meshwright.config.job import ScheduleConfig
from meshwright.optim.norm import sum_of_squares
from meshwright.optim.optimizers import Optimizers
from meshwright.optim.rounding import round_stochastically
from meshwright.optim.schedules import rate_factor
from meshwright.runtime.session import start_runtime
from meshwright.runtime.shards import Shard
from tests.support import DENSE, SPARSE, assert_same_run, tiny_job


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 0.8, 0.6, 0.4, 0.2]),
        ("cosine", [0.5, 1, 0.882843, 0.6, 0.317157, 0.2]),
        ("wsd", [0.5, 1, 1, 1, 0.6, 0.2]),
    ],
)
def test_schedules_warm_up_and_end_at_the_floor(name, expected):
    own = {"constant": {}, "wsd": {"min_lr_ratio": 0.2, "decay_ratio": 1 / 3}}.get(
        name, {"min_lr_ratio": 0.2}
    )
    config = ScheduleConfig(name=name, warmup_steps=2, **own)
    assert [rate_factor(config, step, 6) for step in range(1, 7)] == pytest.approx(expected, abs=1e-6)


def test_the_norm_of_a_large_matrix_is_accurate():
    torch.manual_seed(0)
    tensors = [
        torch.randn(8192, 512) * torch.rand(8192, 1) ** 8,
        torch.randn(7),
        torch.randn(()),
        torch.randn(0, 3, 3),
    ]
    exact = sum(tensor.double().square().sum() for tensor in tensors)
    assert sum_of_squares(tensors, torch.device("cpu")).item() == pytest.approx(exact.item(), rel=2e-7)


def test_stochastic_rounding_is_right_on_average():
    for value in (1.001, -1.001):
        rounded = round_stochastically(torch.full((100_000,), value), torch.Generator().manual_seed(0))
        assert rounded.abs().unique().tolist() == [1, 1.0078125]
        assert rounded.double().mean().item() == pytest.approx(value, abs=3e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(48, 16), (16, 48), (3, 16, 24)])
def test_muon_equals_torchs_to_bfloat16_accuracy(shape, dtype):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = start.clone(), [matrix.clone() for matrix in start.view(-1, *shape[-2:])]
    config = Config().replace(
        optimizer={"name": "muon", "lr": 0.02}, distributed={"device": "cpu", "param_dtype": dtype}
    )
    reference = torch.optim.Muon(theirs, lr=0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    with start_runtime(config) as runtime:
        optimizers = Optimizers(
            [[Shard("w", shape, (0,) * len(shape), ours, trainable=True)]], config, runtime, 5
        )
        for _ in range(5):
            ours.grad = torch.randn(shape)
            for matrix, grad in zip(theirs, ours.grad.view(-1, *shape[-2:]), strict=True):
                matrix.grad = grad.clone()
            optimizers.step(torch.tensor(1.0), torch.tensor(True))
            reference.step()
    expected = torch.stack(theirs).view(shape)
    assert (ours - expected).norm() < 0.02 * (expected - start).norm()


@pytest.mark.parametrize(
    ("arch", "ranks", "layout"),
    [
        (DENSE, 3, {}),
        (DENSE, 4, {"tp": 2, "dp_replicate": 2}),
        (DENSE, 4, {"pp": 2, "pp_schedule": "zbv"}),
        (SPARSE, 4, {"ep": 2}),
        (SPARSE, 5, {}),
    ],
    ids=["dp_shard", "tp", "pp", "ep", "rows-of-experts"],
)
def test_muon_is_the_same_run_in_every_layout(arch, ranks, layout):
    assert_same_run(tiny_job(arch=arch, optimizer={"name": "muon", "lr": 0.01}, distributed=layout), ranks, 5)


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [({}, torch.float32), ({"name": "muon"}, torch.float32), ({"fp32_main_params": False}, torch.bfloat16)],
    ids=["adamw", "muon", "rounding"],
)
def test_a_step_that_the_device_skips_leaves_no_trace(settings, dtype):
    config = Config().replace(optimizer=settings | {"lr": 0.02}, distributed={"device": "cpu"})
    start, *gradients = torch.randn(3, 8, 4, generator=torch.Generator().manual_seed(0)).to(dtype)

    def after(gradients):
        weight = start.clone()
        with start_runtime(config) as runtime:
            optimizers = Optimizers(
                [[Shard("w", (8, 4), (0, 0), weight, trainable=True)]], config, runtime, 5
            )
            assert optimizers.skip_on_device
            for gradient in gradients:
                weight.grad, applies = gradient.clone(), gradient.isfinite().all()
                optimizers.step(torch.where(applies, 0.5, torch.nan), applies)
                if not applies:
                    optimizers.forget_step()
        return [weight, *(value for _, _, value in optimizers.state())]

    bad = torch.full_like(start, torch.nan)
    torch.testing.assert_close(
        after([bad, gradients[0], bad, gradients[1]]), after(gradients), rtol=0, atol=0
    )
