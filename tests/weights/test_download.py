"""Downloading shards. Threads stand in for ranks, and a function that fills the cache for the Hub."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub.constants
import huggingface_hub.utils
import pytest

from meshwright.errors import InputError
from meshwright.weights.index import INDEX, SINGLE
from meshwright.weights.source import Source

COMMIT, RANKS = "a" * 40, 3
SHARDS = [f"model-{number}.safetensors" for number in range(4)]


class Hub:
    def __init__(self, cache):
        self.folder = cache / "models--team--tiny/snapshots" / COMMIT
        self.folder.mkdir(parents=True)
        self.asked, self.is_down = [], False
        self.all_at_once = threading.Barrier(len(SHARDS), timeout=60)

    def download(self, repository, name, revision):
        self.asked.append(name)
        if self.is_down:
            raise InputError("the Hub is down")
        if name == SINGLE:
            return None
        if name != INDEX:
            self.all_at_once.wait()
        (self.folder / name).write_text(json.dumps({"weight_map": dict(zip("abcd", SHARDS, strict=True))}))
        return self.folder / name


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("meshwright.weights.source._download", (hub := Hub(tmp_path)).download)
    return hub


def fetch():
    return Source("team/tiny", COMMIT, {}).fetch()


def fetch_on_all_ranks():
    lock, all_there = huggingface_hub.utils.WeakFileLock, threading.Barrier(RANKS, timeout=60)

    def lock_when_all_are_there(path):
        all_there.wait()
        return lock(path)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(RANKS) as ranks:
        patch.setattr(huggingface_hub.utils, "WeakFileLock", lock_when_all_are_there)
        return [ranks.submit(fetch) for _ in range(RANKS)]


def test_one_rank_downloads_all_shards_at_once_and_the_others_ask_for_nothing(hub):
    found = [rank.result() for rank in fetch_on_all_ranks()]
    assert found == [[hub.folder / name for name in SHARDS]] * RANKS
    assert sorted(hub.asked) == sorted([SINGLE, INDEX, *SHARDS])


def test_the_ranks_that_waited_share_a_failure_and_a_later_job_tries_again(hub):
    hub.is_down = True
    assert [str(rank.exception()) for rank in fetch_on_all_ranks()] == ["the Hub is down"] * RANKS
    assert hub.asked == [SINGLE]
    hub.is_down = False
    assert len(fetch()) == len(SHARDS)


def test_a_full_cache_is_only_read(hub, tmp_path):
    fetch()
    hub.asked.clear()
    shutil.rmtree(tmp_path / ".locks")
    assert (len(fetch()), hub.asked) == (len(SHARDS), [])
    assert not (tmp_path / ".locks").exists()
