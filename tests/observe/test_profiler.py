import gzip
import json

import pytest

import meshwright as mw
from tests.train import toys


def _fit(config):
    with toys.trainer(config) as trainer:
        return trainer.fit().status


def _regions(path):
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return {event["name"] for event in events if event.get("cat") == "user_annotation"}


def test_windows_come_periodically_and_right_after_a_resume(tmp_path):
    config = toys.settings(tmp_path, train={"steps": 13}, profile={"every": 6, "warmup": 1, "active": 2})
    _fit(config.replace(train={"stop_at": 2}))
    _fit(config)
    steps = {
        path.parent.name: sorted(name for name in _regions(path) if name.startswith("step "))
        for path in tmp_path.glob("traces/*/rank-0.json.gz")
    }
    assert steps == {
        "step-000002": ["step 2"],
        "step-000004": ["step 4", "step 5"],
        "step-000008": ["step 8", "step 9"],
    }


def test_each_rank_writes_named_regions_into_the_chosen_folder(tmp_path):
    profile = {"every": 9, "warmup": 0, "active": 1, "dir": str(tmp_path / "elsewhere"), "memory": True}
    toys.on_ranks(_fit, 2, toys.settings(tmp_path / "run", profile=profile))
    for rank in range(2):
        regions = _regions(tmp_path / f"elsewhere/step-000001/rank-{rank}.json.gz")
        assert {"data", "forward and backward", "forward", "backward", "optimizer", "checkpoint"} <= regions


def test_a_folder_that_cannot_be_written_does_not_end_the_run(tmp_path, caplog):
    (tmp_path / "traces").write_text("")
    assert _fit(toys.settings(tmp_path, profile={"every": 3})) == "finished"
    assert "Could not write the trace" in caplog.text


@pytest.mark.parametrize(
    ("override", "message"), [("every=2", "less than warmup . active"), ("active=5", "without profile.every")]
)
def test_a_window_that_cannot_be_is_refused(override, message):
    with pytest.raises(mw.InputError, match=message):
        mw.load_config(None, [f"profile.{override}"])
