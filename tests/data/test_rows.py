"""A row is read as it was meant: its kind, its passages and its marks."""

import pyarrow as pa
import pyarrow.parquet
import pytest

from meshwright.errors import InputError
from tests.data.samples import assistant, call, corpus_of, learned, rows_of, shown, user, write_jsonl

PAIR = {"prompt": "A", "completion": "B"}
PLAIN = {"chat_template": "plain"}


@pytest.fixture(params=["jsonl", "parquet"])
def save(request, tmp_path):
    def save(*rows):
        if request.param == "jsonl":
            return write_jsonl(tmp_path / "a.jsonl", rows)
        pyarrow.parquet.write_table(pa.Table.from_struct_array(pa.array(rows)), tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    return save


@pytest.mark.parametrize(
    "mark",
    [
        *({"weight": 0}, {"weight": 0.0}, {"train": False}, {"training": False}, {"loss": False}),
        *({"loss_scale": 0}, {"loss": "false"}, {"masked": True}),
    ],
    ids=str,
)
def test_a_marked_message_is_not_learned(save, mark):
    path = save({"messages": [user("A"), assistant("B", **mark), user("C"), assistant("D")]})
    assert shown(path, **PLAIN) == ["user:\nA\n\nassistant:\nB$user:\nC\n\nassistant:\n[[D$]]"]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss": False}], ids=str)
def test_a_marked_row_is_dropped_and_counted(save, mark):
    path = save(PAIR | mark, {"text": "C"} | mark, {"prompt": "D", "completion": "E", "label": True})
    assert shown(path) == ["D[[E$]]"]
    corpus = corpus_of(path)
    assert (corpus.train[0].stats.dropped, corpus.stores[0].remarks.notes) == (2, {"marked": 2})


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask", "loss_scale"])
@pytest.mark.parametrize("columns", [None, {"input_ids": "input_ids"}])
def test_a_mask_of_tokens_is_obeyed(save, name, columns):
    row = {"input_ids": [5, 6, 7, 8, 9], name: [0, 0, 1, 1, 1]}
    found = rows_of(save(row, row | {"labels": [5, 6, 7, -100, 9]}), None, columns=columns)
    assert [learned(targets) for _, targets in found] == [[7, 8, 9], [7, 9]]


def said(content, **fields):
    question = [{"type": "text", "text": "A"}] if isinstance(content, list) else "A"
    return {"messages": [user(question), assistant(content, **fields)]}


REFUSED = {
    "label = False rates.*kto": PAIR | {"label": False},
    "label = 0 rates": PAIR | {"label": 0},
    "kto_tag = False": said("B") | {"kto_tag": False},
    "message 2 has weight = 0.5": said("B", weight=0.5),
    "train_detail of message 2": said(
        "BC", train_detail=[{"begin_offset": 0, "end_offset": 0, "train": False}]
    ),
    "only some parts of message 2": said([{"type": "text", "text": "B", "train": False}, {"text": "C"}]),
    "segments marks": {"text": "AB", "segments": [{"label": False, "text": "A"}]},
    "completion_mask marks tokens": PAIR | {"completion_mask": [0, 1]},
    "loss_scale holds 0.5": {"input_ids": [1, 2], "loss_scale": [1, 0.5]},
    "completion_mask has 1 values": {"input_ids": [1, 2], "completion_mask": [1]},
    "has images, .* text only": said("B") | {"images": ["a.png"]},
    "has audio, .* text only": said("B", audio={"id": "x"}),
    "is image_url, .* text only": said([{"type": "image_url", "image_url": {"url": "a.png"}}]),
    "is input_audio": said([{"type": "input_audio"}]),
    "the type 'tool_use'": said([{"type": "tool_use", "name": "f"}]),
    "not valid JSON": said(None, tool_calls=[call("f", '{"a": ')]),
    "needs a name": said(None, tool_calls=[{"id": "x"}]),
    "different texts": said("B", reasoning="p", thinking="q"),
    "message 2 needs a role and content": said(None),
    "completion is null": {"prompt": "A", "completion": None, "text": "A?"},
    "output is null": {"instruction": "A", "output": None, "text": "A?"},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_obeyed_is_refused(save, cause):
    with pytest.raises(InputError, match=rf"(line|row) 1: .*{cause}"):
        corpus_of(save(REFUSED[cause]), **PLAIN)


def test_a_rating_in_a_csv_file_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,label\nA,B,True\nA,C,False\n")
    with pytest.raises(InputError, match="line 3: label = False"):
        corpus_of(tmp_path / "a.csv")


def test_a_texts_class_is_no_rating_and_named_columns_leave_an_image_aside(save):
    assert shown(save({"text": "AB", "label": 0})) == ["A[[B$]]"]
    assert shown(save({"text": "AB", "image": "a.png"}), columns={"text": "text"}) == ["A[[B$]]"]


def test_a_table_of_several_kinds_of_row_keeps_each_kind(save):
    assert shown(save(PAIR, {"text": "CD"}, {"question": "E", "answer": "F"})) == [
        "A[[B$]]",
        "C[[D$]]",
        "E[[F$]]",
    ]


@pytest.mark.parametrize(
    "row, prompt",
    [
        ({"question": "Q", "answer": "B", "context": "P"}, "Q\n\nP"),
        ({"question": "Q", "answer": "B", "passages": ["P", "R"]}, "Q\n\nP\n\nR"),
        ({"prompt": "Q", "completion": "B", "passage": "P"}, "Q\n\nP"),
        ({"prompt": "P: Q", "completion": "B", "context": "P"}, "P: Q"),
        ({"instruction": "P: Q", "output": "B", "input": "P"}, "P: Q\n\nP"),
    ],
)
def test_a_passage_is_in_the_prompt(save, row, prompt):
    assert shown(save(row)) == [f"{prompt}[[B$]]"]


def test_columns_and_keys_without_effect_are_named(save):
    messages = [{"role": "system", "content": "S"}, user("A") | {"lang": "en", "weight": 1}, assistant("B")]
    path = save({"messages": messages, "system": "other", "id": 7, "text": "x", "weight": 2.5})
    assert corpus_of(path, **PLAIN).stores[0].remarks.unused == [
        *("id", "messages.lang", "messages.weight (role user)", "system", "text", "weight")
    ]


def test_deeply_nested_arguments_are_refused(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [said(None, tool_calls=[call("f", '{"a":' * 600 + "1" + "}" * 600)])]
    )
    with pytest.raises(InputError, match=r"line 1: .*nested too deeply"):
        corpus_of(path, **PLAIN)
