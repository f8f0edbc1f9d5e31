import json
import subprocess
import sys

import pytest

import meshwright as mw
from meshwright.observe.history import read_history
from tests.train import toys


@pytest.fixture(autouse=True)
def _local_stores_only(tmp_path, monkeypatch):
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (folders | quiet | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}).items():
        monkeypatch.setenv(name, value)


class Crash(mw.Callback):
    def on_step(self, trainer, metrics):
        if trainer.step == 3:
            raise ZeroDivisionError


def _crash_and_resume(folder, log, trackers=()):
    """Step 3 is logged, lost, and taken again from the checkpoint of step 2. Returns each step's loss."""
    log = log | {"hyperparameters": {"idea": "smaller"}}
    config = toys.settings(folder, log=log, train={"steps": 4}, checkpoint={"every": 2})
    with (
        pytest.raises(ZeroDivisionError),
        toys.trainer(config, trackers=trackers, callbacks=[Crash]) as first,
    ):
        first.fit()
    with toys.trainer(config.replace(train={"micro_batch_size": 3}), trackers=trackers) as second:
        second.fit()
    return pytest.approx({line["step"]: line["loss"] for line in read_history(folder)}, rel=1e-5)


def test_tensorboard_shows_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = _crash_and_resume(tmp_path, {"trackers": ["tensorboard"]})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4]
    assert {event.step: event.value for event in events.Scalars("loss")} == losses
    assert (
        b'"idea": "smaller"' in events.Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0]
    )


def test_mlflow_continues_one_run(tmp_path):
    import mlflow

    losses = _crash_and_resume(tmp_path, {"trackers": ["mlflow"], "project": "toys", "name": "first"})
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("toys").experiment_id])
    assert {
        metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, "loss")
    } == losses
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert (run.data.params["idea"], run.data.params["train.micro_batch_size"]) == ("smaller", "2")
    assert run.data.tags["train.micro_batch_size"] == "3"


def test_wandb_continues_one_run(tmp_path):
    import wandb

    def ask(*arguments):
        return json.loads(
            subprocess.check_output([sys.executable, "-m", "wandb", "leet", *map(str, arguments)])
        )

    try:
        losses = _crash_and_resume(tmp_path, {"trackers": ["wandb"], "project": "toys"})
    finally:
        wandb.teardown()
    first, second = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    found = [ask("history", path, "--keys", "loss") for path in (first, second)]
    assert {row["_step"]: row["loss"] for part in found for row in part["rows"]} == losses


class Notebook(mw.Tracker):
    def __init__(self):
        self.calls, self.losses = [], {}

    def start(self, config, hyperparameters, step):
        self.calls.append(("start", step, hyperparameters["idea"], hyperparameters["train.steps"]))

    def log(self, step, metrics):
        self.losses[step] = metrics["loss"]

    def close(self, failed):
        self.calls.append(("close", failed))

    def state_dict(self):
        return {"lines": len(self.losses)}

    def load_state_dict(self, state):
        self.calls.append(state)


class Broken(mw.Tracker):
    def __init__(self, method):
        setattr(self, method, lambda *_: 1 / 0)


def test_an_own_tracker_gets_everything_while_others_fail(tmp_path, caplog):
    trackers = [
        *map(Broken, ["start", "log", "state_dict", "load_state_dict", "close"]),
        notebook := Notebook(),
    ]
    assert _crash_and_resume(tmp_path, {}, trackers) == notebook.losses
    assert notebook.calls == [
        ("start", 0, "smaller", 4),
        ("close", True),
        {"lines": 2},
        ("start", 2, "smaller", 4),
        ("close", False),
    ]
    for text in ("failed to start", "log step 1", "after 3 failures", "give its state", "failed to close"):
        assert text in caplog.text


def _steps_tracked(config):
    with toys.trainer(config, trackers=[notebook := Notebook()]) as trainer:
        trainer.fit()
    return list(notebook.losses)


def test_only_the_main_rank_tracks(tmp_path):
    config = toys.settings(tmp_path, log={"hyperparameters": {"idea": 1}})
    assert toys.on_ranks(_steps_tracked, 2, config) == [[1, 2, 3], []]


@pytest.mark.parametrize(
    ("log", "message"),
    [({"trackers": ["wandb"]}, r"meshwright\[wandb\]"), ({"project": "toys"}, "no effect")],
)
def test_a_tracker_that_cannot_be_had_is_refused_before_training(tmp_path, monkeypatch, log, message):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with (
        pytest.raises(mw.InputError, match=message),
        toys.trainer(toys.settings(tmp_path, log=log)) as trainer,
    ):
        trainer.fit()
