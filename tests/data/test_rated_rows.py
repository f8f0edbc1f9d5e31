"""Pairs and labelled rows, in the spellings and the file formats that datasets use."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from meshwright.config import DataConfig
from meshwright.data.corpus.answers import answer_of
from meshwright.data.corpus.corpus import open_corpus
from meshwright.errors import InputError
from meshwright.tools.prepare import _marked_text, report_corpus
from tests.data.samples import BYTES, assistant, user, write_jsonl

CHAT = BYTES.with_chat_template("plain")
SYSTEM = {"role": "system", "content": "Be"}
PAIR = {"prompt": "Q", "chosen": "yes", "rejected": "no"}
AS_CHAT = ["user:\nQ\n\nassistant:\n[[yes$]]", "user:\nQ\n\nassistant:\n[[no$]]"]
WITH_SYSTEM = [f"system:\nBe\n\n{text}" for text in AS_CHAT]
EARLIER = "user:\nP\n\nassistant:\nso$"
WHOLE = {"chosen": [user("Q"), assistant("yes")], "rejected": [user("Q"), assistant("no")]}


def opened(path, kind="pairs", tokenizer=BYTES, **settings):
    config = DataConfig(train=str(path), cache_dir=str(path.parent / ".cache"), **settings)
    return open_corpus(config, tokenizer, kind)


def text_of(arrays, tokenizer):
    ids, learned = answer_of(arrays)
    return _marked_text(ids.tolist(), learned.tolist(), tokenizer, short=False).replace(BYTES.END, "$")


def pairs_of(corpus, tokenizer=BYTES):
    keys = ("input_ids", "attention_mask", "targets")
    return [text_of({k: row[k][side] for k in keys}, tokenizer) for row in corpus.train[0] for side in (0, 1)]


def saved(folder, rows, ending):
    path = folder / f"rows.{ending}"
    if ending == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif ending == "csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            cells = [[v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows]
            csv.writer(file).writerows([list(rows[0]), *cells])
    else:
        write_jsonl(path, rows)
    return path


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "tokenizer", "expected"),
    [
        (PAIR, BYTES, ["Q[[yes$]]", "Q[[no$]]"]),
        (PAIR, CHAT, AS_CHAT),
        ({"chosen": "Q: yes", "rejected": "Q: no"}, CHAT, ["Q: [[yes$]]", "Q: [[no$]]"]),
        ({"prompt": [user("Q")], "chosen": [assistant("yes")], "rejected": [assistant("no")]}, CHAT, AS_CHAT),
        (WHOLE, CHAT, AS_CHAT),
        (WHOLE | {"prompt": "Q", "messages": WHOLE["chosen"]}, CHAT, AS_CHAT),  # As UltraFeedback has it.
        (WHOLE | {"prompt": [user("Q")]}, CHAT, AS_CHAT),
        (WHOLE | {"prompt": [SYSTEM]}, CHAT, WITH_SYSTEM),
        (WHOLE | {"prompt": [SYSTEM, user("Q")]}, CHAT, WITH_SYSTEM),
        ({key: [SYSTEM, *WHOLE[key]] for key in WHOLE} | {"prompt": [user("Q")]}, CHAT, WITH_SYSTEM),
        ({"instruction": "", "input": "Q", "chosen": "yes", "rejected": "no"}, CHAT, AS_CHAT),
        (PAIR | {"history": [["P", "so"]]}, CHAT, [EARLIER + text for text in AS_CHAT]),
        (
            {"chosen": [user("P") | {"name": "x"}, assistant("so"), *WHOLE["chosen"]]}
            | {"rejected": [user("P"), assistant("so"), *WHOLE["rejected"]]},
            CHAT,
            [EARLIER + text for text in AS_CHAT],
        ),
        ({"system": "Be", "question": "Q", "chosen": "yes", "rejected": "no"}, CHAT, WITH_SYSTEM),
        (
            {"conversations": [{"from": "human", "value": "Q"}]}
            | {key: {"from": "gpt", "value": PAIR[key]} for key in ("chosen", "rejected")},
            CHAT,
            AS_CHAT,
        ),
        ({"prompt_ids": [81], "chosen_ids": [97, 98], "rejected_ids": [97]}, BYTES, ["Q[[ab]]", "Q[[a]]"]),
        ({"chosen_ids": [81, 32, 97], "rejected_ids": [81, 32, 98, 99]}, BYTES, ["Q [[a]]", "Q [[bc]]"]),
    ],
)
def test_a_pair_is_read_from_each_spelling(tmp_path, row, tokenizer, expected, ending):
    assert pairs_of(opened(saved(tmp_path, [row], ending), tokenizer=tokenizer), tokenizer) == expected


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "no", "label": False},
        {"instruction": "Q", "output": "no", "kto_tag": 0},
        {"messages": WHOLE["rejected"], "label": False},
    ],
)
def test_a_labelled_row_is_read_from_each_spelling(tmp_path, row, ending):
    (sample,) = opened(saved(tmp_path, [row], ending), "labelled", CHAT).train[0]
    assert (text_of(sample, CHAT), sample["label"]) == (AS_CHAT[1], False)


def test_a_label_does_not_rate_the_history(tmp_path):
    row = {"instruction": "Q", "output": "no", "history": [["P", "so"]], "kto_tag": False}
    (sample,) = opened(saved(tmp_path, [row], "jsonl"), "labelled", CHAT).train[0]
    assert text_of(sample, CHAT) == EARLIER + AS_CHAT[1]


def test_pairs_of_messages_that_cannot_be_meant_are_dropped_noted_or_refused(tmp_path):
    empty = WHOLE | {"chosen": [user("Q"), assistant("")]}
    two_questions = {key: [SYSTEM, user(key), assistant("so")] for key in WHOLE}
    corpus = opened(saved(tmp_path, [empty, two_questions], "jsonl"), tokenizer=CHAT)
    assert (corpus.train[0].stats.dropped, corpus.stores[0].remarks.notes) == (1, {"no_prompt": 1})
    answered = {"messages": WHOLE["chosen"], "chosen": "yes", "rejected": "no"}
    with pytest.raises(InputError, match="the prompt ends with an answer"):
        opened(saved(tmp_path, [answered], "json"), tokenizer=CHAT)


def test_named_columns_and_margins(tmp_path):
    path = saved(tmp_path, [{"task": "Q", "best": "yes", "worst": "no", "margin": 0.5}], "csv")
    corpus = opened(path, columns={"prompt": "task", "chosen": "best", "rejected": "worst"})
    assert (pairs_of(corpus), corpus.train[0][0]["margin"]) == (["Q[[yes$]]", "Q[[no$]]"], 0.5)


def test_long_answers_keep_their_end_and_equal_pairs_are_dropped_and_counted(tmp_path, capsys):
    rows = [
        PAIR | {"chosen": "yes, of course"},
        PAIR | {"rejected": "yes"},
        PAIR | {"chosen": "maybe so", "rejected": "maybe not"},
        PAIR | {"prompt": "Far too long"},
        PAIR | {"rejected": ""},
        PAIR | {"train": False},
    ]
    corpus = opened(write_jsonl(tmp_path / "rows.jsonl", rows), seq_len=6)
    stats = corpus.train[0].stats
    assert pairs_of(corpus) == ["Q[[yes,$]]", "Q[[no$]]"]
    assert (stats.documents, stats.truncated, stats.dropped, stats.equal) == (1, 1, 5, 3)
    report_corpus(corpus, BYTES)
    shown = capsys.readouterr().out
    assert "3 of the rows are dropped because the two answers are equal" in shown
    assert "Chosen:\nQ[[yes,<|endoftext|>]]\n\nRejected:\nQ[[no<|endoftext|>]]" in shown
    with pytest.raises(InputError, match=r"line 1: 16 tokens do not fit data\.seq_len=6"):
        opened(tmp_path / "rows.jsonl", seq_len=6, overlong="refuse")


def test_a_held_out_fraction_parts_no_pair(tmp_path):
    rows = [PAIR | {"prompt": str(number)} for number in range(10)]
    corpus = opened(write_jsonl(tmp_path / "rows.jsonl", rows), eval_fraction=0.3)
    assert [BYTES.decode(row["input_ids"][:, 0]) for row in corpus.eval[""]] == ["77", "88", "99"]
    assert len(corpus.train[0]) == 7


def test_a_pair_whose_prompt_is_in_an_unknown_column_is_noted(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "Q", "chosen": "yes", "rejected": "no"}])
    remarks = opened(path).stores[0].remarks
    assert (remarks.notes, remarks.unused) == ({"no_prompt": 1}, ["problem"])


@pytest.mark.parametrize(
    ("row", "kind", "settings", "message"),
    [
        (PAIR, "documents", {}, 'line 1: the row holds a pair .* task.name = "dpo" or "reward"'),
        (PAIR, "labelled", {}, 'task.name = "dpo" or "reward"'),
        ({"prompt": "Q", "completion": "A", "label": True}, "pairs", {}, 'task.name = "kto"'),
        ({"prompt": "Q", "completion": "A", "label": False}, "documents", {}, 'task.name = "kto"'),
        ({"prompt": "Q", "completion": "A"}, "labelled", {}, 'task.name = "language" or "distill"'),
        ({"prompt": "Q", "completion": "A", "label": 3}, "labelled", {}, "label must be true or false"),
        (PAIR | {"margin": "wide"}, "pairs", {}, "margin must be a finite number"),
        (PAIR | {"rejected": None}, "pairs", {}, "rejected is null"),
        ({"chosen_ids": [1, -2], "rejected_ids": [1]}, "pairs", {}, "chosen_ids holds -2"),
        (PAIR | {"rejected": "yes"}, "pairs", {}, "the answers of each pair are equal"),
        (PAIR, "pairs", {"pack": True}, "data.pack=true would have no effect"),
    ],
)
def test_a_wrong_row_is_refused_with_its_cause(tmp_path, row, kind, settings, message):
    with pytest.raises(InputError, match=message):
        opened(write_jsonl(tmp_path / "rows.jsonl", [row]), kind, **settings)
