"""Skipping steps, rolling back, and branches that continue."""

import os
import signal

import pytest
import torch

from meshwright import LanguageTask
from meshwright.checkpoint.folders import checkpoint_folder
from meshwright.errors import InputError, RunError
from meshwright.launch.local import launch
from meshwright.observe.callbacks import Callback
from meshwright.observe.events import read_events
from meshwright.observe.history import read_history
from meshwright.tools.report.runs import read_runs
from meshwright.train.trainer import Trainer
from tests.support import curve, stored_tensors, tiny_job, train, uneven_rows, write_rows
from tests.train.steering import GARBAGE, counting_job, skipped

COURSES = {"skip_spikes": (6, [*GARBAGE]), "rollback": (1, [GARBAGE[0] - 1, *GARBAGE])}


def test_a_listed_step_takes_its_batch_and_changes_nothing(tmp_path):
    config = tiny_job(tmp_path / "run", train={"skip_steps": [3], "stop_at": 4}, checkpoint={"every": 1})
    lines, plain = train(config), train(tiny_job(tmp_path / "plain", train={"stop_at": 4}))
    assert skipped(lines) == [3] and curve(lines[:3]) == curve(plain[:3])
    assert curve(lines, "tokens") == curve(plain, "tokens") and lines[3]["loss"] != plain[3]["loss"]
    states = [stored_tensors(checkpoint_folder(tmp_path / "run", step)) for step in (2, 3)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    with pytest.raises(InputError, match=r"skip_steps has step 2, which .* has taken"):
        train(config.replace(train={"skip_steps": [2, 3]}))


def test_on_clean_data_neither_setting_changes_the_run(tmp_path):
    guarded = train(counting_job(tmp_path / "guarded", train={"skip_spikes": 6, "rollback": 2}))
    assert curve(guarded) == curve(train(counting_job(tmp_path / "plain")))


class Kill(Callback):
    def __init__(self, step, visit):
        self.step, self.visits = step, visit

    def on_step(self, trainer, metrics):
        self.visits -= trainer.step == self.step
        if not self.visits:
            os.kill(os.getpid(), signal.SIGKILL)


def fit_until_killed(config, step, visit):
    Trainer(config, callbacks=[Kill(step, visit)]).fit()


@pytest.mark.parametrize("key", COURSES)
def test_garbage_is_passed_over_alike_across_kills_and_layouts(tmp_path, key):
    value, expected = COURSES[key]
    listed = train(counting_job(tmp_path / "listed", True, train={"skip_steps": expected}))
    config = counting_job(tmp_path, True, train={key: value})
    with pytest.raises(RunError, match="SIGKILL"):  # With a rollback, that is after going back.
        launch(fit_until_killed, 2, config.replace(distributed={"tp": 2}), 43, 1 + (key == "rollback"))
    train(config.replace(train={"stop_at": 43}))
    train(config.replace(train={"stop_at": 47}, distributed={"pp": 2}), 2)
    lines = train(config)
    assert skipped(lines) == expected and curve(lines, "step") == curve(listed, "step")
    assert curve(lines, "loss") == pytest.approx(curve(listed, "loss"), rel=1e-3)
    decided = [event.step for event in read_events(tmp_path / "run") if event.kind in ("skip", "rollback")]
    assert decided == (expected if key == "skip_spikes" else [40, 46, 47, 48])
    marks = [mark.kind for mark in read_runs([tmp_path / "run"])[0].marks]
    assert (marks.count("skipped step"), marks.count("rollback")) == (len(expected), key == "rollback")


class Overflows(LanguageTask):
    def __init__(self, steps):
        self.steps = steps

    def loss(self, outputs, batch, context):
        factor = torch.inf if context.step in self.steps and context.mode == "train" else 1
        return super().loss(outputs | {"loss_sum": outputs["loss_sum"] * factor}, batch, context)


def test_gradients_that_stay_infinite_roll_back_a_bounded_number_of_times(tmp_path):
    config = tiny_job(tmp_path / "run", train={"steps": 30, "rollback": 2})
    Trainer(config, task=Overflows(range(4, 12))).fit()
    assert skipped(read_history(tmp_path / "run")) == [*range(3, 12)]
    with pytest.raises(RunError, match=r"has used its train.rollback=2"):
        Trainer(config.replace(run={"dir": str(tmp_path / "hopeless")}), task=Overflows(range(4, 31))).fit()


def fork_of(config, step, folder):
    parent = str(checkpoint_folder(folder.parent / "parent", step))
    return config.replace(
        run={"dir": str(folder)}, checkpoint={"branch_from": parent, "branch_mode": "continue"}
    )


@pytest.mark.parametrize("task", ["language", "dpo"])
def test_a_branch_that_continues_equals_its_parent_in_another_layout(tmp_path, task):
    config = tiny_job(tmp_path / "parent", checkpoint={"milestones": [4]})
    if task == "dpo":  # Its reference is the weights that the parent began with.
        pairs = [{"prompt": f"{n} + 1 =", "chosen": f" {n + 1}", "rejected": f" {n}"} for n in range(30)]
        data = {"train": write_rows(tmp_path / "pairs.jsonl", pairs), "eval": None}
        config = config.replace(task={"name": task}, data=data)
    parent, fork = train(config), fork_of(config, 4, tmp_path / "fork")
    train(fork.replace(train={"stop_at": 7}, distributed={"pp": 2}), 2)
    keys = "step", "tokens", "lr", "loss", "grad_norm"
    assert curve(train(fork), *keys) == pytest.approx(curve(parent[4:], *keys), rel=1e-4)


@pytest.mark.parametrize("key", COURSES)
def test_a_fork_can_turn_a_guard_on_just_before_a_spike(tmp_path, key):
    config = counting_job(tmp_path, True, run={"dir": str(tmp_path / "parent")}, train={"stop_at": 40})
    train(config)
    fork = fork_of(config, 40, tmp_path / "fork").replace(train={key: COURSES[key][0], "stop_at": 50})
    assert skipped(train(fork)) == [*GARBAGE]


def test_a_finished_wsd_run_says_how_to_extend_it_and_that_is_the_longer_run(tmp_path):
    config = tiny_job(tmp_path / "parent", schedule={"name": "wsd"})
    train(config)
    longer = config.replace(train={"steps": 15})
    with pytest.raises(InputError, match=r"branch_mode=continue checkpoint.branch_from=\S*step-000008"):
        train(longer)
    direct = train(longer.replace(run={"dir": str(tmp_path / "direct")}))
    assert curve(train(fork_of(longer, 8, tmp_path / "fork"))) == curve(direct[8:])


def test_a_fork_keeps_its_parents_warm_up_and_says_if_its_rate_jumps(tmp_path):
    config = tiny_job(tmp_path / "parent", schedule={"name": "wsd", "warmup_steps": None})
    peak = train(config)[7]["lr"]
    longer = fork_of(config, 8, tmp_path / "longer").replace(train={"steps": 400, "stop_at": 9})
    train(longer)
    assert curve(train(longer.replace(train={"stop_at": 10})), "lr") == [peak, peak]
    assert "The rate jumps" not in (tmp_path / "longer/logs/rank-0.log").read_text()
    train(fork_of(config, 8, tmp_path / "steep").replace(schedule={"decay_ratio": 0.5}))
    assert "The rate jumps: at step 8 it was 1 " in (tmp_path / "steep/logs/rank-0.log").read_text()


def test_a_fork_that_would_lose_its_place_or_be_ignored_is_refused(tmp_path):
    files = [write_rows(tmp_path / f"{seed}.jsonl", uneven_rows(60, seed=seed)) for seed in (1, 2)]
    length = {"steps": None, "epochs": 1, "global_batch_size": 4, "stop_at": 4}
    train(config := tiny_job(tmp_path / "parent", data={"train": files}, train=length))
    fork = fork_of(config, 4, tmp_path / "fork").replace(train={"stop_at": 5})
    train(fork.replace(run={"dir": str(tmp_path / "restarted")}, checkpoint={"branch_mode": "restart"}))
    for sections, message in [
        ({"data": {"train": files[1]}}, "had another place in the list"),
        ({"train": {"global_batch_size": 2}}, "has taken 16 samples, but .* count 8"),
        ({"run": {"dir": config.run.dir}, "checkpoint": {"allow_changes": True}}, "save into its parent"),
        ({"run": {"dir": str(tmp_path / "restarted")}}, "began with checkpoint.branch_mode=restart"),
    ]:
        with pytest.raises(InputError, match=message):
            train(fork.replace(**sections))


def test_a_rollback_crosses_a_change_and_a_phase_and_is_an_event_at_once(tmp_path):
    phases = [{"step": 9, "global_batch_size": 3}]
    config = tiny_job(tmp_path, train={"steps": 13, "rollback": 1, "phases": phases}, checkpoint={"keep": 9})
    changed, task = config.replace(optimizer={"lr": 0.002}), Overflows(range(7, 12))
    Trainer(config.replace(train={"stop_at": 3}), task=task).fit()
    Trainer(changed.replace(train={"stop_at": 6}, checkpoint={"allow_changes": True}), task=task).fit()
    assert Trainer(changed, task=task).fit().status == "finished"
    assert skipped(read_history(tmp_path)) == [*range(6, 12)]
    notices = [(event.step, event.text) for event in read_events(tmp_path) if event.kind == "notice"]
    assert notices == [(3, "went back here, since steps 6 to 11 went wrong")]


def test_a_short_last_batch_is_no_spike(tmp_path):
    rows = [{"input_ids": [1, 2, 3, 4]}] * 80 + [{"input_ids": [9, 200, 31, 77]}]
    data = {"train": write_rows(tmp_path / "rows.jsonl", rows), "shuffle": False, "pack": False}
    length = {"steps": None, "epochs": 1, "global_batch_size": 4, "skip_spikes": 1}
    lines = train(tiny_job(tmp_path / "run", data=data, train=length, optimizer={"lr": 0.03}))
    assert lines[-1]["loss"] > 2 * lines[-2]["loss"] and 21 not in skipped(lines)
