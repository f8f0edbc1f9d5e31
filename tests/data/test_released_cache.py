"""An entry of the first release's cache is used only for rows that are still read as they were."""

import pytest

from meshwright.data.corpus import released
from meshwright.data.corpus.cache import digest
from meshwright.data.corpus.usage import stamp_files
from meshwright.errors import InputError
from tests.data.samples import BYTES, CHATML, corpus_of, save_tokenizer, write_jsonl


def as_released(path, stored_rows, tokenizer=BYTES):
    """Put an entry that holds `stored_rows` where the release would look for the tokens of `path`."""
    other = write_jsonl(path.with_name("other.jsonl"), stored_rows)
    folder = corpus_of(other, tokenizer).stores[0].folder
    reading = {"format": None, "columns": None, "token_dtype": None}
    return folder.rename(
        folder.with_name(digest(stamp_files([path]), reading, [tokenizer.fingerprint, True]))
    )


@pytest.mark.parametrize("row", [{"text": "ab"}, {"input_ids": [1, 2]}])
def test_plain_rows_are_checked_once_and_not_tokenized_again(tmp_path, monkeypatch, row):
    path = write_jsonl(tmp_path / "a.jsonl", [row | {"url": "x"}])
    folder = as_released(path, [row])
    assert corpus_of(path).stores[0].folder == folder
    monkeypatch.delattr(released, "read_pieces")
    store = corpus_of(path).stores[0]
    assert (store.folder, store.remarks.unused) == (folder, ["url"])


@pytest.mark.parametrize(
    "name, row, stored",
    [
        ("a.jsonl", {"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]}, {"input_ids": [1, 2, 3]}),
        ("a.jsonl", {"question": "Q", "answer": "A", "context": "P"}, {"question": "Q", "answer": "A"}),
        ("a.jsonl", {"text": "ab", "weight": 0}, {"text": "ab"}),
        ("a.jsonl", {"text": "a<|done|>\n"}, {"text": "a<|done|>\n</s>"}),
        ("a.jsonl.00", {"text": "ab"}, {"text": '{"text": "ab"}'}),
    ],
)
def test_rows_that_were_misread_are_tokenized_again_and_that_is_said(tmp_path, caplog, name, row, stored):
    _, tokenizer = save_tokenizer(tmp_path / "tokenizer", CHATML)
    path = write_jsonl(tmp_path / name, [row, {"text": "cd"}])
    folder = as_released(path, [stored, {"text": "cd"}], tokenizer)
    assert corpus_of(path, tokenizer).stores[0].folder != folder
    assert f"read some rows of {name} differently" in caplog.text
    assert "checkpoint.allow_changes" in caplog.text


def test_rows_with_the_same_labels_keep_their_fingerprint(tmp_path, caplog):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "2+2=", "completion": "4"}])
    as_released(path, [{"prompt": "2+2=", "completion": "4"}])
    computed_by_the_release = "d357ab7fdcee8e29caa854d66d874cb3"
    assert corpus_of(path).train[0].fingerprint == computed_by_the_release
    assert not caplog.text


def test_an_entry_does_not_hide_a_refusal(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "A", "completion": None, "text": "ab"}])
    as_released(path, [{"text": "ab"}])
    with pytest.raises(InputError, match="completion is null"):
        corpus_of(path)
