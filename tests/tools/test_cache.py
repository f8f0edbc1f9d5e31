"""`meshwright cache` lists entries, and removes only those that it should."""

import gc
import os
import time

import filelock
import pytest

from meshwright.errors import InputError
from tests.data.samples import END, corpus_of, rows_of, write_jsonl
from tests.support import run_command


@pytest.fixture
def cache(tmp_path):
    for name in ("edited", "gone", "kept"):
        rows_of(write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}]))
    with pytest.raises(InputError):
        rows_of(write_jsonl(tmp_path / "faulty.jsonl", [{"text": None}]))
    write_jsonl(tmp_path / "edited.jsonl", [{"text": "new"}])
    (tmp_path / "gone.jsonl").unlink()
    gc.collect()  # The stores are closed, as they would be at the end of a job.
    return tmp_path / ".cache"


def states(cache):
    status, output = run_command("cache", cache)
    assert status == 0
    return {line.rpartition("/")[2]: line.split()[5] for line in output.splitlines()[:-1]}


def test_pruning_removes_the_entries_of_files_that_changed(cache):
    (cache / "tokens" / "mine").mkdir()
    kept = {"kept.jsonl": "ready", "faulty.jsonl": "unfinished"}
    assert states(cache) == kept | {"edited.jsonl": "outdated", "gone.jsonl": "outdated"}
    assert "Removed 2 entries" in run_command("cache", cache, "--prune")[1]
    assert states(cache) == kept
    run_command("cache", cache, "--prune", "--unused-days", 0)
    assert [path.name for path in (cache / "tokens").iterdir()] == ["mine"]
    assert rows_of(cache.parent / "kept.jsonl")[0][0] == [*b"kept", END]


def test_opening_an_entry_renews_it(cache):
    for path in cache.rglob("*"):
        os.utime(path, (time.time() - 9 * 86400,) * 2)
    run_command("cache", cache, "--prune", "--unused-days", 10)
    assert len(states(cache)) == 2
    rows_of(cache.parent / "kept.jsonl")
    gc.collect()
    run_command("cache", cache, "--prune", "--unused-days", 8)
    assert states(cache) == {"kept.jsonl": "ready"}


def test_an_entry_that_is_being_read_or_built_stays(cache):
    corpus = corpus_of(cache.parent / "kept.jsonl")
    (building,) = (path for path in cache.glob("tokens/*") if not (path / "manifest.json").exists())
    with filelock.FileLock(building / "lock"):
        _, output = run_command("cache", cache, "--prune", "--unused-days", 0)
    assert output.count("kept, because a job is using it") == 2
    assert set(states(cache)) == {"kept.jsonl", "faulty.jsonl"}
    assert corpus.train[0][0]["input_ids"][:4].tolist() == [*b"kept"]


def test_an_entry_of_the_first_release_is_listed_and_pruned_by_age(cache):
    for path in [*cache.rglob("source.json"), *cache.rglob("used")]:
        path.unlink()
    assert run_command("cache", cache)[1].count("(source not recorded)") == 4
    assert "Removed 0 entries" in run_command("cache", cache, "--prune")[1]
    assert "Removed 4 entries" in run_command("cache", cache, "--prune", "--unused-days", 0)[1]


def test_options_that_cannot_work_are_refused(tmp_path):
    assert run_command("cache", tmp_path, "--unused-days", 1)[0] == 2
    assert run_command("cache", tmp_path / "missing")[0] == 2
