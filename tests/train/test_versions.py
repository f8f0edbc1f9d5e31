"""What a later release stored is refused by its version, and is left as it is."""

import json

import pytest

from meshwright import InputError
from meshwright.data.corpus.cache import read_json
from meshwright.tools.report.runs import read_runs
from tests.checkpoint.test_store import rewrite_manifest
from tests.train import toys

NEWEST = "checkpoints/step-000002"


def later_manifest(run):
    rewrite_manifest(run / NEWEST, lambda body: body.update(format_version=2))


def later_manifest_with_another_checksum(run):
    (run / NEWEST / "manifest.json").write_text('{"format_version": 2, "sha256": "00"}')


def later_config(run):
    path = run / "config.toml"
    path.write_text(path.read_text().replace("format_version = 1", "format_version = 2"))


def later_event(run):
    with (run / "events.jsonl").open("a") as file:
        file.write('{"format_version": 2}\n')


def contents(run):
    return {
        path: path.read_bytes()
        for path in run.rglob("*")
        if path.is_file() and path.name != ".lease" and path.parent.name != "logs"
    }


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (later_manifest, "step-000002"),
        (later_manifest_with_another_checksum, "step-000002"),
        (later_config, "config.toml"),
        (later_event, "events.jsonl"),
    ],
)
def test_a_resume_and_a_report_name_the_version_and_change_nothing(tmp_path, change, name):
    config = toys.settings(tmp_path, checkpoint={"every": 1})
    toys.trainer(config.replace(train={"stop_at": 2})).fit()
    change(tmp_path)
    before, message = contents(tmp_path), f"{name} has format_version 2; this meshwright reads 1"
    with pytest.raises(InputError, match=message):
        toys.trainer(config).fit()
    assert contents(tmp_path) == before
    if change in (later_config, later_event):
        with pytest.raises(InputError, match=message):
            read_runs([tmp_path])


def test_the_token_cache_takes_an_entry_of_another_version_for_a_missing_one(tmp_path):
    for version, expected in ((1, {"sizes": {}}), (2, None)):
        (tmp_path / "manifest.json").write_text(json.dumps({"version": version, "sizes": {}}))
        assert read_json(tmp_path / "manifest.json") == expected
