"""A run whose checkpoints are in an object store."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

from meshwright.checkpoint import folders, snapshot, writing
from meshwright.checkpoint.folders import list_checkpoints
from meshwright.errors import InputError, RunError
from meshwright.observe.callbacks import Callback
from meshwright.observe.events import read_events
from meshwright.observe.history import read_history
from meshwright.runtime.urls import Url
from meshwright.train import lock
from meshwright.train.trainer import Trainer
from tests.chaos import faults
from tests.chaos.runs import Launcher, chaos_job, wait_until
from tests.stores.server import SECRET
from tests.support import curve, run_command, stored_tensors, train

STEPS = 8
on_s3 = pytest.mark.skipif("MESHWRIGHT_TEST_WEED" not in os.environ, reason="`make test-s3` runs it")


def job(folder, store, **sections):
    return chaos_job(folder, STEPS).replace(checkpoint={"dir": str(store)}).replace(**sections)


def steps_in(store):
    return [step for step, _ in list_checkpoints(store)]


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    """The same job's folder after a run on one rank and after one on two."""
    runs = {nproc: tmp_path_factory.mktemp("disk") for nproc in (1, 2)}
    for nproc, folder in runs.items():
        train(chaos_job(folder, STEPS), nproc)
    return runs


def assert_as_on_disk(lines, store, folder):
    assert curve(lines) == curve(read_history(folder))
    torch.testing.assert_close(stored_tensors(store), stored_tensors(folder), rtol=0, atol=0)


def test_a_fresh_machine_continues_the_run_with_its_history(tmp_path, store, on_disk):
    train(job(tmp_path / "first", store, train={"stop_at": 3}), 2)
    assert not (tmp_path / "first/checkpoints").exists()
    shutil.rmtree(tmp_path / "first")
    assert_as_on_disk(train(job(tmp_path / "second", store), 2), store, on_disk[2])
    assert len(steps_in(store)) == 2
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in content for content in written)


def test_the_commands_data_and_branches_take_urls(tmp_path, store, on_disk):
    config = job(tmp_path / "run", store / "run", export={"dir": str(store / "model")})
    (store / "data/train.jsonl").upload(Path(config.data.train))
    lines = train(config.replace(data={"train": str(store / "data/*.jsonl")}))
    assert_as_on_disk(lines, store / "run", on_disk[1])
    shutil.rmtree(tmp_path / "run")
    for arguments, word in [
        (("checkpoints", store / "run", "--verify"), "step-000008"),
        (("eval", store / "run"), f"{lines[-1]['eval/loss']:.4f}"[:5]),
        (("export", store / "run", tmp_path / "model"), "model"),
        (("report", store / "run", "--out", tmp_path / "report.html"), "report.html"),
    ]:
        status, output = run_command(*arguments)
        assert status == 0 and word in output, output
    exported = [load((place / "model/model.safetensors").read_bytes()) for place in (store, tmp_path)]
    torch.testing.assert_close(*exported, rtol=0, atol=0)
    branches = [
        train(chaos_job(tmp_path / f"branch {number}", 2).replace(checkpoint={"branch_from": str(parent)}))
        for number, parent in enumerate([store / "run", on_disk[1]])
    ]
    assert curve(branches[0]) == curve(branches[1])


def test_a_branch_cannot_save_into_its_parents_store(tmp_path, store):
    train(job(tmp_path / "parent", store, train={"stop_at": 2}))
    branch = {"branch_from": str(tmp_path / "parent"), "allow_changes": True}
    with pytest.raises(InputError, match="would save into its parent"):
        train(job(tmp_path / "branch", store, checkpoint=branch))


@pytest.mark.parametrize("key", ["run.dir", "data.cache_dir", "model.source", "data.tokenizer"])
def test_a_url_anywhere_else_is_refused(tmp_path, key):
    section, name = key.split(".")
    with pytest.raises(InputError, match="URL"):
        train(chaos_job(tmp_path, 2).replace(**{section: {name: "s3://bucket/place"}}))


@pytest.mark.parametrize("url", [f"s3://key:{SECRET}@bucket/run", f"s3://{SECRET}@bucket/run"])
def test_a_url_with_credentials_is_refused_without_showing_them(tmp_path, url):
    with pytest.raises(InputError) as refusal:
        job(tmp_path, url)
    assert SECRET not in str(refusal.value)


def test_a_store_may_not_be_a_pattern_and_may_be_the_runs_folder(tmp_path, on_disk):
    with pytest.raises(InputError, match="may not hold"):
        job(tmp_path, "s3://bucket/run[1]")
    train(job(tmp_path, tmp_path, train={"stop_at": 2}))
    assert_as_on_disk(train(job(tmp_path, tmp_path)), tmp_path, on_disk[1])


def test_a_checkpoint_that_lost_its_manifest_is_kept_and_the_run_does_not_start_over(tmp_path, store):
    for stop in (2, 4):
        train(job(tmp_path / "run", store, train={"stop_at": stop}))
    (list_checkpoints(store)[-1][1] / folders.MANIFEST).remove()
    train(job(tmp_path / "run", store, train={"stop_at": 3}))
    assert any(name.startswith("step-000004.damaged-1/rank") for name in (store / "checkpoints").files())
    for _, folder in list_checkpoints(store):
        (folder / folders.MANIFEST).remove()
    before = (store / "checkpoints").files().keys(), (store / "metrics.jsonl").read_bytes()
    with pytest.raises(InputError, match="its checkpoints are gone"):
        train(job(tmp_path / "fresh", store))
    assert before == ((store / "checkpoints").files().keys(), (store / "metrics.jsonl").read_bytes())


def test_a_folder_keeps_its_history_when_it_is_given_another_runs_store(tmp_path, store):
    for name, stop in (("mine", 1), ("other", 2)):
        train(job(tmp_path / name, store / name, train={"stop_at": stop}))
    with pytest.raises(InputError, match="has the history of"):
        train(job(tmp_path / "mine", store / "other"))
    assert len(list(read_history(tmp_path / "mine"))) == 1


@pytest.mark.parametrize("name", ["rank-00000", "manifest"])
def test_a_flipped_byte_falls_back_to_the_checkpoint_before(tmp_path, store, on_disk, name):
    for stop in (2, 4):
        train(job(tmp_path / "run", store, train={"stop_at": stop}))
    newest = list_checkpoints(store)[-1][1]
    file = newest / next(found for found in newest.files() if found.startswith(name))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(bytes(content))
    assert_as_on_disk(train(job(tmp_path / "run", store)), store, on_disk[1])
    assert [step for step, _ in list_checkpoints(store, set_aside=True)] == [4]


def test_two_jobs_cannot_share_a_prefix(tmp_path, store, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SEC", 0.2)

    class Second(Callback):
        def on_start(self, trainer):
            with pytest.raises(InputError, match=r"A live job on .* is using"):
                train(job(tmp_path / "second", store))
            (store / lock.LEASE).write_bytes(b'{"token": "of a job that started at once", "host": "other"}')

    with pytest.raises(InputError, match="A job on other has taken over"):
        Trainer(job(tmp_path / "first", store), callbacks=[Second()]).fit()
    assert steps_in(store) == []


PHASES = {
    "snapshot": (snapshot.Snapshot, "take", lambda *_: True),
    "upload": (Url, "upload", lambda *_: True),
    "history": (writing, "encode_manifest", lambda *_: True),
    "commit": (folders.ObjectStore, "commit", lambda *_: True),
    "events": (Url, "write_bytes", lambda url, _: url.name == "events.jsonl"),
    "pruning": (Url, "remove", lambda url: url.name == folders.MANIFEST),
    "pruning's second half": (Url, "remove", lambda url: url.name.startswith("step-")),
}


def die_in(phase, notes, launcher, config):
    class Ambush(Callback):
        def on_start(self, trainer):
            if trainer.runtime.is_main_process:
                faults.Saboteur(None, notes / "landed", launcher).ambush(*PHASES[phase])

    lock.BEAT_SEC = 0.2
    return faults.fit(None, notes, launcher, config, [Ambush()] if phase else [])


@pytest.mark.parametrize(
    "phase", [p if p == "commit" else pytest.param(p, marks=pytest.mark.slow) for p in PHASES]
)
def test_a_kill_in_a_save_loses_no_committed_checkpoint(tmp_path, store, on_disk, phase):
    config = job(tmp_path / "run", store, checkpoint={"keep": 1})
    assert Launcher(config.replace(train={"stop_at": 2}), None, die_in, nproc=2).finish().status == 0
    outcome = Launcher(config, phase, die_in, nproc=2).finish()
    assert outcome.landed and outcome.status == 1, outcome.output
    assert steps_in(store) and run_command("checkpoints", store, "--verify")[0] == 0
    shutil.rmtree(tmp_path / "run")
    assert Launcher(config, None, die_in, nproc=2).finish().status == 0
    assert_as_on_disk(list(read_history(tmp_path / "run")), store, on_disk[2])
    assert {name.partition("/")[0] for name in (store / "checkpoints").files()} == {"step-000008"}


def test_an_outage_delays_saves_and_not_steps(tmp_path, store, server, on_disk, monkeypatch):
    class Outage(Callback):
        def on_start(self, trainer):
            if server:
                server.stop()
            else:
                monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.put_file", None)

        def on_step(self, trainer, metrics):
            if trainer.step == STEPS - 1:  # Two saves were due on the way here.
                server.start() if server else monkeypatch.undo()

    train(config := job(tmp_path / "run", store, train={"stop_at": 1}))
    Trainer(config.replace(train={"stop_at": STEPS}), callbacks=[Outage()]).fit()
    assert_as_on_disk(list(read_history(tmp_path / "run")), store, on_disk[1])
    saved = {event.step for event in read_events(tmp_path / "run") if event.kind == "checkpoint"}
    assert saved - {STEPS - 1} == {1, 2, STEPS} and steps_in(store)[-1] == STEPS


@on_s3
def test_an_outage_past_the_limit_ends_the_job_and_loses_no_checkpoint(tmp_path, store, server, on_disk):
    class Outage(Callback):
        def on_start(self, trainer):
            server.stop()

    train(config := job(tmp_path / "run", store, train={"stop_at": 2}))
    short = config.replace(train={"stop_at": 3}, distributed={"timeout_sec": 60})
    with pytest.raises(RunError, match="The store has failed"):
        Trainer(short, callbacks=[Outage()]).fit()
    server.start()
    assert wait_until(lambda: steps_in(store)) == [2]
    assert_as_on_disk(train(job(tmp_path / "run", store)), store, on_disk[1])
