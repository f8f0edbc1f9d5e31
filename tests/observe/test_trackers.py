import json
import sqlite3
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import meshwright as mw
from meshwright.checkpoint.store import find_checkpoint
from meshwright.observe import trackers as tracking
from meshwright.observe.history import read_history
from meshwright.observe.samples import read_samples
from meshwright.observe.services import MLflow
from tests.support import tiny_job, train
from tests.train import toys


@pytest.fixture(autouse=True)
def _local_stores_only(tmp_path, monkeypatch):
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (folders | quiet | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)  # MLflow keeps its artifacts under the working directory.
    _set_patience(monkeypatch, 200)  # So that no result depends on how busy the machine is.


def _set_patience(monkeypatch, seconds):
    monkeypatch.setattr(tracking, "PATIENCE_SEC", seconds)
    monkeypatch.setattr(tracking, "CLOSING_PATIENCE_SEC", seconds)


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


def _wandb_losses(path):
    """Older releases read their files in Python, and newer ones with a command."""
    try:
        from wandb.proto.wandb_internal_pb2 import Record
        from wandb.sdk.internal.datastore import DataStore
    except ImportError:
        command = [sys.executable, "-m", "wandb", "leet", "history", path, "--keys", "loss"]
        return {row["_step"]: row["loss"] for row in json.loads(subprocess.check_output(command))["rows"]}
    (store := DataStore()).open_for_scan(str(path))
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in Record.FromString(data).history.item
        }
        for data in iter(store.scan_data, None)
    ]
    return {row["_step"]: row["loss"] for row in rows if "loss" in row}


def test_wandb_continues_one_run(tmp_path):
    import wandb

    try:
        losses = _crash_and_resume(tmp_path, {"trackers": ["wandb"], "project": "toys"})
    finally:
        wandb.teardown()
    first, second = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    assert _wandb_losses(first) | _wandb_losses(second) == losses


def test_each_service_gets_the_samples(tmp_path):
    import mlflow
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log, prompt = {"trackers": ["tensorboard", "wandb", "mlflow"]}, "# <b>A prompt</b>"
    config = tiny_job(tmp_path, log=log, train={"steps": 1}, samples={"prompts": [prompt], "max_tokens": 3})
    config = config.replace(data={"tokenizer": "bytes"})
    try:
        train(config)
    finally:
        wandb.teardown()
    ((_, text),) = read_samples(tmp_path)[1]
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("samples/1/text_summary")
    assert event.step == 1 and event.tensor_proto.string_val[0].decode().startswith(f"    {prompt}\n")
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/*.json")
    assert json.loads(table.read_text())["data"] == [[prompt, text]]
    (run,) = mlflow.MlflowClient().search_runs(["0"])
    found = mlflow.artifacts.load_text(f"{run.info.artifact_uri}/samples/step-000001.json")
    assert json.loads(found) == [{"prompt": prompt, "text": text}]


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


class Hanging(Notebook):
    """One of its methods does not return until the test lets it. `state_dict` does, the first time."""

    def __init__(self, method):
        super().__init__()
        self.hangs, self.released, self.closed = threading.Event(), threading.Event(), threading.Event()
        self._method = method

    def _pass(self, method):
        if method == self._method:
            self.hangs.set()
            self.released.wait()

    def start(self, *_):
        self._pass("start")

    def log(self, step, metrics):
        self._pass("log")
        super().log(step, metrics)

    def state_dict(self):
        if self.losses:
            self._pass("state_dict")
        return {"id": "mine"}

    def close(self, failed):
        self._pass("close")
        self.closed.set()


class AfterEvent(mw.Callback):
    """Holds step 1 until a tracker's thread has got as far as the test needs."""

    def __init__(self, event):
        self._event = event

    def on_step(self, trainer, metrics):
        assert self._event.wait(200)


@pytest.mark.parametrize("method", ["start", "log", "state_dict", "close"])
def test_a_run_saves_and_ends_while_its_tracker_hangs(tmp_path, monkeypatch, caplog, method):
    _set_patience(monkeypatch, 0.05)
    tracker, config = Hanging(method), toys.settings(tmp_path, checkpoint={"every": 1})
    callbacks = [AfterEvent(tracker.hangs)] if method == "log" else []
    try:
        with toys.trainer(config, trackers=[tracker], callbacks=callbacks) as trainer:
            assert trainer.fit().status == "finished"
        assert tracker.hangs.wait(200) and not tracker.closed.is_set()
    finally:
        tracker.released.set()
    assert "Hanging did not close in time" in caplog.text
    state = find_checkpoint(tmp_path).state
    assert state["step"] == 3
    if method in ("start", "log"):
        assert state["trackers"] == ({"Hanging": {"id": "mine"}} if method == "log" else {})
    assert tracker.closed.wait(200)


def test_the_lines_that_wait_for_a_tracker_are_bounded(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tracking, "MAX_BACKLOG", 5)
    trackers = tracking.Trackers([stuck := Hanging("log")], {})
    trackers.start(toys.settings(tmp_path), 0)
    for step in range(1, 50):
        trackers.log({"step": step, "loss": 0.0})
        assert stuck.hangs.wait(200)
    stuck.released.set()
    trackers.close(failed=False)
    assert list(stuck.losses) == [1, 2, 3, 4, 5, 6]
    assert caplog.text.count("lines behind") == 1


class FailingMLflow(BaseHTTPRequestHandler):
    """Answers 503 from the first request that holds the server's `outage`, until the server is `mended`."""

    def do_POST(self):
        server = self.server
        request = self.path + self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if server.outage in request:
            server.down.set()
        is_down = server.down.is_set() and not server.mended.is_set()
        run = {"info": {"run_id": "abc123", "run_uuid": "abc123", "lifecycle_stage": "active"}}
        body = json.dumps(
            {"experiment": {"experiment_id": "1"}, "run": run, "run_info": run["info"]}
        ).encode()
        self.send_response(503 if is_down else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        if "FINISHED" in request and not is_down:
            server.finished.set()

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("outage", "run_id"), [("get-by-name", None), ("runs/update", "abc123"), ('"metrics"', "abc123")]
)
def test_a_run_saves_with_its_id_while_mlflow_answers_503(tmp_path, monkeypatch, outage, run_id):
    _set_patience(monkeypatch, 0.05)
    with ThreadingHTTPServer(("127.0.0.1", 0), FailingMLflow) as server:
        server.outage = outage
        server.down, server.mended, server.finished = (threading.Event() for _ in range(3))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        # With these, MLflow retries for minutes, and at first soon enough to notice the mending.
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "9")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
        config = toys.settings(tmp_path, log={"trackers": ["mlflow"]}, checkpoint={"every": 1})
        try:
            with toys.trainer(config, callbacks=[AfterEvent(server.down)]) as trainer:
                assert trainer.fit().status == "finished"
            assert find_checkpoint(tmp_path).state["trackers"]["MLflow"]["id"] == run_id
            server.mended.set()
            assert server.finished.wait(200), "It was still retrying when the run ended."
        finally:
            server.shutdown()


def test_mlflow_finds_a_run_whose_id_came_after_the_checkpoint(tmp_path):
    config, first, second = toys.settings(tmp_path), MLflow(), MLflow()
    saved = first.run_id()
    first.start(config, {}, 0)
    second.load_state_dict(saved)
    second.start(config, {}, 1)
    assert saved["id"] is None and second.run_id()["id"] == first.run_id()["id"] is not None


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


class Database(mw.Tracker):
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")
        self.connection.execute("create table steps (step)")

    def log(self, step, metrics):
        self.connection.execute("insert into steps values (?)", [step])

    def close(self, failed):
        self.steps = [step for (step,) in self.connection.execute("select * from steps")]


def test_a_tracker_that_is_bound_to_the_trainers_thread_gets_every_line(tmp_path):
    tracker = Database()
    mw.Trainer(tiny_job(tmp_path, train={"steps": 3}), trackers=[tracker]).fit()
    assert tracker.steps == [1, 2, 3]
