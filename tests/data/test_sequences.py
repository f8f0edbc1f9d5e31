"""Packing, truncation, splits and mixtures."""

import random

import numpy as np
import pytest

from meshwright.config import DataConfig
from meshwright.data.corpus import packing
from meshwright.data.corpus.corpus import open_corpus
from meshwright.errors import InputError
from meshwright.tools.prepare import report_corpus
from tests.data.samples import BYTES, END, corpus_of, documents, learned, rows_of, write_jsonl


def labelled(ids, prompt):
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


@pytest.mark.parametrize("seq_len", [1, 2, 7, 64, 4096])
def test_packed_text_loses_no_token_and_no_target(tmp_path, seq_len):
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcé ", k=rng.randint(1, 40))) for _ in range(30)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    sequences = corpus_of(path, seq_len=seq_len).train[0]
    rows = [[*text.encode(), END] for text in texts]
    stream = [(t, [*row[1:], -100][i], i) for row in rows for i, t in enumerate(row)]
    assert len(sequences) == -(-len(stream) // seq_len)
    for index, sequence in enumerate(sequences):
        window = stream[index * seq_len : (index + 1) * seq_len]
        padding = seq_len - len(window)
        assert all(array.dtype == np.int64 for array in sequence.values())
        assert sequence["input_ids"].tolist() == [t for t, _, _ in window] + [0] * padding
        assert sequence["targets"].tolist() == [t for _, t, _ in window] + [-100] * padding
        assert sequence["position_ids"].tolist()[: len(window)] == [
            min(w[2], i) for i, w in enumerate(window)
        ]
        assert sequence["attention_mask"].tolist() == [1] * len(window) + [0] * padding
    stats = sequences.stats
    assert (stats.documents, stats.tokens, stats.supervised_tokens) == (30, len(stream), len(stream) - 30)


def test_rows_with_labels_are_packed_whole_and_tightly(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "BLOCK_SEGMENTS", 250)
    rng = random.Random(0)
    rows = [labelled([rng.randrange(999) for _ in range(rng.randint(10, 80))], 5) for _ in range(500)]
    sequences = corpus_of(write_jsonl(tmp_path / "a.jsonl", rows), None, seq_len=128).train[0]
    assert sorted(documents(sequences)) == sorted((r["input_ids"], [*r["labels"][1:], -100]) for r in rows)
    assert sequences.stats.tokens / (len(sequences) * 128) > 0.95


def test_text_among_labelled_rows_loses_no_target(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "abcdefghij"}, {"prompt": "x", "completion": "y"}])
    sequences = corpus_of(path, seq_len=4).train[0]
    assert [t for _, targets in documents(sequences) for t in learned(targets)] == [
        *b"bcdefghij",
        END,
        *b"y",
        END,
    ]


def test_unpacked_rows_of_ids_keep_their_order_and_get_no_token(tmp_path):
    rows = [
        {"input_ids": [3, 4, 5]},
        {"input_ids": [7, 8], "labels": [-100, 100_000]},
        {"input_ids": [0, 1, 2], "attention_mask": [0, 1, 1]},
    ]
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", rows), pack=False, seq_len=3)
    assert documents(corpus.train[0]) == [
        ([3, 4, 5], [4, 5, -100]),
        ([7, 8], [100_000, -100]),
        ([1, 2], [2, -100]),
    ]
    assert (len(corpus.train[0]), corpus.max_token_id) == (3, 100_000)


def test_text_without_a_tokenizer_names_the_setting(tmp_path):
    with pytest.raises(InputError, match=r"line 1: .*data\.tokenizer"):
        corpus_of(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), None)


def test_overlong_rows_follow_the_setting_and_are_counted(tmp_path):
    rows = [labelled([1, 2], 1), labelled([1, 2, 3, 4, 5], 2), labelled([1, 2, 3, 4, 5], 3), {"text": ""}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    truncated = corpus_of(path, seq_len=3).train[0]
    assert documents(truncated) == [([1, 2], [2, -100]), ([1, 2, 3], [-100, 3, -100])]
    assert (truncated.stats.truncated, truncated.stats.dropped, truncated.stats.supervised_tokens) == (
        1,
        2,
        2,
    )
    dropped = corpus_of(path, seq_len=3, overlong="drop").train[0]
    assert (dropped.stats.documents, dropped.stats.truncated, dropped.stats.dropped) == (1, 0, 3)
    assert dropped.fingerprint != truncated.fingerprint
    with pytest.raises(InputError, match=r"a\.jsonl, line 2: 5 tokens do not fit data\.seq_len=3"):
        corpus_of(path, seq_len=3, overlong="refuse")


def test_truncation_that_removes_every_supervised_token_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a long question", "completion": "yes"}])
    with pytest.raises(InputError, match=r"data\.seq_len=8 cuts off"):
        corpus_of(path, seq_len=8)


def test_a_fraction_of_one_document_is_its_last_tokens(tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghijklmnopqrs")
    corpus = corpus_of(tmp_path / "a.txt", eval_fraction=0.2)
    assert documents(corpus.train[0]) == [([*b"abcdefghijklmnop"], [*b"bcdefghijklmnop", -100])]
    assert documents(corpus.eval[""]) == [([*b"qrs", END], [*b"rs", END, -100])]


def test_a_fraction_takes_the_last_rows_of_every_source_beside_named_sets(tmp_path):
    a = write_jsonl(tmp_path / "a.jsonl", [labelled([1, i], 1) for i in range(10)])
    b = write_jsonl(tmp_path / "b.jsonl", [labelled([2, i], 1) for i in range(5)])
    corpus = corpus_of(a, train=[str(a), str(b)], eval={"b": str(b)}, eval_fraction=0.2, pack=False)
    assert [ids for ids, _ in documents(corpus.eval["fraction"])] == [[1, 8], [1, 9], [2, 4]]
    assert [len(s) for s in (*corpus.train, corpus.eval["b"])] == [8, 4, 5]
    assert corpus.weights == pytest.approx((2 / 3, 1 / 3))
    weighted = [{"path": str(a), "weight": 1}, {"path": str(b), "weight": 3}]
    assert corpus_of(a, train=weighted).weights == (0.25, 0.75)


def test_a_job_may_have_only_held_out_data(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "ab"}])
    corpus = open_corpus(DataConfig(eval=str(path), cache_dir=str(tmp_path)), BYTES)
    assert (corpus.train, corpus.weights) == ((), ())
    assert documents(corpus.eval[""]) == rows_of(path)


def test_the_report_counts_and_marks_but_passes_no_escape_to_the_terminal(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "[b]\x1b[0m", "completion": "ok"}])
    report_corpus(corpus_of(path, seq_len=20), BYTES)
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split() == ["train", "a.jsonl", "100.0%", "1", "10", "30.0%", "1", "50.0%", "0", "0"]
    assert lines[-1] == r"[b]\x1b[0m[[ok<|endoftext|>]]"
