import ast
import re
import subprocess
import sys
from importlib import resources
from pathlib import Path

import meshwright


def test_importing_the_package_and_its_config_leaves_torch_alone():
    code = (
        "import sys, meshwright as m; m.Config(), m.get_rank(), m.__version__; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_type_checkers_see_the_names_that_python_does():
    package = resources.files("meshwright")
    imports = [
        n for n in ast.walk(ast.parse((package / "__init__.py").read_text())) if isinstance(n, ast.ImportFrom)
    ]
    homes = {alias.name: node.module for node in imports for alias in node.names if node.module != "typing"}
    assert sorted([*homes, "__version__"]) == sorted(meshwright.__all__)
    for name, home in homes.items():
        assert getattr(meshwright, name) is getattr(sys.modules[home], name)
    assert (package / "py.typed").is_file()
    assert not hasattr(meshwright, "Job")


def test_the_docs_list_exactly_the_public_names():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    first_cells = re.findall(r"^\| (`mw\..*?) \|", page, re.MULTILINE)
    assert sorted(re.findall(r"`mw\.(\w+)", " ".join(first_cells))) == sorted(meshwright.__all__)
