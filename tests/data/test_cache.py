"""A source is tokenized once, whatever happens meanwhile."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshwright.config.paths import cache_root
from meshwright.data.corpus import build
from meshwright.data.tokenizers.bytes import ByteTokenizer
from meshwright.errors import InputError
from tests.data.samples import END, corpus_of, rows_of, write_jsonl

TEXTS = [f"row {number}" for number in range(40)]
EXPECTED = [[*text.encode(), END] for text in TEXTS]


class Watched(ByteTokenizer):
    """Records what it encodes, and calls `before` ahead of each batch."""

    def __init__(self, before=lambda seen: None):
        self.seen, self.before = [], before

    def encode(self, texts):
        self.before(self.seen)
        self.seen += texts
        return super().encode(texts)


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(build, "BATCH_PIECES", 8)
    monkeypatch.setattr(build, "SYNC_EVERY_SEC", 0)


def test_length_packing_weights_and_splits_do_not_tokenize_again(path):
    tokenizer = Watched()
    mixture = [{"path": str(path), "weight": 2}, {"path": str(path), "weight": 1}]
    for settings in ({}, {"seq_len": 9}, {"pack": False}, {"train": mixture}, {"eval_fraction": 0.5}):
        corpus_of(path, tokenizer, **settings)
    assert tokenizer.seen == TEXTS


def test_an_edit_is_noticed_even_with_the_same_size_and_time(path):
    before, stat = corpus_of(path).train[0].fingerprint, path.stat()
    path.write_text(path.read_text().replace("row 0", "ROW 0"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert rows_of(path)[0][0] == [*b"ROW 0", END]
    assert corpus_of(path).train[0].fingerprint != before


def test_the_fingerprint_follows_content_and_shape_but_not_place(path, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    copy = shutil.copy(path, tmp_path / "elsewhere" / "b.jsonl")
    prints = [corpus_of(path, **s).train[0].fingerprint for s in ({}, {"seq_len": 9}, {"pack": False})]
    assert corpus_of(copy).train[0].fingerprint == prints[0]
    assert len(set(prints)) == 3


def test_an_interrupted_preparation_goes_on_where_it_was(tmp_path, small_batches):
    write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS[:10]])
    write_jsonl(tmp_path / "b.jsonl", [{"text": text} for text in TEXTS[10:]])

    def interrupt(seen):
        if len(seen) == 24:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        corpus_of(tmp_path / "*.jsonl", Watched(interrupt))
    (tokens,) = tmp_path.glob(".cache/**/tokens.bin")
    tokens.write_bytes(tokens.read_bytes() + b"a write that was cut short")
    tokenizer = Watched()
    assert [ids for ids, _ in rows_of(tmp_path / "*.jsonl", tokenizer)] == EXPECTED
    assert tokenizer.seen == TEXTS[24:]


def test_a_late_id_that_needs_four_bytes_is_kept(tmp_path, small_batches):
    rows = [[1, 2]] * 20 + [[3, 70_000]]
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": ids} for ids in rows])
    assert [ids for ids, _ in rows_of(path, None)] == rows


def test_jobs_that_start_together_tokenize_once(path, small_batches):
    tokenizer = Watched()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: [ids for ids, _ in rows_of(path, tokenizer)], range(4)))
    assert results == [EXPECTED] * 4
    assert tokenizer.seen == TEXTS


def test_a_file_that_changes_during_preparation_is_refused(path):
    with pytest.raises(InputError, match="changed while"):
        corpus_of(path, Watched(lambda seen: path.write_text('{"text": "other"}')))


@pytest.mark.parametrize("name", ["tokens.bin", "manifest.json", "segments.bin"])
def test_a_damaged_entry_is_built_again(path, name):
    rows_of(path)
    for file in path.parent.glob(f".cache/**/{name}"):
        file.write_bytes(file.read_bytes()[:10])
    assert [ids for ids, _ in rows_of(path)] == EXPECTED


def test_an_unusable_cache_folder_names_the_setting(path):
    with pytest.raises(InputError, match=r"data\.cache_dir"):
        corpus_of(path, cache_dir=str(path))


def test_the_cache_folder_comes_from_the_setting_then_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "own"))
    assert (cache_root(str(tmp_path)), cache_root(None)) == (tmp_path, tmp_path / "own")
    monkeypatch.delenv("MESHWRIGHT_CACHE")
    assert cache_root(None) == tmp_path / "xdg" / "meshwright"


def test_bytes_of_jsonl_need_no_heavy_library(path):
    script = (
        "import sys; from meshwright.config import DataConfig\n"
        "from meshwright.data.corpus.corpus import open_corpus\n"
        "from meshwright.data.tokenizers.load import load_tokenizer\n"
        "config = DataConfig(train=sys.argv[1], cache_dir=sys.argv[2])\n"
        "open_corpus(config, load_tokenizer('bytes'), progress=True)\n"
        "print({'torch', 'transformers', 'pyarrow'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script, path, path.parent], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("set()\n", "Preparing a.jsonl (0.0 MB)\n")
