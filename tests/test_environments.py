"""What `make test-floor` and the two GPU targets install."""

import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.offline import provide

ROOT = Path(__file__).parents[1]


def _versions(lines, operator):
    return {
        canonicalize_name(need.name): Version(clause.version)
        for need in map(Requirement, lines)
        for clause in need.specifier
        if clause.operator == operator
    }


def test_the_floor_pins_every_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    bounds = _versions([*project["dependencies"], *extras], ">=")
    lines = (ROOT / "constraints-floor.txt").read_text().splitlines()
    pins = _versions([line for line in lines if not line.startswith("#")], "==")
    assert len(bounds) > len(project["dependencies"])
    assert {name: pins.get(name) for name in bounds} == bounds


def _write_wheel(folder, name, version, *needs):
    info = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{info}/METADATA", "\n".join([*fields, *(f"Requires-Dist: {n}" for n in needs)]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


def test_wheels_fill_in_only_what_python_lacks_or_has_too_old_and_the_rest_is_named(tmp_path):
    _write_wheel(tmp_path, "outer", "1.0", "pyyaml>=999", "absent>=2", "optional; extra == 'more'")
    _write_wheel(tmp_path, "pyyaml", "999.0")
    _write_wheel(tmp_path, "absent", "1.0")
    _write_wheel(tmp_path, "pytest", "999.0")
    missing = provide(["outer", "pytest", "unknown"], tmp_path, tmp_path / "site")
    assert sorted(map(str, missing)) == ["absent>=2", "unknown"]
    assert sorted(path.name for path in (tmp_path / "site").glob("*.py")) == ["outer.py", "pyyaml.py"]
