"""Tokens and supervised spans, compared with Transformers."""

import json
import random
import shutil

import pytest
from transformers import AutoTokenizer

from meshwright.data.corpus import encode
from meshwright.data.tokenizers.load import load_tokenizer
from meshwright.errors import InputError
from tests.data.samples import BYTES, CHATML, END, WORDS, learned, rows_of, save_tokenizer, write_jsonl

TURNS = [("system", "the fox"), ("user", "a"), ("assistant", "a"), ("user", "dog"), ("assistant", " naïve ")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
TEMPLATES = {
    "headers": (CHATML, "a<|done|> naïve <|done|>"),
    "trims, and has no header": (
        "{% for m in messages %}{{ m.content | trim + '</s>' if m.role == 'assistant' "
        "else '[I]' + m.content + '[/I]' }}{% endfor %}",
        "a</s>naïve</s>",
    ),
    "renders the last turn differently": (
        CHATML.replace("m.content", "('[think]' if loop.last and m.role == 'assistant' else '') + m.content"),
        "a<|done|>[think] naïve <|done|>",
    ),
    "ends no turn": (
        "{% for m in messages %}{{ m.role + ':\\n' + m.content + '\\n' }}{% endfor %}",
        "a naïve \n</s>",
    ),
}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("chat"), CHATML)


def test_the_start_token_is_not_doubled_and_the_end_token_is_learned_though_it_pads(tmp_path, chat):
    reference, tokenizer = chat
    rows = [{"text": "the fox"}, {"text": "<s>the fox</s>"}, {"prompt": "<s>the", "completion": " fox"}]
    ids = [*reference("the fox").input_ids, reference.pad_token_id]
    found = rows_of(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer, chat=False)
    assert [row[0] for row in found] == [ids] * 3
    assert [learned(row[1]) for row in found] == [ids[1:], ids[1:], ids[2:]]
    assert tokenizer.encode_prompt("the fox") == tokenizer.encode_prompt("<s>the fox") == ids[:-1]


@pytest.mark.parametrize("prefix_space", [False, True])
def test_a_long_document_has_the_tokens_of_the_whole_text(tmp_path, monkeypatch, prefix_space):
    monkeypatch.setattr(encode, "PIECE_CHARACTERS", 200)
    reference, tokenizer = save_tokenizer(tmp_path / "tokenizer", prefix_space=prefix_space)
    rng = random.Random(0)
    text = "".join(rng.choice(WORDS) + rng.choice([" ", " ", ".\n\n", "  "]) for _ in range(1000))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    ((ids, _),) = rows_of(tmp_path / "a.txt", tokenizer, seq_len=10_000)
    assert ids == [*reference(text).input_ids, reference.eos_token_id]


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_turns_and_their_end_tokens_are_learned(tmp_path, name):
    template, supervised = TEMPLATES[name]
    reference, tokenizer = save_tokenizer(tmp_path / "tokenizer", template)
    ((ids, targets),) = rows_of(write_jsonl(tmp_path / "a.jsonl", [{"messages": MESSAGES}]), tokenizer)
    added = [reference.eos_token_id] if name == "ends no turn" else []
    assert ids == reference.apply_chat_template(MESSAGES)["input_ids"] + added
    assert reference.decode(learned(targets)) == supervised


def test_a_template_that_marks_its_turns_agrees(tmp_path):
    template = (
        "{% for m in messages %}{{ '<|turn|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content + '<|done|>' }}{% endgeneration %}"
        "{% else %}{{ m.content + '<|done|>' }}{% endif %}{% endfor %}"
    )
    reference, tokenizer = save_tokenizer(tmp_path / "tokenizer", template)
    ((_, targets),) = rows_of(write_jsonl(tmp_path / "a.jsonl", [{"messages": MESSAGES}]), tokenizer)
    mask = reference.apply_chat_template(MESSAGES, return_assistant_tokens_mask=True)["assistant_masks"]
    assert [target != -100 for target in targets] == [*map(bool, mask[1:]), False]


def test_every_spelling_of_an_exchange_gives_the_same_row(tmp_path, chat):
    reference, tokenizer = chat
    user, answer = {"role": "user", "content": "the\n\nfox"}, {"role": "assistant", "content": "jumps"}
    rows = [
        {"messages": [user, answer]},
        {"messages": [user, answer | {"content": [{"type": "text", "text": "jumps"}]}]},
        {"conversations": [{"from": "human", "value": "the\n\nfox"}, {"from": "gpt", "value": "jumps"}]},
        {"prompt": "the\n\nfox", "completion": "jumps"},
        {"prompt": [user], "completion": [answer]},
        {"instruction": "the", "input": "fox", "output": "jumps", "text": "formatted"},
    ]
    first, *others = rows_of(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer)
    assert others == [first] * 5
    assert first[0] == reference.apply_chat_template([user, answer])["input_ids"]
    prompt = tokenizer.encode_prompt(user["content"], chat=True)
    assert prompt + learned(first[1]) == first[0][:-1]
    assert tokenizer.stop_ids == tuple(reference.convert_tokens_to_ids(["</s>", "<|done|>"]))


def test_turns_of_the_prompt_and_turns_of_weight_zero_are_not_learned(tmp_path, chat):
    reference, tokenizer = chat
    rows = [
        {"prompt": MESSAGES[:4], "completion": MESSAGES[4:]},
        {"messages": [*MESSAGES[:2], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]]},
    ]
    found = rows_of(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer)
    assert [reference.decode(learned(targets)) for _, targets in found] == [" naïve <|done|>"] * 2


def test_a_conversation_needs_a_template_which_the_job_can_give(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": MESSAGES[1:3]}])
    with pytest.raises(InputError, match=r"line 1: .*data\.chat_template"):
        rows_of(path)
    ((ids, targets),) = rows_of(path, chat_template="plain")
    assert (ids, learned(targets)) == ([*b"user:\na\n\nassistant:\na", END], [*b"a", END])
    (tmp_path / "t.jinja").write_text("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(InputError, match=r"line 1: .*roles must alternate"):
        rows_of(path, chat_template=str(tmp_path / "t.jinja"))


def test_the_saved_byte_tokenizer_gives_the_same_ids(tmp_path):
    text = "".join(map(chr, range(0x900))) + " <|endoftext|> 👩‍💻"
    BYTES.save(tmp_path)
    reference, again = AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(str(tmp_path))
    assert reference(text).input_ids == again.encode_prompt(text) == list(text.encode())
    assert (reference.eos_token_id, len(reference), again.vocab_size) == (END, 257, 257)
    assert reference.decode([*text.encode(), END]) == BYTES.decode([*text.encode(), END])


def test_a_saved_tokenizer_keeps_the_template_that_replaced_its_own(tmp_path, chat):
    reference, tokenizer = chat
    tokenizer.with_chat_template("plain").save(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert saved.apply_chat_template(MESSAGES[2:3], tokenize=False) == "<s>assistant:\na</s>"
    assert saved("the fox").input_ids == reference("the fox").input_ids
    assert tokenizer.render_prompt("a").endswith("<|turn|>assistant\n")


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def published(tmp_path):
    """A tokenizer's folder as Transformers 4 wrote one, with the template in the config."""
    folder = tmp_path / "source"
    save_tokenizer(folder)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"additional_special_tokens": ["<s>"]}))
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (folder / "tokenizer.model").write_bytes(b"for programs that read SentencePiece")
    return folder


def test_a_tokenizer_is_saved_as_its_own_files_even_when_they_are_gone(tmp_path, published):
    expected = files_of(published)
    (published / "README.md").write_text("Not the tokenizer's.")
    tokenizer = load_tokenizer(str(published))
    shutil.rmtree(published)
    tokenizer.save(tmp_path / "saved")
    assert files_of(tmp_path / "saved") == expected


def test_another_template_changes_only_the_files_that_hold_one(tmp_path, published):
    tokenizer = load_tokenizer(str(published)).with_chat_template("plain")
    tokenizer.save(tmp_path / "saved")
    changed = {name for name, _ in files_of(tmp_path / "saved").items() - files_of(published).items()}
    assert changed == {"tokenizer_config.json", "chat_template.jinja"}
    assert (
        "<|turn|>" not in json.loads((tmp_path / "saved/tokenizer_config.json").read_text())["chat_template"]
    )
    assert load_tokenizer(str(tmp_path / "saved")).fingerprint == tokenizer.fingerprint


def test_a_tokenizer_that_only_its_models_config_describes_loads_without_it(tmp_path, published):
    (published / "tokenizer_config.json").write_text("{}")
    (published / "special_tokens_map.json").unlink()
    (published / "config.json").write_text('{"model_type": "gpt2"}')
    tokenizer = load_tokenizer(str(published))
    tokenizer.save(tmp_path / "saved")
    assert load_tokenizer(str(tmp_path / "saved")).fingerprint == tokenizer.fingerprint


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(InputError, match="tokenizer"):
        load_tokenizer(str(tmp_path))
