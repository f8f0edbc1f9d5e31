"""What `meshwright prepare` tells a user about their rows."""

import pytest

from tests.data.samples import write_jsonl
from tests.support import run_command


@pytest.fixture
def job(tmp_path):
    rows = [{"prompt": f"Q{n}", "completion": "long " * 100 * n + "A", "id": n} for n in range(3)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "skipped", "weight": 0}, *rows])
    (tmp_path / "job.toml").write_text(f'[data]\ntrain = "{path}"\ncache_dir = "{tmp_path / "cache"}"\n')
    return tmp_path / "job.toml"


def test_notes_and_unused_columns_are_printed_also_from_the_cache(job):
    for _ in range(2):
        status, output = run_command("prepare", job)
        assert status == 0
        assert output.count("1 row: dropped, because the row is marked") == 1
        assert "Not used: id." in output


def test_any_row_is_shown_whole_with_its_place(job):
    status, output = run_command("prepare", job, "--row", "3")
    assert status == 0
    assert "a.jsonl, line 4) has 1,004 tokens" in output
    assert f"Q2[[{'long ' * 200}A<|endoftext|>]]" in output
    status, output = run_command("prepare", job, "--row", "4")
    assert (status, "past the last row, which is 3" in output) == (2, True)
