"""The file of `[samples]`."""

import pytest

from meshwright.data.read.prompts import read_prompts
from meshwright.errors import InputError
from tests.data.test_rated_rows import saved


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("column", ["prompt", "Question"])
def test_prompts_are_read_from_each_format(tmp_path, column, ending):
    path = saved(tmp_path, [{column: text, "answer": "so"} for text in ("a", "b, c")], ending)
    assert read_prompts(str(path)) == ["a", "b, c"]


def test_a_table_without_prompts_is_refused(tmp_path):
    with pytest.raises(InputError, match="needs one of the columns prompt, question"):
        read_prompts(str(saved(tmp_path, [{"body": "a"}], "parquet")))
