from pathlib import Path

import pytest
import torch

from meshwright import InputError, LanguageTask, Trainer, setup_distributed
from meshwright.checkpoint.store import find_checkpoint
from meshwright.launch.local import launch
from tests.checkpoint.test_store import rewrite_manifest
from tests.released import jobs
from tests.support import curve, run_command, tiny_job, train
from tests.train import toys

SHORT = {"steps": 2}


def test_frozen_weights_that_were_not_saved_are_never_drawn_from_another_seed(tmp_path):
    parent = tiny_job(tmp_path / "a", model={"freeze": ["embed_tokens"], "save_frozen": False}, train=SHORT)
    train(parent)
    branch = parent.replace(run={"dir": str(tmp_path / "b")}, checkpoint={"branch_from": parent.run.dir})
    with pytest.raises(InputError, match=r"train\.seed=1 would draw other values for model\.embed_tokens"):
        train(branch.replace(train={"seed": 1}))
    assert len(train(branch)) == 2


def test_a_branch_to_another_optimizer_starts_that_one_afresh(tmp_path):
    train(tiny_job(tmp_path / "a", optimizer={"name": "muon"}, train=SHORT))
    runs = [
        train(
            tiny_job(
                tmp_path / str(take),
                train=SHORT,
                checkpoint={"branch_from": str(tmp_path / "a"), "branch_optimizer": take},
            )
        )
        for take in (True, False)
    ]
    assert curve(runs[0]) == curve(runs[1])


class WithReference(LanguageTask):
    def reference(self, outputs, batch, context):
        return outputs["loss_sum"]


def test_a_resume_refuses_a_reference_model_that_has_moved_on(tmp_path):
    parent = tiny_job(tmp_path / "a", train=SHORT)
    train(parent.replace(train={"stop_at": 1}))
    branch = tiny_job(tmp_path / "b", optimizer={"name": "muon"}, checkpoint={"branch_from": parent.run.dir})
    for stop in (1, 2):
        assert Trainer(branch.replace(train={"stop_at": stop}), task=WithReference()).fit().step == stop
    train(parent)
    with pytest.raises(InputError, match="the reference model"):
        Trainer(branch, task=WithReference()).fit()


def test_a_muon_run_generates_and_a_bad_device_is_named(tmp_path):
    train(tiny_job(tmp_path, optimizer={"name": "muon"}, train=SHORT, data={"tokenizer": "bytes"}))
    assert run_command("generate", tmp_path, "--prompt", "a", "--max-tokens", 2)[0] == 0
    status, output = run_command("generate", tmp_path, "--device", "cuda:0")
    assert (status, "distributed.device='cuda:0'" in output) == (2, True)


def branch_from_loop(folder, origin, name):
    """The weights after three steps on the toy samples."""
    config = toys.settings(
        folder,
        checkpoint={"branch_from": str(origin)},
        optimizer={"name": name, "lr": 0.05, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0},
    )
    with toys.trainer(config, model=jobs.small_model, optimizer=None) as trainer:
        trainer.fit()
        return trainer.state_dict()


@pytest.mark.parametrize("is_released", [True, False])
def test_a_branch_from_a_hand_written_loop_goes_on_as_its_adamw_would(tmp_path, is_released):
    origin = Path(jobs.__file__).parent / "0.1.0/runs/own-loop" if is_released else tmp_path / "loop"
    if not is_released:
        jobs.own_loop(origin, jobs.SAVED)
    model, (inputs, labels) = jobs.small_model(), jobs.points()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    with setup_distributed({"distributed": {"device": "cpu"}}) as runtime:
        for rows in runtime.sampler(inputs, 8, jobs.SAVED):
            toys.cross_entropy(model, {"x": inputs[rows], "y": labels[rows]}).backward()
            optimizer.step()
            optimizer.zero_grad()
    optimizer.param_groups[0]["weight_decay"] = 0
    toys.plain_steps(model, optimizer=optimizer)
    toys.assert_same_weights(branch_from_loop(tmp_path / "branch", origin, "adamw"), model)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_branch_from_a_loop_with_another_optimizer_takes_only_the_weights(tmp_path, caplog, name):
    model = jobs.small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)  # Its key is also Muon's.
    toys.plain_steps(model, optimizer=optimizer)
    with setup_distributed({"distributed": {"device": "cpu"}}) as runtime:
        runtime.save_checkpoint(tmp_path / "with", 3, model, optimizer)
        runtime.save_checkpoint(tmp_path / "without", 3, model)
    found = branch_from_loop(tmp_path / "a", tmp_path / "with", name)
    assert "starts afresh" in caplog.text
    torch.testing.assert_close(found, branch_from_loop(tmp_path / "b", tmp_path / "without", name))


def test_a_state_that_makes_no_sense_is_refused_with_the_reason(tmp_path):
    config = toys.settings(tmp_path)
    toys.trainer(config.replace(train={"stop_at": 1})).fit()
    folder = tmp_path / "checkpoints/step-000001"
    manifest = (folder / "manifest.json").read_bytes()
    for change, message in [
        (lambda state: state.clear(), "step: Field required"),
        (lambda state: state.pop("tokens"), "tokens: Field required"),
        (lambda state: state.update(position=["a"]), "position.0: Input should be a valid integer"),
        (lambda state: state["config"].pop("optimizer"), "lacks optimizer.name"),
        (lambda state: state.update(packed={"set": []}), "packed values are malformed"),
        (lambda state: state.update(packed={"dict": []}), "task: Field required"),
        (lambda state: state.update(loop={"dict": []}), "state: Field required"),
    ]:
        rewrite_manifest(folder, lambda body, change=change: change(body["state"]))
        with pytest.raises(InputError, match=message):
            toys.trainer(config.replace(checkpoint={"allow_changes": True})).fit()
        (folder / "manifest.json").write_bytes(manifest)


def open_each_ranks_own(folder):
    with setup_distributed() as runtime:
        find_checkpoint(folder / f"seed {runtime.rank}", runtime)


def test_ranks_that_find_other_checkpoints_do_not_splice_them(tmp_path):
    for seed in (0, 1):
        train(tiny_job(tmp_path / f"seed {seed}", train={"seed": seed, "steps": 1}))
    with pytest.raises(InputError, match="the checkpoint's checksum"):
        launch(open_each_ranks_own, 2, tmp_path)
