import json
import re

from tests.census.configs import tiny_keys
from tests.support import DENSE, run_command


def table_of(model):
    status, output = run_command("inspect", model)
    assert status == 0, output
    return dict(re.findall(r"^(tp|pp|cp|ep|packing)  +(.*)$", output, re.MULTILINE)), output


def folder_of(tmp_path, keys):
    (tmp_path / "config.json").write_text(json.dumps(keys))
    return tmp_path


def test_the_built_in_decoders_degrees_follow_its_sizes(tmp_path):
    table, _ = table_of(folder_of(tmp_path, DENSE))
    assert table == {
        "tp": "2, 3, 6",
        "pp": "2 to 5",
        "cp": "any",
        "ep": "no: it has no experts",
        "packing": "yes",
    }


def test_a_folder_without_weights_shows_its_experts_and_that_it_is_quantized(tmp_path):
    keys = tiny_keys("gpt_oss") | {"quantization_config": {"quant_method": "mxfp4"}}
    table, output = table_of(folder_of(tmp_path, keys))
    assert (table["ep"], table["cp"], table["pp"]) == ("2, 4, 8", "any", "2 to 4")
    assert "quantized" in output


def test_a_model_type_says_why_not():
    table, output = table_of("bloom")
    assert table["cp"] == table["packing"] == "no: it computes attention or its mask by itself"
    assert "tp gathers the output of self_attention" in output
