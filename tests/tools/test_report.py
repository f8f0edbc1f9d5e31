import json
import math
import os
import re
import shutil
import subprocess

import pytest

from meshwright.observe.events import Event, read_events, record_event
from tests.support import SPARSE, run_command, tiny_job, train

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '<img src=x onerror="document.title=1">'


def write_run(folder, records, config=""):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "config.toml").write_text(config)
    return folder


def report(*folders):
    status, output = run_command("report", *folders)
    assert status == 0, output
    return (folders[0] / "report.html").read_text()


def charts_of(page):
    """Each chart's traces, by its title."""
    figures = json.loads(re.search(r'<script id="figures"[^>]*>(.*?)</script>', page, re.S)[1])
    titles = re.findall(r"<section><h2>(.*?)</h2>", page)
    return {title: figure["data"] for title, figure in zip(titles, figures, strict=True)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Stopped at step 3, resumed, stopped at 5, and finished on two ranks."""
    folder = tmp_path_factory.mktemp("runs") / "sparse"
    for stop, nproc in ((3, 1), (5, 1), (None, 2)):
        changes = {"steps": 8, "stop_at": stop, "eval_every": 4}
        lines = train(tiny_job(folder, SPARSE, train=changes, checkpoint={"every": 2, "keep": 1}), nproc)
    return folder, lines


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    records = [
        {"step": 1, "loss": 2, f"</script>{MARKUP}": 1, f"eval/{MARKUP}/loss": 3, "time/<b>data</b>": 1}
    ]
    return write_run(tmp_path_factory.mktemp("runs") / MARKUP, records, f"[run]\ndir = '</td>{MARKUP}'\n")


def test_a_real_run_is_drawn_with_marks_that_outlast_its_checkpoints(run):
    folder, lines = run
    charts = charts_of(report(folder))
    wanted = [
        "Loss",
        "Evaluation",
        "Gradient",
        "Learning",
        "Tokens",
        "Peak memory",
        "Expert load",
        "Where a step",
    ]
    assert [name for name in wanted if not any(title.startswith(name) for title in charts)] == []
    assert charts["Loss"][0]["y"] == [line["loss"] for line in lines]
    assert charts["Evaluation loss"][0]["x"] == [4, 8]
    marks = {trace["name"]: trace["x"] for trace in charts["Loss"][1:]}
    assert marks == {"checkpoint": [2, 3, 4, 5, 6, 8], "resume": [3], "layout change": [5]}


def test_runs_overlay_with_only_their_differences(tmp_path):
    folders = [
        write_run(tmp_path / name / "run", [{"step": 1, "loss": lr}], f"[optimizer]\nlr = {lr}\neps = 1\n")
        for name, lr in (("a", 0.5), ("b", 0.25))
    ]
    page = report(*folders)
    assert [(t["name"], t["y"]) for t in charts_of(page)["Loss"]] == [("a/run", [0.5]), ("b/run", [0.25])]
    differences = re.search(r'id="differences".*?</table>', page, re.S)[0]
    assert "<td>optimizer.lr</td><td>0.5</td><td>0.25</td>" in differences and "eps" not in differences


def test_a_long_run_is_thinned_and_keeps_its_spikes(tmp_path):
    odd = {12_345: {"loss": 99.0}, 40_001: {"loss": -7.0}, 777: {"loss": None, "skipped": 1}}
    records = ({"step": step, "loss": math.sin(step), **odd.get(step, {})} for step in range(1, 50_001))
    loss, skipped = charts_of(report(write_run(tmp_path / "long", records)))["Loss"]
    points = dict(zip(loss["x"], loss["y"], strict=True))
    assert (
        len(points) <= 2002 and (points[12_345], points[40_001]) == (99, -7) and {1, 50_000} <= points.keys()
    )
    assert skipped["x"] == [777]


def test_a_live_run_is_drawn_as_far_as_it_is_written(tmp_path):
    folder = write_run(tmp_path / "live", [])
    assert "No step has finished yet" in report(folder)
    (folder / "metrics.jsonl").write_text('{"step": 1, "loss": 3, "note": "x", "lr": NaN}\n{"step": 2, "lo')
    (folder / "events.jsonl").write_text('{"format_version": 1, "ki')
    assert {title: traces[0]["y"] for title, traces in charts_of(report(folder)).items()} == {"Loss": [3]}


def test_a_start_undoes_the_events_after_its_step(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"format_version": 1, "ki')
    events = [
        Event(kind, step, "one process")
        for kind, step in (("start", 0), ("checkpoint", 2), ("checkpoint", 4), ("start", 2))
    ]
    for event in events:
        record_event(tmp_path, event)
    assert read_events(tmp_path) == [*events[:2], events[3]]
    record_event(tmp_path, events[0])
    assert read_events(tmp_path) == events[:1]


def test_names_and_values_are_never_markup(marked_up):
    page = report(marked_up)
    assert "<img src=x" not in page and "&lt;/td&gt;&lt;img src=x" in page
    assert not re.search(r"<(script|link)[^>]+(src|href)=", page.partition("<script>")[0])


def test_bad_input_is_refused_with_its_cause(tmp_path):
    folder = write_run(tmp_path / "run", [])
    newer = write_run(tmp_path / "newer", [])
    (newer / "events.jsonl").write_text('{"format_version": 2}\n')
    for arguments, cause in [
        ([tmp_path], "has no metrics.jsonl"),
        ([newer], "format_version 2"),
        ([write_run(tmp_path / "broken", [], "[run")], "not valid TOML"),
        ([folder, "--out", tmp_path / "absent/page.html"], "Cannot write"),
        ([tmp_path / str(index) for index in range(11)], "at most 10 runs"),
    ]:
        status, output = run_command("report", *arguments)
        assert status == 2 and cause in output


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_chromium_draws_every_chart_and_shows_names_as_text(run, marked_up, tmp_path):
    charts = charts_of(report(run[0], marked_up))
    options = ["--headless", "--disable-gpu", "--no-first-run", *["--no-sandbox"] * (os.geteuid() == 0)]
    options += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    options += [f"--user-data-dir={tmp_path}", "--enable-logging=stderr", "--dump-dom"]
    done = subprocess.run(
        [CHROMIUM, *options, (run[0] / "report.html").as_uri()], capture_output=True, text=True
    )
    assert ":CONSOLE" not in done.stderr
    sections = re.findall(r"<section>.*?</section>", done.stdout.partition("</main>")[0], re.S)
    assert len(sections) == len(charts) and all('class="point"' in section for section in sections)
    drawn = "".join(sections)
    assert re.search(r"<title>.*sparse.*meshwright</title>", done.stdout)
    assert ">&lt;b&gt;data&lt;/b&gt;</text>" in drawn and "<img" not in re.sub(r'"[^"]*"', "", drawn)
