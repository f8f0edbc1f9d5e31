"""Which files a source has, and how each is read. The user hears of every file that is left out."""

import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.parquet
import pytest

from meshwright.errors import InputError
from tests.data.samples import rows_of


def texts(path, **settings):
    return [bytes(ids[:-1]).decode() for ids, _ in rows_of(path, **settings)]


def shard(*values):
    return "".join(json.dumps({"text": value}) + "\n" for value in values).encode()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set [1]" / "inner").mkdir(parents=True)
    return tmp_path / "set [1]"


def test_a_folder_gives_its_data_files_in_order_and_a_glob_any_file(folder, caplog):
    for name in ("b.txt", "a.txt", "inner/c.txt", "README.md", "_SUCCESS", ".hidden.txt", "d.py", "notes"):
        (folder / name).write_text(name)
    assert texts(folder) == ["a.txt", "b.txt", "inner/c.txt"]
    assert caplog.messages == [f"{folder} holds files of no known format, which are skipped: d.py, notes."]
    assert texts(folder / "*.py") == ["d.py"]
    assert texts(folder / "*n*") == ["notes"]
    assert caplog.messages[1].endswith("folders, which are skipped: inner.")
    with pytest.raises(InputError, match="No data file matches"):
        texts(folder / "*.jsonl")


def test_shards_are_read_as_rows_whatever_their_names(folder, caplog):
    plain = ["a.jsonl.00", "a.jsonl.aa", "a.jsonl.bq", "b.json-00001-of-00002", "c.jsonlines", "part-00000"]
    packed = {"d.jsonl.xz": lzma, "e.jsonl.bz2": bz2, "f.jsonl.01.gz": gzip, "part-00001.gz": gzip}
    for name in plain:
        (folder / name).write_bytes(shard(name, "next"))
    for name, module in packed.items():
        (folder / name).write_bytes(module.compress(shard(name, "next")))
    (folder / "g.csv.1").write_text("text\ng.csv.1\nnext\n")
    pyarrow.parquet.write_table(pa.table({"text": ["000000_0", "next"]}), folder / "000000_0")
    names = sorted([*plain, *packed, "g.csv.1", "000000_0"])
    assert texts(folder) == texts(folder / "**") == [text for name in names for text in (name, "next")]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("a.txt", shard("a", "b").decode(), "jsonl"),
        ("a.jsonl.tmp", shard("a", "b").decode(), "jsonl"),
        ("part-00000", "id,text\n1,a\n2,b\n", "csv"),
        ("a.tab", "id\ttext\r\n1\ta\r\n2\tb\r\n", "tsv"),
    ],
)
def test_rows_under_the_name_of_a_document_need_a_format(folder, name, content, format):
    (path := folder / name).write_bytes(content.encode())
    with pytest.raises(InputError, match=f'{name} seems to hold rows.*format = "{format}"'):
        texts(path)
    assert texts(path, train={"path": str(path), "format": format}) == ["a", "b"]
    assert texts(path, train={"path": str(path), "format": "text"}) == [content.replace("\r", "")]


@pytest.mark.parametrize("content", ['{"name": "a package"}\n', "Plain, text, here\n", "text\nmore\n"])
def test_a_document_may_look_a_little_like_rows(folder, content):
    (folder / "a.txt").write_text(content)
    assert texts(folder) == [content]


def test_links_do_not_repeat_data(folder, caplog):
    (folder / "inner/a.jsonl").write_bytes(shard("a"))
    (folder / "z.jsonl").write_bytes(shard("z"))
    (folder / "latest").symlink_to("inner")
    (folder / "current.jsonl").symlink_to("z.jsonl")
    assert texts(folder / "**/*.jsonl") == ["a", "z"]
    (folder / "inner/up").symlink_to("..")
    (folder / "inner/further").symlink_to("../..")
    caplog.clear()
    assert texts(folder) == ["a", "z"]
    assert caplog.messages[0].endswith("which are skipped: current.jsonl, latest/a.jsonl.")


def test_a_link_to_data_elsewhere_is_followed_and_a_broken_one_refused(folder, tmp_path):
    (tmp_path / "blob").write_bytes(shard("a"))
    (folder / "a.jsonl").symlink_to(tmp_path / "blob")
    assert texts(folder) == ["a"]
    (folder / "b.jsonl").symlink_to("not-fetched")
    for path in (folder, folder / "*.jsonl", folder / "b.jsonl"):
        with pytest.raises(InputError, match=r"b\.jsonl is a link to not-fetched, which is missing"):
            texts(path)


def test_a_file_beside_its_compressed_copy_is_pointed_out(folder, caplog):
    (folder / "a.jsonl").write_bytes(shard("a"))
    (folder / "a.jsonl.bz2").write_bytes(bz2.compress(shard("a")))
    assert texts(folder) == ["a", "a"]
    assert caplog.messages[0].endswith("all are learned: a.jsonl, a.jsonl.bz2.")
