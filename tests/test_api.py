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


def test_every_public_name_can_be_imported():
    package, names = resources.files("meshwright"), {}
    exec("from meshwright import *", names)
    assert {"Trainer", "LazyTensor", "__version__"} < names.keys()
    assert (package / "py.typed").is_file()
    assert not hasattr(meshwright, "Job")


def test_the_docs_list_exactly_the_public_names():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    first_cells = re.findall(r"^\| (`mw\..*?) \|", page, re.MULTILINE)
    assert sorted(re.findall(r"`mw\.(\w+)", " ".join(first_cells))) == sorted(meshwright.__all__)
