import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import meshwright as mw
from meshwright.checkpoint.folders import list_checkpoints
from meshwright.own_loop import runtime as loop_runtime
from tests.support import stored_tensors
from tests.train import toys

CPU = mw.DistributedConfig(device="cpu", timeout_sec=120)
BLOCKS = ["blocks.0", "blocks.1", "blocks.2"]
# Each policy, with the replicas × shards that it gives on four ranks, and its units besides the root.
POLICIES = [
    ({}, (4,), BLOCKS),
    ({"strategy": "shard_grad_op", "recompute": "selective"}, (4,), BLOCKS),
    ({"strategy": "none", "wrap": "blocks.1"}, (4, 1), ["blocks.1"]),
    ({"strategy": "hybrid", "wrap": [nn.Sequential, "head"], "recompute": "full"}, (2, 2), [*BLOCKS, "head"]),
    (
        {"strategy": "full_shard", "wrap": 49, "cpu_offload": True},
        (4,),
        [f"{b}{s}" for b in BLOCKS for s in ("", ".1")],
    ),
    ({"param_dtype": torch.bfloat16, "recompute": "full"}, (4,), BLOCKS),
]


def _whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def _batch(rank=0, ranks=1):
    return torch.utils.data.default_collate(toys.samples(8)[rank::ranks])


def _one_step(runtime, policy):
    torch.manual_seed(runtime.rank)
    model, calls = toys.Net(), []
    model.blocks["1"][0].register_forward_pre_hook(lambda *_: calls.append(1))
    assert runtime.wrap_model(model, **policy) is model
    batch = _batch(runtime.rank, runtime.world_size)
    loss = toys.cross_entropy(model, batch)
    kept = not isinstance(model.blocks["1"][3].weight, DTensor)
    loss.backward()
    return {
        "norm": runtime.clip_grad_norm(model, 0.1),
        "gradients": {name: _whole(p.grad) for name, p in model.named_parameters()},
        "dtype": loss.dtype,
        "calls": len(calls),
        "kept": kept,
        "mesh": getattr(getattr(model.head.weight, "device_mesh", None), "shape", None),
        "units": [name for name, module in model.named_modules() if name and isinstance(module, FSDPModule)],
    }


def _every_policy():
    with pytest.MonkeyPatch.context() as patch, mw.setup_distributed(CPU) as runtime:
        patch.setenv("LOCAL_WORLD_SIZE", str(min(runtime.world_size, 2)))
        assert dist.is_initialized() == runtime.is_distributed
        return [_one_step(runtime, policy) for policy, _, _ in POLICIES]


@pytest.mark.parametrize("nproc", [1, 4])
def test_every_policy_gives_plain_torchs_clipped_gradients(nproc):
    results = toys.on_ranks(_every_policy, nproc)[-1]
    torch.manual_seed(0)
    toys.cross_entropy(model := toys.Net(), _batch()).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
    for (policy, mesh, units), found in zip(POLICIES, results, strict=True):
        tolerance = 0.05 if "param_dtype" in policy else 1e-5
        assert found["norm"] == pytest.approx(norm, rel=tolerance), policy
        for name, weight in model.named_parameters():
            assert (found["gradients"][name] - weight.grad).norm() <= tolerance * weight.grad.norm(), policy
        assert found["dtype"] == policy.get("param_dtype", torch.float32)
        assert found["calls"] == 1 + ("recompute" in policy)
        assert (found["mesh"], found["units"]) == ((mesh, units) if nproc > 1 else (None, []))
        if nproc > 1 and policy.get("strategy") != "none":
            assert found["kept"] == (policy.get("strategy") == "shard_grad_op")


def _loop(folder, steps, layout=CPU):
    with mw.setup_distributed(layout) as runtime:
        torch.manual_seed(0)
        model = runtime.wrap_model(toys.Net())
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        saved = runtime.load_checkpoint(folder, model, optimizer)
        if saved:
            scheduler.load_state_dict(saved["scheduler"])
        start, rows = saved["step"] if saved else 0, toys.samples()
        sampler = runtime.sampler(rows, 12, steps, start=start, shuffle=False)
        for step, batch in enumerate(torch.utils.data.DataLoader(rows, batch_sampler=sampler), start + 1):
            toys.cross_entropy(model, batch).backward()
            with torch.no_grad():  # It must leave no gathered weights behind.
                model(batch["x"])
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            runtime.save_checkpoint(
                folder, step, model, optimizer, state={"scheduler": scheduler.state_dict()}, keep=2
            )
        return {name: _whole(tensor) for name, tensor in model.state_dict().items()}


def _set_up_twice(folder):
    _loop(folder, 2, CPU.model_copy(update={"dp_replicate": 2}))
    assert not dist.is_initialized()
    return _loop(folder, 4)


def test_a_loop_resumes_in_other_layouts_and_past_a_damaged_checkpoint(tmp_path):
    _loop(tmp_path, 1)
    toys.on_ranks(_set_up_twice, 4, tmp_path)
    (tmp_path / "checkpoints/step-000004/rank-00001.safetensors").write_bytes(b"")
    weights = _loop(tmp_path, 5)

    torch.manual_seed(0)
    model, rows = toys.Net(), toys.samples() * 3
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
    for done in range(5):
        optimizer.param_groups[0]["lr"] = 0.01 * 0.7**done
        toys.cross_entropy(model, torch.utils.data.default_collate(rows[12 * done :][:12])).backward()
        optimizer.step()
        optimizer.zero_grad()
    toys.assert_same_weights(weights, model)
    assert [step for step, _ in list_checkpoints(tmp_path)] == [4, 5]


def test_a_trainer_borrows_the_runtime_and_its_checkpoint_loads_into_a_loop(tmp_path):
    with mw.setup_distributed(CPU) as runtime:
        config = {"run": {"dir": str(tmp_path)}, "train": {"steps": 2}}
        with toys.trainer(config, runtime=runtime) as trainer:
            trainer.fit()
            trained = trainer.state_dict()
        model = toys.Net()
        assert runtime.load_checkpoint(tmp_path, model) == {"step": 2}
        toys.assert_same_weights(trained, model)
        with pytest.raises(mw.InputError, match="holds no optimizer"):
            runtime.load_checkpoint(tmp_path, model, toys.sgd(model.parameters()))
        with pytest.raises(mw.InputError, match=r"another \[distributed\] section"):
            toys.trainer(toys.settings(tmp_path, distributed={"param_dtype": "bfloat16"}), runtime=runtime)


def test_mixed_precision_alone_computes_what_a_bfloat16_copy_does():
    torch.manual_seed(0)
    model = toys.Net()
    low, batch = copy.deepcopy(model).bfloat16(), _batch()
    with mw.setup_distributed(CPU) as runtime:
        runtime.wrap_model(model, param_dtype=torch.bfloat16, recompute="selective")
    toys.cross_entropy(model, batch).backward()
    toys.cross_entropy(low, batch | {"x": batch["x"].bfloat16()}).backward()
    for ours, theirs in zip(model.parameters(), low.parameters(), strict=True):
        assert ours.dtype == torch.float32
        assert torch.equal(ours.grad, theirs.grad.float())


def _tied_with_statistics(folder):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Tanh()) for _ in range(3)))
    model[2][0].weight = model[0][0].weight
    with mw.setup_distributed(CPU) as runtime:
        runtime.wrap_model(model, param_dtype=torch.bfloat16)
        toys.cross_entropy(model, _batch()).backward()  # The same rows on each rank, for the statistics.
        toys.sgd(model.parameters()).step()
        runtime.save_checkpoint(folder, 1, model)
    return stored_tensors(folder)


def test_ties_and_batch_norm_in_bfloat16_are_the_same_alone_and_sharded(tmp_path):
    alone = _tied_with_statistics(tmp_path / "alone")
    assert alone["model/0.1.running_mean"].any()
    assert "model/2.0.weight" not in alone
    torch.testing.assert_close(toys.on_ranks(_tied_with_statistics, 2, tmp_path / "two")[0], alone)


def _with_scalar():
    model = toys.Net()
    model.scale = nn.Parameter(torch.tensor(1.0))
    return model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.wrap_model(toys.Net(), strategy="zero3"), "strategy='zero3' is not one of"),
        (lambda r: r.wrap_model(toys.Net(), param_dtype="bf16"), "param_dtype='bf16' is not one of"),
        (lambda r: r.wrap_model(toys.Net(), wrap="blocs"), "did you mean 'blocks'"),
        (lambda r: r.wrap_model(toys.Net(), wrap=nn.Conv2d), "Conv2d"),
        (lambda r: r.wrap_model(nn.Linear(2, 2), recompute="full"), "finds none"),
        (lambda r: r.wrap_model(r.wrap_model(toys.Net())), "wrapped already"),
        (lambda r: r.wrap_model(toys.Net().to("meta")), "enter.weight is on the meta device"),
        (lambda r: r.wrap_model(_with_scalar()), "scalar parameter scale"),
        (lambda r: r.clip_grad_norm(toys.Net(), math.nan), "max_norm=nan"),
        (lambda r: r.sampler([], 4, 1), "empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused_also_alone(call, message):
    with mw.setup_distributed(CPU) as runtime, pytest.raises(mw.InputError, match=message):
        call(runtime)


def test_a_checkpoint_that_a_live_run_saves_during_the_read_is_left_alone(tmp_path, monkeypatch):
    model, read_state = torch.nn.Linear(2, 2), loop_runtime.read_state
    with mw.setup_distributed({"distributed": {"device": "cpu"}}) as runtime:
        runtime.save_checkpoint(tmp_path, 1, model)

        def read_while_saving(*arguments):
            runtime.save_checkpoint(tmp_path, 2, model)
            return read_state(*arguments)

        monkeypatch.setattr(loop_runtime, "read_state", read_while_saving)
        assert runtime.load_checkpoint(tmp_path, model)["step"] == 1
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "step-000001",
        "step-000002",
    ]


def test_an_optimizer_with_numbers_and_lists_in_its_state_resumes_exactly(tmp_path):
    def stepped(runtime, steps):
        torch.manual_seed(0)
        model = toys.Net()
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)
        runtime.load_checkpoint(tmp_path, model, optimizer)

        def closure():
            optimizer.zero_grad()
            (loss := toys.cross_entropy(model, _batch())).backward()
            return loss

        for _ in range(steps):
            optimizer.step(closure)
        return model, optimizer

    with mw.setup_distributed(CPU) as runtime:
        expected = stepped(runtime, 2)[0].state_dict()
        runtime.save_checkpoint(tmp_path, 1, *stepped(runtime, 1))
        torch.testing.assert_close(stepped(runtime, 1)[0].state_dict(), expected, rtol=0, atol=0)
    assert stored_tensors(tmp_path)["optimizer/enter.weight/n_iter:number"] >= 1
