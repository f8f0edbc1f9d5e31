"""One fault of each kind. `python -m tests.chaos` lands many more, at random."""

from pathlib import Path

import pytest

from tests.chaos.faults import DAMAGE, KINDS, SAVE_PHASES, Fault
from tests.chaos.runs import HANG_SEC, assert_same_end, chaos_job, finish, land

STEPS = 22
KILLED = "was killed by SIGKILL"
REPORTS = {
    "SIGKILL to a rank": f"Rank 1 {KILLED}",
    "SIGSTOP to a rank": f"timeout_sec={HANG_SEC}. Rank 1 on",
    "exception": "ZeroDivisionError: planted\nRank 1 was at step",
    "full disk": "Rank 1 could not write",
    **dict.fromkeys(SAVE_PHASES, KILLED),
    **dict.fromkeys(DAMAGE, "Keeping step-"),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    finish(chaos_job(folder, STEPS), 2)
    return folder


@pytest.mark.parametrize("kinds", [KINDS[start::6] for start in range(6)], ids=", ".join)
def test_a_run_ends_as_the_undisturbed_one_after(kinds, reference, tmp_path):
    config = chaos_job(tmp_path, STEPS)
    for kind in kinds:
        output = land(Fault(kind), config, 2)
        assert REPORTS.get(kind, "") in output, output
        assert output.count("Traceback") == (kind == "exception"), output
    finish(config, 2)
    assert_same_end(tmp_path, reference)


def test_a_restart_continues_from_the_last_checkpoint_and_the_noise_goes_to_the_logs(reference, tmp_path):
    config = chaos_job(tmp_path, STEPS)
    output = land(Fault("exception", after=5), config, 2, restart=True)
    assert "Restarting from the last checkpoint" in output and "step-000004" in output
    assert output.count("Traceback") == 1
    assert "Traceback" in Path(tmp_path, "logs/rank-0.log").read_text()
    finish(config, 2)
    assert_same_end(tmp_path, reference)
