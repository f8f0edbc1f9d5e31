"""Random conversations give the same tokens in every spelling and through every kind of file."""

import csv
import json
import random

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.data.samples import BYTES, assistant, call, corpus_of, result, shown, user, write_jsonl

ROWS = 12
TEXTS = [
    "Hi",
    "naïve 👩‍💻",
    'a "quote"',
    "two\nlines",
    "42",
    '{"a":1}',
    "a/b\\c",
    " spaced ",
    "2024-05-01 or so",
]
# A typed table has one order of keys and one type for each, so each function has arguments of its own.
FUNCTIONS = {
    "rain": lambda rng: {"town": rng.choice(TEXTS), "mm": rng.choice([3, 2.5])},
    "book": lambda rng: {
        "day": "2024-05-01",
        "seats": [rng.randrange(9)],
        "who": {"adult": rng.random() < 0.5},
    },
    "time": lambda rng: {},
}
# It writes all that it is given, so that any difference shows.
TEMPLATE = (
    "{{ mood | default('') }}{{ tools | tojson }}{% for m in messages %}({{ m.role }})"
    "{{ m.reasoning_content }}|{{ m.content }}|{{ m.name }}{{ m.tool_call_id }}"
    "{{ m.tool_calls | tojson if m.tool_calls is defined }}{{ eos_token }}{% endfor %}"
    "{{ '(assistant)' if add_generation_prompt }}"
)


def schema(name):
    properties = {key: {"description": key} for key in FUNCTIONS[name](random.Random(0))}
    return {
        "name": name,
        "description": "Does it.",
        "parameters": {"type": "object", "properties": properties},
    }


def conversation(rng):
    """A row as Transformers documents it, with the ids that calls get when they have none."""
    messages = [{"role": "system", "content": rng.choice(TEXTS)}] if rng.random() < 0.5 else []
    count = 0
    for _ in range(rng.randint(1, 3)):
        messages.append(user(rng.choice(TEXTS)))
        for _ in range(rng.choice([0, 0, 1, 2])):
            names = rng.sample(list(FUNCTIONS), rng.randint(1, 2))
            calls = [
                {"id": f"call{count + n:05}"} | call(f, FUNCTIONS[f](rng)) for n, f in enumerate(names, 1)
            ]
            count += len(calls)
            messages.append(assistant(rng.choice(["", "Wait."]), tool_calls=calls))
            messages += [
                result(rng.choice(TEXTS), name=c["function"]["name"], tool_call_id=c["id"]) for c in calls
            ]
        fields = rng.choice([{}, {"reasoning_content": rng.choice(TEXTS)}, {"weight": 0}])
        messages.append(assistant(rng.choice(TEXTS), **fields))
    messages[-1].pop("weight", None)
    row = {"messages": messages}
    if count:
        row["tools"] = [
            {"type": "function", "function": schema(name)} for name in FUNCTIONS if rng.random() < 0.7
        ]
    return row | ({"chat_template_kwargs": {"mood": "glad"}} if rng.random() < 0.3 else {})


def renamed(message, **names):
    return {names.get(key, key): value for key, value in message.items()}


def openai(row):
    messages = json.loads(json.dumps(row["messages"]))
    for message in messages:
        message.pop("name", None)
        message["content"] = message["content"] or None
        for function in (made["function"] for made in message.get("tool_calls", ())):
            function["arguments"] = json.dumps(function["arguments"], separators=(",", ":"))
    return row | {"messages": [renamed(m, reasoning_content="reasoning") for m in messages]}


def flattened(row, roles, grouped):
    """Each call as a message of its own, or with `grouped` those of a turn as one, and no ids."""
    for message in row["messages"]:
        kept = {k: v for k, v in message.items() if k not in ("tool_calls", "tool_call_id", "name")}
        functions = [call["function"] for call in message.get("tool_calls", ())]
        if message["content"]:
            yield kept | {"role": roles.get(message["role"], message["role"])}
        for value in [functions] if grouped and len(functions) > 1 else functions:
            yield {"role": roles["call"], "content": json.dumps(value)}


def sharegpt(row):
    roles = {"user": "human", "assistant": "gpt", "tool": "observation", "call": "function_call"}
    turns = [renamed(turn, role="from", content="value") for turn in flattened(row, roles, grouped=True)]
    system = turns.pop(0)["value"] if turns[0]["from"] == "system" else ""
    tools = json.dumps([tool["function"] for tool in row["tools"]]) if "tools" in row else ""
    others = {key: value for key, value in row.items() if key != "messages"}
    return others | {"conversations": turns, "system": system, "tools": tools}


def swift(row):
    turns = flattened(row, {"tool": "tool_response", "call": "tool_call"}, grouped=False)
    return row | {"messages": [renamed(turn, weight="loss") for turn in turns]}


def in_parts(row, roles=("system", "user", "assistant", "tool")):
    def parts(text):
        return [{"type": "text", "text": text[:2]}, {"type": "text", "value": text[2:]}]

    return row | {
        "messages": [
            m | {"content": parts(m["content"])} if m["role"] in roles else m for m in row["messages"]
        ]
    }


def with_empty_fields(row):
    empty = {"tool_calls": [], "reasoning_content": "", "name": None, "function_call": None, "refusal": None}
    messages = [empty | message for message in row["messages"]]
    return {"tools": None, "images": [], "system": None, "text": None} | row | {"messages": messages}


SPELLINGS = {
    "transformers": lambda row: row,
    "openai": openai,
    "sharegpt": sharegpt,
    "ms-swift": swift,
    "parts": in_parts,
    "empty fields": with_empty_fields,
}


def table(rows):
    return pa.Table.from_struct_array(pa.array(rows))


def parquet(folder, rows):
    pyarrow.parquet.write_table(table(rows), folder / "a.parquet")
    return str(folder / "a.parquet")


def arrow(folder, rows):
    pyarrow.feather.write_feather(table(rows), folder / "a.arrow")
    return str(folder / "a.arrow")


def cells(folder, rows):
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, sorted({key for row in rows for key in row}))
        writer.writeheader()
        for row in rows:
            writer.writerow({k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()})
    return str(folder / "a.csv")


def dataset(folder, rows):
    write_jsonl(folder / "train.jsonl", rows)
    return {"dataset": str(folder)}


def dataset_exports(folder, rows):
    loaded = datasets.load_dataset(dataset(folder, rows)["dataset"], split="train")
    loaded.to_parquet(folder / "a.parquet")
    loaded.save_to_disk(folder / "saved")
    return [str(folder / "a.parquet"), str(folder / "saved")]


def dataset_from_list(folder, rows):
    keys = {key: None for row in rows for key in row}
    datasets.Dataset.from_list([keys | row for row in rows]).to_parquet(folder / "a.parquet")
    return str(folder / "a.parquet")


ROUTES = {
    "jsonl": lambda folder, rows: str(write_jsonl(folder / "a.jsonl", rows)),
    "padded jsonl": lambda folder, rows: str(write_jsonl(folder / "a.jsonl", table(rows).to_pylist())),
    "csv": cells,
    "parquet": parquet,
    "arrow": arrow,
    "datasets": dataset,
    "exports of datasets": dataset_exports,
    "a list in datasets": dataset_from_list,
}
# Older pyarrow sorts the keys of Python rows, so these files would not hold the conversations as they are.
if pa.array([{"b": 0, "a": 0}]).type.names != ["b", "a"]:
    REORDERING = {"padded jsonl", "parquet", "arrow", "a list in datasets"}
else:
    REORDERING = set()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    tokenizer = BYTES.with_chat_template(str(tmp_path / "t.jinja"))

    def read(route, rows):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        sources = ROUTES[route](folder, rows)
        sources = sources if isinstance(sources, list) else [sources]
        return [shown(tmp_path / "any", tokenizer, train=source, seq_len=8192) for source in sources]

    return read


def expected(row):
    """What the template writes, worked out without it."""
    text = row.get("chat_template_kwargs", {}).get("mood", "") + json.dumps(row.get("tools") or None)
    for m in row["messages"]:
        body = (
            f"{m.get('reasoning_content', '')}|{m['content']}|{m.get('name', '')}{m.get('tool_call_id', '')}"
        )
        body += json.dumps(m["tool_calls"], ensure_ascii=False) + "$" if "tool_calls" in m else "$"
        text += f"({m['role']})" + (
            f"[[{body}]]" if m["role"] == "assistant" and m.get("weight", 1) else body
        )
    return text


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_tokens_through_every_route(read, spelling):
    rng = random.Random(spelling)
    rows = [conversation(rng) for _ in range(ROWS)]
    for route in sorted(ROUTES.keys() - REORDERING):
        for found in read(route, [SPELLINGS[spelling](row) for row in rows]):
            assert found == [expected(row) for row in rows], route


def test_content_that_mixes_text_and_parts_comes_through_datasets(read):
    rows = [{"messages": [user(text), assistant(text)]} for text in TEXTS]
    mixed = [in_parts(row, ["user"]) for row in rows]
    assert read("exports of datasets", mixed) == [[expected(row) for row in rows]] * 2


def test_a_date_and_a_table_of_columns_are_read_as_they_were_written(read):
    row = {"messages": [user("When?"), assistant("2024-05-01")]}
    assert read("datasets", [{"prompt": "When?", "completion": "2024-05-01"}]) == [[expected(row)]]
    columns = {"messages": {"role": ["user", "assistant"], "content": ["When?", "2024-05-01"]}}
    assert read("parquet", [columns]) == [[expected(row)]]
    assert read("csv", [{"prompt": row["messages"][:1], "completion": row["messages"][1:]}]) == [
        [expected(row)]
    ]


def test_the_older_spelling_of_a_call_is_the_same_call(read):
    function = {"name": "time", "arguments": "{}"}
    older = [
        user("A"),
        assistant(None, function_call=function),
        {"role": "function", "name": "time", "content": "9"},
    ]
    newer = [user("A"), assistant(None, tool_calls=[function]), result(9)]
    ((one, other),) = read(
        "jsonl",
        [{"messages": older, "functions": [schema("time")]}, {"messages": newer, "tools": [schema("time")]}],
    )
    assert one == other


def test_a_null_argument_is_kept_unless_it_may_be_padding_and_that_is_said(read, tmp_path):
    rows = [{"messages": [user("A"), assistant("", tool_calls=[call("f", {"a": 1, "b": None})])]}]
    for route, spelled in (("jsonl", rows), ("datasets", rows), ("parquet", [openai(rows[0])])):
        assert '{"a": 1, "b": null}' in read(route, spelled)[0][0]
    assert '{"a": 1}' in read("parquet", rows)[0][0]
    corpus = corpus_of(tmp_path / "any", train=parquet(tmp_path, rows), chat_template="plain")
    assert corpus.stores[0].remarks.notes == {"padded_arguments": 1}
