"""A row is never taken for a header, and a quote never swallows rows."""

import csv
import io
import random

import pytest

from meshwright.config.data import Columns
from meshwright.data.read.formats import read_rows
from meshwright.errors import InputError


def read(tmp_path, content, format="csv", columns=None):
    (tmp_path / "a").write_text(content)
    with (tmp_path / "a").open("rb") as file:
        return [row for _, row in read_rows(file, format, columns)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,type,body\n1,text,Hello\n2,image,A boat\n", "has the columns 'id', 'type', 'body'"),
        ("Export\n\nwho;type;body\n\nAl;image;a\n\nBo;text;b\n\nCy;link;c\n", "'who', 'type', 'body'"),
        ("who, type\nAl, text\nBo, link\n", "'who', ' type'"),
        (",type,body\n0,text,Hello\n1,image,A boat\n", "'', 'type', 'body'"),
        ('id,body\na,"Some\ntext\nhere"\n', "'id', 'body'"),
        ('id,body\na,"Kinds:\nimage,text,sound\nand more"\n', "'id', 'body'"),
        ("word\napple\ntext\npear\n", "has the columns 'word'"),
        ("1,text,Hello\n2,image,A boat\n", "line 1: .* seems to be a row"),
    ],
)
def test_a_row_that_holds_a_columns_name_is_not_the_header(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "title", ["Export\n\n", "The March export\n", "Export,,\n,,\n", "Export, March, 2024\n", "sep=,\n"]
)
@pytest.mark.parametrize("table", ["text\na\n", "id,text,n\n1,a,2\n"])
def test_a_title_is_skipped(tmp_path, title, table):
    assert [row["text"] for row in read(tmp_path, title + table)] == ["a"]


def test_naming_the_columns_settles_the_header(tmp_path):
    rows = read(tmp_path, "id,type,body\n1,text,Hello\n", columns=Columns(text="body"))
    assert rows == [{"id": "1", "type": "text", "body": "Hello"}]
    assert read(tmp_path, "0,text\n7,a\n", columns=Columns(text="text")) == [{"0": "7", "text": "a"}]


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    values = ['"It opens', "Between", 'and closes"', '"Whole"', 'She said "no" twice']
    content = "id\ttext\n" + "".join(f"{number}\t{value}\n" for number, value in enumerate(values))
    assert [row["text"] for row in read(tmp_path, content, "tsv")] == values


def test_a_tsv_that_reads_both_ways_is_refused_until_its_format_says(tmp_path):
    content = 'text\tid\n"One\t1\nTwo\t2\nThree"\t3\n'
    with pytest.raises(InputError, match=r'line 2: a field opens with a quote.*format = "csv"'):
        read(tmp_path, content, "tsv")
    assert read(tmp_path, content, "csv") == [{"text": "One\t1\nTwo\t2\nThree", "id": "3"}]


@pytest.mark.parametrize("quoted", [True, False])
def test_a_random_tsv_is_read_as_it_was_written_or_refused(tmp_path, quoted):
    rng, read_whole = random.Random(0), 0
    words = ["a", "b c", '"d', 'e"', '"f g"', *(["\n", "\t"] if quoted else [])]
    for _ in range(200):
        rows = [
            ["x " * rng.randint(0, 1) + " ".join(rng.choices(words, k=3)) + "." * rng.randint(0, 1), "y"]
            for _ in range(8)
        ]
        rows = [row[:: rng.choice((1, -1))] for row in rows]
        text = io.StringIO()
        options = {} if quoted else {"quoting": csv.QUOTE_NONE, "quotechar": None}
        csv.writer(text, delimiter="\t", lineterminator="\n", **options).writerows([["text", "n"], *rows])
        try:
            found = read(tmp_path, text.getvalue(), "tsv")
        except InputError:
            continue
        assert [list(row.values()) for row in found] == rows
        read_whole += 1
    assert read_whole > 190
