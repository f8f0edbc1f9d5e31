"""`replay`, `status` and `export --average`, which read a run and leave it as it is."""

import re

import pytest
import torch
from safetensors.torch import load_file

from meshwright.checkpoint.folders import checkpoint_folder
from meshwright.launch.local import launch
from meshwright.observe.callbacks import Callback
from meshwright.parallel.parameters import gradient_of
from meshwright.train.trainer import Trainer
from tests.support import run_command, tiny_job, train, write_rows
from tests.train.steering import GARBAGE, ROWS, counting_job, garbage_lines


def lines_named(output):
    return [int(number) for number in re.findall(r"\.jsonl, line (\d+)", output)]


@pytest.fixture(scope="module")
def spiked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spiked")
    train(counting_job(folder, True, train={"rollback": 1}, checkpoint={"keep": 9}))
    return folder / "run"


def test_a_replay_in_another_layout_names_the_garbage_first_and_changes_nothing(spiked):
    before = {path: path.stat().st_mtime_ns for path in spiked.rglob("*")}
    status, output = run_command("replay", spiked, "--step", GARBAGE[1], "--nproc", 4, "distributed.tp=2")
    assert status == 0 and "The replay agrees" in output and "embed_tokens" in output, output
    named = lines_named(output)
    assert len(named) == ROWS and sorted(named[:2]) == garbage_lines(GARBAGE[1]), output
    assert before == {path: path.stat().st_mtime_ns for path in spiked.rglob("*")}


@pytest.mark.parametrize("step", [1, 12, 13, 52])
def test_any_step_can_be_replayed_or_listed(spiked, step):
    for flags in ([], ["--data-only"]):
        status, output = run_command("replay", spiked, "--step", step, *flags)
        assert (status, sorted(lines_named(output))) == (0, [*range(step * ROWS - 3, step * ROWS + 1)]), (
            output
        )


def test_a_replay_of_another_job_or_of_no_step_is_refused(spiked):
    for arguments, message in [
        ((5, "optimizer.lr=1"), "differ: optimizer.lr"),
        ((5, "--data-only", "train.seed=5"), "differ: train.seed"),
        ((5, "train.skip_steps=[4]"), "skip_steps would have no effect"),
        ((99,), "not logged a step 99"),
    ]:
        status, output = run_command("replay", spiked, "--step", *arguments)
        assert status == 2 and message in output, output


@pytest.mark.parametrize("change", [{"train": {"global_batch_size": 3}}, {"optimizer": {"lr": 0.1}}])
def test_a_replay_does_not_cross_a_change_of_the_job(tmp_path, change):
    config = tiny_job(tmp_path, train={"stop_at": 2}, checkpoint={"keep": 1, "allow_changes": True})
    train(config)
    train(config.replace(train={"stop_at": 4}).replace(**change))
    for flags in ([], ["--data-only"]):
        status, output = run_command("replay", tmp_path, "--step", 3, *flags)
        assert status == 2 and "The job changed between steps 0 and 4" in output, output


def test_a_branch_is_replayed_from_where_it_began(tmp_path):
    train(parent := tiny_job(tmp_path / "parent", train={"stop_at": 2}))
    train(parent.replace(run={"dir": str(tmp_path / "branch")}, checkpoint={"branch_from": parent.run.dir}))
    train(parent.replace(train={"stop_at": 4}))
    assert "The replay agrees" in run_command("replay", tmp_path / "branch", "--step", 1)[1]


def test_pairs_are_shown_with_both_answers(tmp_path):
    pairs = [{"prompt": f"{n} + 1 =", "chosen": f" {n + 1}", "rejected": " \x1b[2J"} for n in range(30)]
    data = {"train": write_rows(tmp_path / "pairs.jsonl", pairs), "eval": None, "shuffle": False}
    train(tiny_job(tmp_path / "run", task={"name": "dpo"}, data=data, train={"steps": 2}))
    status, output = run_command("replay", tmp_path / "run", "--step", 2)
    assert status == 0 and sorted(lines_named(output)) == [*range(8, 15)], output
    assert "7 + 1 = 8" in output and "\x1b" not in output


def fit_on_faulty_hardware(config):
    class Corrupt(Callback):
        def on_start(self, trainer):
            weights = trainer._engine.model.weights
            collect = weights.collect_gradients

            def corrupted():
                collect()
                if (trainer.runtime.rank, trainer.step + 1) == (1, 5):
                    gradient_of(weights.trainable[0])[3] += 30

            weights.collect_gradients = corrupted

    Trainer(config, callbacks=[Corrupt()]).fit()


def test_only_the_step_with_a_corrupted_gradient_exits_1(tmp_path):
    launch(fit_on_faulty_hardware, 2, tiny_job(tmp_path, checkpoint={"every": 3}, train={"steps": 8}))
    outcomes = {step: run_command("replay", tmp_path, "--step", step) for step in range(3, 9)}
    assert [step for step, (status, _) in outcomes.items() if status] == [5], outcomes
    assert outcomes[5][0] == 1 and "already differs at step 5" in outcomes[6][1]
    assert all("The replay agrees" in outcomes[step][1] for step in (3, 4, 7, 8))


def test_status_tells_a_live_run_from_a_stopped_and_a_finished_one(tmp_path, spiked):
    seen = []

    class Look(Callback):
        def on_step(self, trainer, metrics):
            seen.append(run_command("status", tmp_path)[1])

    Trainer(tiny_job(tmp_path, train={"stop_at": 2}), callbacks=[Look()]).fit()
    assert re.search(r"state +running.*step +2 of 10.*tokens/s.*time left.*checkpoint +none", seen[1], re.S)
    assert re.search(r"not running.*checkpoint +step 2", run_command("status", tmp_path)[1], re.S)
    assert re.search(r"finished.*held out.*rolled back to pass over", run_command("status", spiked)[1], re.S)
    assert run_command("status", tmp_path / "logs")[0] == 2


def test_status_knows_a_run_that_patience_has_finished(tmp_path):
    train(tiny_job(tmp_path, optimizer={"lr": 0}, train={"eval_every": 1, "patience": 1}))
    output = run_command("status", tmp_path)[1]
    assert re.search(r"state +finished.*step +2 of 10.*held out", output, re.S) and "time left" not in output


def test_an_average_is_the_mean_of_the_newest_checkpoints(spiked, tmp_path):
    def exported(path, *flags):
        out = tmp_path / path.name
        assert run_command("export", path, out, *flags)[0] == 0
        return load_file(out / "model.safetensors")

    each = [exported(checkpoint_folder(spiked, step)) for step in (60, 70)]
    mean = {name: (each[0][name] + each[1][name]) / 2 for name in each[0]}
    torch.testing.assert_close(exported(spiked, "--average", 2), mean)
    status, output = run_command("export", spiked, tmp_path / "too many", "--average", 99)
    assert status == 2 and "checkpoints that are kept" in output
