import pytest

from meshwright import InputError, LanguageTask, Trainer
from tests.support import curve, run_command, tiny_job, train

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
