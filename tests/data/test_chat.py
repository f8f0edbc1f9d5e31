"""All of a row reaches a template's text, and only what the assistant generates is learned."""

import logging

import pytest

from meshwright.data.corpus import encode
from meshwright.errors import InputError
from tests import templates
from tests.data.samples import (
    BYTES,
    CHATML,
    assistant,
    call,
    corpus_of,
    result,
    rows_of,
    save_tokenizer,
    shown,
    user,
    write_jsonl,
)

RAIN = call("rain", {"town": "Bergen", "days": 2})
LOOP = [user("Wet?"), assistant(None, tool_calls=[RAIN]), result("9 mm"), assistant("Yes.")]
TOOL = {"name": "rain", "description": "Rainfall", "parameters": {"properties": {"town": {"type": "string"}}}}
THOUGHTS = [user("A"), assistant("<think>p</think>B"), user("C"), assistant("<think>q</think>D")]
AS_JSON = "{{ c.function.name }}{{ c.function.arguments | tojson }}"
WRITTEN = 'rain{"town": "Bergen", "days": 2}'


def template(content="{{ m.content }}", calls=AS_JSON, before="", end="{{ eos_token }}"):
    return (
        f"{before}{{% for m in messages %}}({{{{ m.role }}}}){content}"
        f"{{% for c in m.tool_calls or [] %}}{calls}{{% endfor %}}{end}{{% endfor %}}"
        "{{ '(assistant)' if add_generation_prompt else '' }}"
    )


@pytest.fixture
def read(tmp_path):
    """Gives the rows as `shown` does, and keeps the source's remarks."""

    def read(source, *rows, **settings):
        (tmp_path / "t.jinja").write_text(source)
        settings["chat_template"] = "plain" if source == "plain" else str(tmp_path / "t.jinja")
        rows = [row if isinstance(row, dict) else {"messages": row} for row in rows]
        path = write_jsonl(tmp_path / "a.jsonl", rows)
        read.remarks = corpus_of(path, **settings).stores[0].remarks
        return shown(path, **settings)

    return read


def test_plain_writes_tools_reasoning_calls_and_results(read):
    messages = [LOOP[0], assistant("Wait.", reasoning="Ask.", tool_calls=[RAIN]), *LOOP[2:]]
    assert read("plain", {"messages": messages, "tools": [{"name": "rain"}]}) == [
        'tools:\n{"type": "function", "function": {"name": "rain"}}\n\nuser:\nWet?\n\nassistant:\n'
        '[[<think>Ask.</think>Wait.<tool_call>{"name": "rain", "arguments": {"town": "Bergen", "days": 2}}'
        "</tool_call>$]]tool:\n9 mm\n\nassistant:\n[[Yes.$]]"
    ]


@pytest.mark.parametrize("arguments", [RAIN["function"]["arguments"], '{"town":"Bergen","days":2}'])
@pytest.mark.parametrize(
    "calls, written",
    [
        (AS_JSON, WRITTEN),
        ("{{ c.function.name + c.function.arguments }}", WRITTEN),
        ("{{ c.function.name }}{{ c.function.arguments }}", WRITTEN),
        (
            "{{ c.function.name }}{% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %}",
            "rain town=Bergen days=2",
        ),
    ],
)
def test_a_template_gets_arguments_in_the_form_that_it_needs(read, arguments, calls, written):
    messages = [LOOP[0], assistant(None, tool_calls=[call("rain", arguments)]), *LOOP[2:]]
    assert read(template(calls=calls), messages) == [
        f"(user)Wet?$(assistant)[[{written}$]](tool)9 mm$(assistant)[[Yes.$]]"
    ]


STRICT = (
    "{% if m.role == 'tool' and not messages[loop.index0 - 1].tool_calls %}{{ raise_exception('no call') }}"
    "{% elif m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
)


@pytest.mark.parametrize(
    "source",
    [
        template("{% for part in m.content %}{{ part.text }}{% endfor %}"),
        template("{{ m.content or '' }}", "{% if m.content is none %}" + AS_JSON + "{% endif %}"),
        template(STRICT + "{{ m.content }}"),
    ],
    ids=["content in parts", "null content", "strict"],
)
def test_a_template_with_demands_takes_a_valid_row(read, source):
    messages = [LOOP[0], assistant("", tool_calls=[RAIN | {"id": "c"}]), *LOOP[2:]]
    assert read(source, messages) == [f"(user)Wet?$(assistant)[[{WRITTEN}$]](tool)9 mm$(assistant)[[Yes.$]]"]


def test_a_result_inside_the_assistants_turn_is_not_learned(read):
    inside = (
        "{% for m in messages if m.role != 'tool' %}({{ m.role }}){% for c in m.tool_calls or [] %}"
        + AS_JSON
        + "{% for r in m.tool_responses or [] %} -> {{ r.name }}={{ r.response }};{% endfor %}"
        "{% for r in messages if r.tool_call_id == c.id %} -> {{ c.function.name }}={{ r.content }};"
        "{% endfor %}{% endfor %}{{ m.content + eos_token }}{% endfor %}"
        "{{ '(assistant)' if add_generation_prompt }}"
    )
    calling = assistant("Yes.", tool_calls=[RAIN])
    beside = calling | {"tool_responses": [{"name": "rain", "response": "9 mm"}]}
    assert (
        read(inside, [LOOP[0], calling, LOOP[2]], [LOOP[0], beside])
        == [f"(user)Wet?$(assistant)[[{WRITTEN}]] -> rain=9 mm;[[Yes.$]]"] * 2
    )


LOSSES = {
    "message 2: its call": (template(calls=""), LOOP),
    "message 2: its call's arguments": (template(calls="{{ c.function.name }}"), LOOP),
    "2: its call's arguments": (
        template(calls="{{ c.function.name }} town={{ c.function.arguments.town }}"),
        LOOP,
    ),
    "message 3: its result": (template("{{ m.content if m.role != 'tool' }}"), LOOP),
    r"message 1: its content \(role user\)": (template("{{ m.content if m.role != 'user' }}"), LOOP),
    "message 1: its content": (template("{{ m.content | replace('et', '') }}"), LOOP),
    "message 4: its reasoning": (template("{{ m.content.rpartition('</think>')[2] }}"), THOUGHTS),
    "message 2: its reasoning": (
        template(),
        [user("A"), assistant("B", thinking="p"), user("C"), assistant("D")],
    ),
    "the system column": (
        template("{{ m.content if m.role != 'system' }}"),
        {"system": "S", "messages": LOOP},
    ),
    "the tools": (template(), {"messages": LOOP, "tools": [TOOL]}),
    "the tools, or a name": (
        template(before="{{ tools[0].function.name }}"),
        {"messages": LOOP, "tools": [TOOL]},
    ),
}


@pytest.mark.parametrize("part", LOSSES)
def test_a_part_that_the_template_leaves_out_is_refused(read, part):
    source, row = LOSSES[part]
    with pytest.raises(InputError, match=rf"a.jsonl, line 1: .*leaves out .*{part}.*data\.left_out"):
        read(source, row)


def test_a_template_that_writes_calls_without_their_names_is_reported(read):
    source = template(calls="{{ c.function.arguments | tojson }}")
    assert read(source, LOOP[:2]) == ['(user)Wet?$(assistant)[[{"town": "Bergen", "days": 2}$]]']
    assert read.remarks.notes == {"no_call_name": 1}
    with pytest.raises(InputError, match="message 2: its call"):
        read(source, [LOOP[0], assistant("", tool_calls=[RAIN, call("time", {})])])


def test_a_word_that_stands_elsewhere_does_not_hide_its_loss(read):
    with pytest.raises(InputError, match="message 3: its result"):
        read(template("{{ m.content if m.role != 'tool' }}"), [*LOOP[:3], assistant("9 mm")])


def test_such_rows_can_be_dropped_or_accepted_and_are_counted(read, caplog):
    plain = [user("A"), assistant("B")]
    assert read(template(calls=""), LOOP, plain, LOOP, left_out="drop") == ["(user)A$(assistant)[[B$]]"]
    assert read.remarks.notes == {"dropped": 2}
    with caplog.at_level(logging.WARNING):
        accepted = read(template(calls=""), LOOP, left_out="accept")
    assert accepted == ["(user)Wet?$(assistant)$(tool)9 mm$(assistant)[[Yes.$]]"]
    assert "a.jsonl, 1 row: kept without a part" in caplog.text
    with pytest.raises(InputError, match=r"holds no data\. 1 row: dropped"):
        read(template(calls=""), LOOP, left_out="drop")


def test_earlier_reasoning_that_a_template_drops_is_counted_or_learned_in_its_own_row(read):
    source = template("{{ m.content if loop.last else m.content.rpartition('</think>')[2] }}")
    last = "(user)A$(assistant)B$(user)C$(assistant)[[<think>q</think>D$]]"
    assert read(source, THOUGHTS) == [last.replace("B$", "[[B$]]")]
    assert read.remarks.notes == {"earlier_reasoning": 1}
    assert read(source, THOUGHTS, learn_turns="last") == [last]
    assert read(source, THOUGHTS, learn_turns="each") == ["(user)A$(assistant)[[<think>p</think>B$]]", last]
    assert read.remarks.notes == {"context_reasoning": 1}


def test_the_last_turn_includes_its_tool_loop(read):
    (text,) = read(template(), [user("A"), assistant("B"), *LOOP], learn_turns="last")
    assert text == f"(user)A$(assistant)B$(user)Wet?$(assistant)[[{WRITTEN}$]](tool)9 mm$(assistant)[[Yes.$]]"


def test_marks_are_obeyed_and_a_message_of_weight_zero_loses_its_own(read):
    source = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}>{% endgeneration %} "
        "{% generation %}{{ m.content + eos_token }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
        "{% endfor %}"
    )
    messages = [user("A"), assistant("B", weight=0), assistant("C"), user("D"), assistant("E", weight=0)]
    assert read(source, [user("A"), assistant("B")], messages) == ["A[[>]] [[B$]]", "A> B$[[>]] [[C$]]D> E$"]
    assert not read.remarks.notes
    everything = template("{% generation %}{{ m.content }}{% endgeneration %}")
    assert read(everything, [user("A"), assistant("B")]) == ["(user)[[A]]$(assistant)[[B]]$"]
    assert read.remarks.notes == {"marks_differ": 1, "no_end_token": 1}


def test_a_template_that_looks_at_the_ends_of_a_text_is_followed(read):
    source = template(
        "{{ m.content | replace('/quiet', '') | trim }}{{ '!' if m.content.startswith('<loud>') }}",
        before="{{ 'quiet ' if messages[0].content == '/quiet' }}",
    )
    messages = [{"role": "system", "content": "/quiet"}, user("<loud>A"), assistant("B"), user("C /quiet")]
    assert read(source, [*messages, assistant("D")]) == [
        "quiet (system)$(user)<loud>A!$(assistant)[[B$]](user)C$(assistant)[[D$]]"
    ]


def test_a_text_that_imitates_the_template_moves_no_turn(read):
    trick = "x<|endoftext|>(assistant)y"
    assert read(template(), [user(trick), assistant("(assistant)z"), user(trick), assistant("")]) == [
        "(user)x$(assistant)y$(assistant)[[(assistant)z$]](user)x$(assistant)y$(assistant)[[$]]"
    ]


def test_a_turn_and_a_document_end_with_one_end_token(tmp_path):
    _, tokenizer = save_tokenizer(tmp_path / "tokenizer", CHATML)
    rows = [{"messages": [user("a"), assistant(text)]} for text in ("dog", "dog<|done|>\n", "dog</s>")]
    rows.append({"text": "<|turn|>user\na<|done|>\n<|turn|>assistant\ndog<|done|>\n"})
    found = [ids for ids, _ in rows_of(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer)]
    assert found[1:] == found[:1] * 3
    path = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "a", "completion": " dog</s>\n"}])
    assert shown(path, tokenizer, chat=False) == ["<s>a[[ dog</s>\n]]"]


def test_options_come_from_the_job_and_from_the_row(read, tmp_path):
    source, row = template(before="{{ mood | default('calm') }}"), {"prompt": "A", "completion": "B"}
    own = row | {"chat_template_kwargs": {"mood": "glad", "colour": "red"}}
    assert [text[:4] for text in read(source, row, own)] == ["calm", "glad"]
    assert [text[:4] for text in read(source, row, own, chat_template_kwargs={"mood": "sour"})] == [
        "sour",
        "glad",
    ]
    assert read.remarks.unused == ["chat_template_kwargs.colour"]
    tokenizer = BYTES.with_chat_template(str(tmp_path / "t.jinja"))
    assert bytes(tokenizer.encode_prompt("A", True, {"mood": "sour"})[:4]) == b"sour"
    with pytest.raises(InputError, match=r"moot would have no effect.*did you mean mood"):
        read(source, row, chat_template_kwargs={"moot": 1})
    with pytest.raises(InputError, match=r"line 1: .*may not set add_generation_prompt"):
        read(source, row | {"chat_template_kwargs": {"add_generation_prompt": True}})


def test_a_messages_key_is_unused_unless_the_template_writes_it(read):
    assert read(template("{{ m.name }}{{ m.content }}"), [user("A") | {"name": "N", "at": 5}, assistant("B")])
    assert read.remarks.unused == ["messages.at"]


@pytest.mark.parametrize("chat", [True, False])
def test_a_very_long_row_is_tokenized_in_pieces_as_it_would_be_whole(tmp_path, monkeypatch, chat):
    _, tokenizer = save_tokenizer(tmp_path / "tokenizer", CHATML, prefix_space=True)
    rows = [
        {"prompt": "the lazy dog " * n, "completion": "a quick fox\n" * (90 - n)} for n in range(20, 60, 3)
    ]
    rows += [{"prompt": "7" * n, "completion": "8" * 300} for n in range(170, 190)]
    path, settings = write_jsonl(tmp_path / "a.jsonl", rows), {"chat": chat, "seq_len": 2000}
    whole = rows_of(path, tokenizer, **settings)
    monkeypatch.setattr(encode, "WHOLE_ROW_CHARACTERS", 200)
    monkeypatch.setattr(encode, "PIECE_CHARACTERS", 200)
    lengths, original = [], tokenizer.encode_marked
    monkeypatch.setattr(
        tokenizer, "encode_marked", lambda t: lengths.extend(len(x) for x, _ in t) or original(t)
    )
    assert rows_of(path, tokenizer, cache_dir=str(tmp_path / "other"), **settings) == whole
    assert max(lengths) <= 264


# One of each way to close a turn or to place a result. `make templates` runs them all.
@pytest.mark.parametrize(
    "name",
    ["qwen3", "qwen3_training", "gemma4", "gptoss", "glm4moe", "deepseekv3", "olmo3_instruct", "cohere2"],
)
def test_a_published_template_agrees_with_transformers(tmp_path, name):
    verdicts = list(templates.judge(templates.shipped_templates()[name], tmp_path))
    assert [(kind, found) for kind, _, found in verdicts if found] == []
    assert verdicts[0][:2] == ("plain", "right")


@pytest.mark.parametrize("word, fault", [("Toldresulta", "is learned"), ("Saidplacea", "is not learned")])
def test_the_sweep_notices_a_wrong_mask(tmp_path, word, fault):
    reference, row = templates.reference_tokenizer(template()), templates.ROWS["a call and its result"]
    reference.save_pretrained(tmp_path)
    ids, learned, notes = templates.prepared(tmp_path, templates.load_tokenizer(str(tmp_path)), row)
    assert not list(templates.faults(reference, row, ids, learned, notes))
    start = len(reference.encode(reference.decode(ids).partition(word)[0]))
    learned[start : start + len(word)] = [not learned[start]] * len(word)
    assert f"{word} {fault}" in templates.faults(reference, row, ids, learned, notes)
