import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from meshwright.errors import InputError, RunError
from meshwright.launch.local import launch
from tests.chaos.runs import assert_gone, wait_until


def look_around():
    print("hello from", os.environ["RANK"], flush=True)
    return os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ.get("COLOUR"), Path.cwd()


def test_ranks_have_the_launchers_present_environment_folder_and_output(tmp_path, monkeypatch, capfd):
    assert launch(look_around, 1)[0][2] is None
    monkeypatch.setenv("COLOUR", "red")
    monkeypatch.chdir(tmp_path)
    assert launch(look_around, 3) == [(rank, "3", "red", tmp_path) for rank in "012"]
    assert "hello from 2" in capfd.readouterr().out


def test_a_large_result_comes_back():
    assert launch(bytes, 2, 5_000_000) == [bytes(5_000_000)] * 2


def fail_while_the_other_is_stuck(error, folder):
    if os.environ["RANK"] == "0":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        helper = subprocess.Popen(["sleep", "600"])
        (folder / f"{os.getpid()} {helper.pid}").touch()
        time.sleep(600)
    wait_until(lambda: list(folder.iterdir()))
    raise error


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (InputError("a bad key"), InputError, "^a bad key$"),
        (KeyError("oops"), RunError, "(?s)^Rank 1 failed:\nTraceback.*the_other_is_stuck.*KeyError: 'oops'$"),
    ],
)
def test_the_first_error_is_raised_and_stuck_ranks_end_with_their_helpers(tmp_path, error, kind, message):
    with pytest.raises(kind, match=message):
        launch(fail_while_the_other_is_stuck, 2, error, tmp_path)
    assert_gone([int(pid) for pid in next(tmp_path.iterdir()).name.split()])


def test_a_rank_that_exits_without_a_result_is_a_failure():
    with pytest.raises(RunError, match="Rank 0 exited with status 0"):
        launch(os._exit, 1, 0)
