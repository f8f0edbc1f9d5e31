"""The README and the guides: their commands run, their links lead somewhere, and the reference is current."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer.main

from meshwright.cli import app
from meshwright.config import load_config
from tests.manual import reference
from tests.support import run_command

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands_of(page):
    """The `meshwright` lines of code blocks, but for synopses such as `meshwright export RUN_DIR ...`."""
    text = page.read_text().replace("\\\n", " ")
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)
    fenced = "\n".join(block for language, block in blocks if language in ("", "sh"))
    lines = re.findall(r"^(?:\$ )?meshwright (.*)", fenced, re.M) + re.findall(
        r"^    meshwright (.*)", text, re.M
    )
    return [shlex.split(line, comments=True) for line in lines if not re.search(r"\b[A-Z_]{3,}\b", line)]


def test_the_config_reference_is_what_the_schema_gives():
    assert reference.PAGE.read_text() == reference.page(), "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_make_targets_flags_and_keys_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
    for target in re.findall(r"(?:`|^)make ([a-z-]+)(?:`|$| +#| [A-Z])", text, re.M):
        assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.M), target
    for name, *arguments in commands_of(page):
        parsed = typer.main.get_command(app).commands[name].make_context(name, arguments).params
        load_config(None, parsed.get("overrides") or ())


def test_the_commands_of_the_readme_and_the_guides_run(tmp_path, monkeypatch):
    """As written, in one folder, on a starter job that is cut to a few steps."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    guides = ["README.md", "docs/first-run.md", "docs/layouts.md", "docs/planning.md"]
    commands = dict.fromkeys(tuple(command) for page in guides for command in commands_of(ROOT / page))
    # The 70B job takes minutes, and the tests of `--trace` and `--shrink` cover it.
    commands = [command for command in commands if "examples/llama3-70b.toml" not in command]
    assert {"init", "train", "eval", "generate", "report", "export", "verify", "plan"} <= {
        c[0] for c in commands
    }
    for command in commands:
        status, output = run_command(*command)
        assert status == 0, f"{shlex.join(command)}\n{output}"
        if command[0] == "init":
            job = Path(command[1], "job.toml")
            short = re.sub(r"(?m)^steps = \d+", "steps = 2", job.read_text())
            job.write_text(short.replace("eval_fraction = 0.01", "eval_fraction = 0.0005"))
