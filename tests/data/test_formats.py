"""Files as people save them give the tokens of the clean file, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from meshwright.data.read import csv_rows
from meshwright.data.read import formats as readers
from meshwright.data.read import text as files
from meshwright.errors import InputError
from tests.data.samples import END, corpus_of, documents, learned, rows_of, write_jsonl

PAIRS = [("What, then?", 'A "quote"\nand a line.'), ("Agent; which?", "007"), ("Café\u2028?", "null")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(header=("prompt", "completion"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def arrow(write, **options):
    sink = io.BytesIO()
    write(pa.Table.from_pylist([row | {"checksum": b"\xff"} for row in ROWS]), sink, **options)
    return sink.getvalue()


SAME = {
    "clean.jsonl": JSONL,
    "mark.jsonl": "\ufeff" + JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "unmarked-utf16.jsonl": JSONL.encode("utf-16-be"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "no-last-newline.jsonl": JSONL.rstrip(),
    "key-case.JSONL": JSONL.replace('"prompt"', '"Prompt "'),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "indented.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "question.jsonl": JSONL.replace('"prompt"', '"question"').replace('"completion"', '"answer"'),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "gzip-unnamed.jsonl": gzip.compress(JSONL.encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "pzstd.jsonl.zstd": b"\x50\x2a\x4d\x18\4\0\0\0size" + pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "joined.jsonl.xz": lzma.compress(JSONL[:50].encode()) + lzma.compress(JSONL[50:].encode()),
    "not-compressed.jsonl.gz": JSONL,
    "odd-numbers.json": json.dumps([row | {"score": float("nan"), "id": 10**30} for row in ROWS]),
    "clean.csv": table(),
    "excel.csv": "\ufeffsep=;\r\n" + table(delimiter=";").replace("\n", "\r\n"),
    "utf16.csv": table(delimiter="\t").encode("utf-16"),
    "header-case.csv": table((" PROMPT", "Completion")),
    "title.csv": 'Export, "March\n\n' + table(),
    "blank-rows.csv": table() + "\n,\n",
    "joined.csv": table(rows=PAIRS[:1]) + "\ufeff" + table(rows=PAIRS[1:]),
    "index.csv": table(("", "prompt", "completion", ""), [(1, *pair, "") for pair in PAIRS]),
    "clean.tsv": table(delimiter="\t"),
    "a.csv.gz": gzip.compress(table().encode()),
    "a.parquet": arrow(pyarrow.parquet.write_table, row_group_size=2),
    "a.parquet.gz": gzip.compress(arrow(pyarrow.parquet.write_table)),
    "a.arrow": arrow(pyarrow.feather.write_feather),
}
REFUSED = {
    "cut.jsonl": ('{"text": "a"}\n{"text": "b",\n{"text": "c"}\n', "line 2: not valid JSON"),
    "open.json": ('[{"text": "a"},\n', "ends before its array"),
    "keys.jsonl": ('{"text": "a"}\n\n{"body": "b"}\n', r"line 3: .*'body'.*data\.columns"),
    "null.jsonl": ('{"text": null}', "line 1: text is null"),
    "list.jsonl": ('{"text": ["a"]}', "line 1: text must be text"),
    "string.jsonl": ('"a"\n', "line 1: a row must be an object"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "'text' is given twice"),
    "deep.jsonl": ('{"text": ' + "[" * 200_000, "line 1: the row is nested too deeply"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1: .* half of a character"),
    "latin1.jsonl": ('{"text": "a"}\n{"text": "é"}'.encode("latin-1"), "line 2: not valid utf-8"),
    "float-ids.jsonl": ('{"input_ids": [1, 2.5]}', "must hold integers, not 2.5"),
    "negative.jsonl": ('{"input_ids": [1, -100]}', "input_ids holds -100"),
    "huge.jsonl": (json.dumps({"input_ids": [2**70]}), "holds an id above"),
    "labels.jsonl": ('{"input_ids": [1, 2], "labels": [1]}', "must line up"),
    "role.jsonl": ('{"messages": [{"role": "asistant", "content": "a"}]}', "the role 'asistant'"),
    "monologue.jsonl": ('{"messages": [{"role": "user", "content": "a"}]}', "no turn by the assistant"),
    "empty.jsonl": ("\n", "holds no data"),
    "comma.csv": ('prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: 3 fields where the header has 2"),
    "quote.csv": ('text\na\n"b\nc\n', "line 3: unexpected end"),
    "headless.csv": ("a,b\n1,2\n", "no usable header; it begins 'a,b'"),
    "twice.csv": ("text,Text\na,b\n", "two columns"),
    "workbook.csv": (b"PK\x03\x04rest", "Office file"),
    "binary.txt": (b"some text\nand \0", "line 2: a zero byte"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "Cannot read"),
    "cut.jsonl.zst": (SAME["a.jsonl.zst"][:-12], "Cannot read"),
    "cut.jsonl.xz": (lzma.compress(JSONL.encode())[:-12], "Cannot read"),
    "damaged.jsonl.gz": (gzip.compress(b"")[:10] + b"\xff" * 20, "Cannot read"),
    "cut-utf16.txt": ("text".encode("utf-16")[:-1], "utf-16"),
    "cut.parquet": (SAME["a.parquet"][:-12], "not valid Parquet"),
    "odd.bin": (b"abc", "token_dtype"),
    "wide.bin": (np.arange(100, dtype="<u4").tobytes(), "wider than uint16"),
}


def save(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("block_size", [24, 1 << 20])
@pytest.mark.parametrize("name", SAME)
def test_a_variant_gives_the_tokens_of_the_clean_file(tmp_path, monkeypatch, name, block_size):
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", block_size)
    rows = rows_of(save(tmp_path / name, SAME[name]))
    assert [ids for ids, _ in rows] == [[*(a + b).encode(), END] for a, b in PAIRS]
    assert [learned(targets) for _, targets in rows] == [[*b.encode(), END] for _, b in PAIRS]


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(InputError, match=cause) as refusal:
        corpus_of(save(tmp_path / name, content))
    assert name in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_text_file_is_one_document_in_any_encoding(tmp_path, encoding):
    rows = rows_of(save(tmp_path / "a.txt", "naïve\r\n\r\n007\r\n".encode(encoding)))
    assert [ids for ids, _ in rows] == [[*"naïve\n\n007\n".encode(), END]]


TOO_LONG = {
    "a.jsonl": '{"text": "a"}\n{"text": "' + "a" * 200,
    "a.csv": "text\n" + "a" * 200,
    "many-lines.csv": "text\n" + '"a\n",' * 50,
    "a.tsv": "text\n" + "a" * 200,
}


@pytest.mark.parametrize("name", TOO_LONG)
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    for module in (files, readers, csv_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(InputError, match=r"(line|row) 2: a row may have at most 100 characters"):
        corpus_of(save(tmp_path / name, TOO_LONG[name]))


@pytest.mark.parametrize(
    ("name", "write"), [("a.parquet", pa.parquet.write_table), ("a.arrow", pa.feather.write_feather)]
)
def test_a_table_is_limited_by_the_row_and_not_by_the_batch(tmp_path, monkeypatch, name, write):
    for module in (files, readers):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 100)
    texts = [letter * 80 for letter in "abcdefghijk"]
    write(pa.table({"text": texts}), tmp_path / name)
    assert [bytes(ids[:-1]).decode() for ids, _ in rows_of(tmp_path / name)] == texts
    write(pa.table({"text": [*texts, "z" * 200, "a"]}), tmp_path / name)
    with pytest.raises(InputError, match="row 12: a row may have at most 100 characters"):
        corpus_of(tmp_path / name)


def test_columns_are_chosen_by_name_for_the_job_or_for_a_source(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "x", "Task": "2+2=", "result": 4}])
    ((ids, targets),) = rows_of(path, columns={"prompt": "task", "completion": "result"})
    assert (ids, learned(targets)) == ([*b"2+2=4", END], [*b"4", END])
    source = {"path": str(path), "columns": {"text": "Task"}}
    assert rows_of(path, train=source, columns={"text": "text"})[0][0] == [*b"2+2=", END]


def test_token_files_are_one_stream_that_is_read_in_place(tmp_path):
    folder = tmp_path / "ids"
    folder.mkdir()
    np.save(folder / "a.npy", np.array([5, 6, 0, 70_000]))
    np.array([8, 9, 0, 10, 11], "<u2").tofile(folder / "b.bin")
    corpus = corpus_of(folder, None, train={"path": str(folder), "document_end": 0}, seq_len=6)
    assert documents(corpus.train[0]) == [
        ([5, 6, 0], [6, 0, -100]),
        ([70_000], [-100]),
        ([8, 9], [9, 0]),
        ([0], [-100]),
        ([10, 11], [11, -100]),
    ]
    assert corpus.max_token_id == 70_000
    assert not list(tmp_path.glob(".cache/**/tokens.bin"))


def test_each_row_of_a_matrix_of_ids_is_a_document(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6, dtype=np.int16).reshape(2, 3))
    assert [ids for ids, _ in rows_of(tmp_path / "a.npy", None)] == [[0, 1, 2], [3, 4, 5]]


def test_a_raw_file_takes_its_width_from_the_setting_or_from_its_header(tmp_path):
    ids = np.array([1, 2, 100_000], "<u4")
    header = np.zeros(256, "<i4")
    header[:3] = 20240801, 7, len(ids)
    raw = save(tmp_path / "raw.bin", ids.tobytes())
    assert rows_of(raw, None, train={"path": str(raw), "token_dtype": "uint32"})[0][0] == ids.tolist()
    assert rows_of(save(tmp_path / "llmc.bin", header.tobytes() + ids.tobytes()), None)[0][0] == ids.tolist()


def test_pickled_arrays_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1], [2, 3]], object))
    with pytest.raises(InputError, match="Python objects"):
        corpus_of(tmp_path / "a.npy")


def test_a_hugging_face_dataset_gives_its_split(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder = tmp_path / "set"
    folder.mkdir()
    write_jsonl(folder / "train.jsonl", [{"text": "train"}])
    write_jsonl(folder / "test.jsonl", [{"text": "test"}])
    assert rows_of(folder, train={"dataset": str(folder), "split": "test"})[0][0] == [*b"test", END]


def test_a_json_number_keeps_its_spelling(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"prompt": "a", "completion": 2.50}\n{"prompt": "a", "completion": 1e3}\n'
    )
    assert [learned(targets) for _, targets in rows_of(tmp_path / "a.jsonl")] == [
        [*b"2.50", END],
        [*b"1e3", END],
    ]


@pytest.mark.parametrize(("speaker", "rows"), [("role", 1), ("who", 2)])
def test_the_turns_of_an_unknown_spelling_are_not_taken_for_rows(tmp_path, speaker, rows):
    row = {"id": 1, "dialog": [{speaker: "user", "text": "hi"}, {speaker: "assistant", "text": "yo"}]}
    with pytest.raises(InputError, match=r"line 1.*dialog"):
        rows_of(write_jsonl(tmp_path / "a.jsonl", [row] * rows))


def test_without_packing_split_loses_no_text(tmp_path):
    (tmp_path / "a.txt").write_text("0123456789" * 3)
    parts = rows_of(tmp_path / "a.txt", seq_len=8, overlong="split")
    assert [len(ids) for ids, _ in parts] == [8, 8, 8, 7]
    assert [target for _, targets in parts for target in learned(targets)] == [*b"0123456789" * 3, END][1:]
