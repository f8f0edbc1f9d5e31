"""Readies a Python that has torch already for `make test-gpu` and `make bench-gpu`, with no index.

What it lacks, or has too old, is installed from a folder of wheels into a folder beside the source tree.
The Python's own packages stay as they are.
"""

import argparse
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def provide(requirements, wheels, site):
    """Install into `site` the unmet `requirements` that `wheels` has, with their needs. Returns the rest."""
    shutil.rmtree(site, ignore_errors=True)
    offered = [parse_wheel_filename(path.name)[:2] for path in wheels.glob("*.whl")]
    wanted, missing = [Requirement(text) for text in requirements], []
    while wanted:
        chosen = []
        for need in wanted:
            if (need.marker and not need.marker.evaluate({"extra": ""})) or _is_met(need, site):
                continue
            versions = [version for name, version in offered if name == canonicalize_name(need.name)]
            (chosen if any(need.specifier.filter(versions)) else missing).append(need)
        if chosen:
            _install(chosen, wheels, site)
        wanted = [Requirement(text) for need in chosen for text in _find(need, site).requires or ()]
    return missing


def _find(need, site):
    return next(iter(metadata.distributions(name=need.name, path=[str(site), *sys.path])), None)


def _is_met(need, site):
    found = _find(need, site)
    return found is not None and need.specifier.contains(found.version, prereleases=True)


def _install(needs, wheels, site):
    options = ["--isolated", "--quiet", "--no-index", "--no-deps", "--no-compile", "--upgrade"]
    names = [f"{need.name}{need.specifier}" for need in needs]
    command = [sys.executable, "-m", "pip", "install", *options, "--find-links", wheels, "--target", site]
    if subprocess.run([*command, *names], check=False).returncode:
        sys.exit(f"The wheels in {wheels} do not fit this Python. {_advice(needs)}")
    metadata.MetadataPathFinder().invalidate_caches()


def _advice(needs):
    names = " ".join(sorted({canonicalize_name(need.name) for need in needs}))
    python = "{}.{}".format(*sys.version_info)
    return f"Where there is a network, run\n\n    make wheels WHEELS='{names}' WHEELS_PYTHON={python}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path)
    parser.add_argument("site", type=Path, help="emptied first")
    parser.add_argument("also", nargs="*", help="requirements besides the package's own")
    given = parser.parse_args()
    dependencies = tomllib.loads(PYPROJECT.read_text())["project"]["dependencies"]
    if missing := provide([*dependencies, *given.also], given.wheels, given.site):
        listed = ", ".join(sorted({f"{need.name}{need.specifier}" for need in missing}))
        sys.exit(f"{sys.executable} lacks {listed}. {_advice(missing)}\nand bring {given.wheels}/ here.")


if __name__ == "__main__":
    main()
