"""Every chat template that the installed TRL ships, on conversations of every kind.

python -m tests.templates [NAME ...]

meshwright reads each conversation from a file, as for a user. The judge shares no code with it: each part
of a conversation is a word that occurs once, and the reference is Transformers' `apply_chat_template`.
"""

import copy
import importlib.metadata
import importlib.util
import itertools
import json
import logging
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import tokenizers
from transformers import PreTrainedTokenizerFast

from meshwright.config import DataConfig
from meshwright.data.corpus.corpus import open_corpus
from meshwright.data.tokenizers.load import load_tokenizer
from meshwright.errors import InputError

EOS = "<|end-of-text|>"
TOKEN = re.compile(r"<[|\uff5c][^<>\s'\"{}]+>|<[\w/]+\|>|</?[a-z_]+>|\[/?[A-Z_]{3,}\]")
WORD = re.compile(r"(?:Told|Said|Mused)[a-z]+|7[0-9]{4}7")


def user(word):
    return {"role": "user", "content": f"Told{word} ask?"}


def answer(word, **fields):
    return {"role": "assistant", "content": f"Said{word} reply.", **fields}


def calls(*words, **fields):
    arguments = [{"place": f"Saidplace{word}", "count": 700007 + 10 * ord(word)} for word in words]
    made = [
        {
            "id": f"abcdefgh{word}",
            "type": "function",
            "function": {"name": f"find_{word}", "arguments": given},
        }
        for word, given in zip(words, arguments, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made, **fields}


def result(word):
    return {
        "role": "tool",
        "content": f"Toldresult{word}",
        "name": f"find_{word}",
        "tool_call_id": f"abcdefgh{word}",
    }


def tool(word):
    properties = {
        "place": {"type": "string", "description": f"Toldwhere{word}"},
        "count": {"type": "integer", "description": f"Toldhowmany{word}"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["place"]}
    function = {"name": f"find_{word}", "description": f"Toldtool{word}", "parameters": parameters}
    return {"type": "function", "function": function}


SYSTEM, TOOLS = {"role": "system", "content": "Toldsystem rule."}, [tool("a"), tool("b")]
LOOP = [user("a"), calls("a"), result("a"), calls("b"), result("b"), answer("a"), user("b"), answer("b")]
ROWS = {
    "plain": {"messages": [user("a"), answer("a"), user("b"), answer("b")]},
    "system text": {"messages": [SYSTEM, user("a"), answer("a")]},
    "reasoning": {
        "messages": [
            *(user("a"), answer("a", reasoning_content="Museda so.")),
            *(user("b"), answer("b", reasoning_content="Musedb so.")),
        ]
    },
    "reasoning in the content": {
        "messages": [user("a"), answer("a", content="<think>\nMuseda so.\n</think>\n\nSaida reply.")]
    },
    "one call": {"messages": [user("a"), calls("a")], "tools": TOOLS},
    "a call and its result": {"messages": [user("a"), calls("a"), result("a"), answer("a")]},
    "parallel calls": {
        "messages": [user("a"), calls("a", "b"), result("a"), result("b"), answer("a")],
        "tools": TOOLS,
    },
    "a tool loop": {"messages": [SYSTEM, *LOOP], "tools": TOOLS},
    "text beside a call": {
        "messages": [user("a"), calls("a", content="Saidfirst wait."), result("a"), answer("a")],
        "tools": TOOLS,
    },
}


def reference_tokenizer(template):
    """Bytes, and as special tokens all that the template writes like one."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(TOKEN.findall(template))))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|start-of-text|>", eos_token=EOS, chat_template=template
    )


def spellings(messages):
    """The messages as a user of Transformers might give them: arguments as a string, content in parts."""
    for as_string, in_parts in itertools.product((False, True), repeat=2):
        spelled = copy.deepcopy(messages)
        for message in spelled:
            for call in message.get("tool_calls", ()) if as_string else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if in_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        yield spelled


def render(reference, messages, tools, **options):
    try:
        return reference.apply_chat_template(messages, tools=tools, tokenize=False, **options)
    except Exception:
        return None


def missing(row, text):
    """The row's words that are not in the text."""
    names = re.findall(r"find_\w", json.dumps(row))
    return {word for word in (*WORD.findall(json.dumps(row)), *names) if word not in text}


def is_garbled(text):
    return any(sign in text for sign in ("'type': 'text'", '"type": "text"', '\\"place\\"', "{'place'"))


def whole_spellings(reference, row):
    """The spellings that Transformers renders with nothing missing but an earlier turn's reasoning."""
    may_lack = {"Museda"} if "Musedb" in json.dumps(row) else set()
    texts = [
        (messages, render(reference, messages, row.get("tools"))) for messages in spellings(row["messages"])
    ]
    return [
        (m, text) for m, text in texts if text and missing(row, text) <= may_lack and not is_garbled(text)
    ]


def prepared(folder, tokenizer, row):
    """The ids that meshwright makes of a row, whether each is learned, and its notes."""
    path = Path(tempfile.mkdtemp(dir=folder)) / "row.jsonl"
    path.write_text(json.dumps(row))
    corpus = open_corpus(DataConfig(train=str(path), cache_dir=str(folder), seq_len=1 << 14), tokenizer)
    sequence = corpus.train[0][0]
    length = sequence["attention_mask"].sum()
    learned = [False, *(sequence["targets"][: length - 1] != -100).tolist()]
    return sequence["input_ids"][:length].tolist(), learned, corpus.stores[0].remarks.notes


def learned_runs(reference, ids, learned):
    groups = itertools.groupby(zip(ids, learned, strict=True), key=lambda pair: pair[1])
    return [[token for token, _ in run] for is_learned, run in groups if is_learned]


def faults(reference, row, ids, learned, notes):
    """What is wrong with a row that meshwright accepted."""
    text, runs = reference.decode(ids), learned_runs(reference, ids, learned)
    taught = "\0".join(map(reference.decode, runs))
    if lost := missing(row, text) - ({"Museda"} if "earlier_reasoning" in notes else set()):
        yield f"{sorted(lost)} did not reach the text"
    if is_garbled(text):
        yield "a value is written as Python, or quoted twice"
    whole = whole_spellings(reference, row)
    messages = next((m for m, expected in whole if text in (expected, expected + EOS)), None)
    if whole and messages is None:
        yield "the text is not that of Transformers"
    if messages and "endgeneration" in reference.chat_template:
        marked = reference.apply_chat_template(
            messages, tools=row.get("tools"), return_assistant_tokens_mask=True
        )
        if (ids, learned) != (marked["input_ids"], [*map(bool, marked["assistant_masks"])]):
            yield "the mask is not that of Transformers"
        if "marks_differ" in notes:
            return
    for word in WORD.findall(text):
        if (word in taught) == word.startswith("Told"):
            yield f"{word} is {'learned' if word in taught else 'not learned'}"
    special = reference.added_tokens_decoder
    for run in runs if "endgeneration" not in reference.chat_template else runs[-1:]:
        *_, before, last = [token for token in run if reference.decode([token]).strip()]
        if (last not in special and "no_end_token" not in notes) or (last in special and before == last):
            yield f"{reference.decode(run)[-40:]!r} does not end with one end token"
    if "endgeneration" not in reference.chat_template:
        end = reference.encode(plain_ending(reference), add_special_tokens=False)[0]
        for at in range(1, len(ids)):
            if ids[at] == end != ids[at - 1] and learned[at - 1] and not learned[at] and end in special:
                yield "a turn stops just before its end token"
    if messages and "endgeneration" not in reference.chat_template:
        yield from faults_of_bounds(reference, messages, row.get("tools"), ids, learned)


def plain_ending(reference):
    """What the template writes after an answer that a question follows."""
    (_, text), *_ = whole_spellings(reference, ROWS["plain"])
    return text.partition("Saida reply.")[2].strip()


def faults_of_bounds(reference, messages, tools, ids, learned):
    """Where the text begins with a turn's prompt and with the turn, exactly what lies between is learned."""

    def length(turns, **options):
        text = render(reference, turns, tools, **options)
        begin = text and reference.encode(text.rstrip() if not options else text, add_special_tokens=False)
        return len(begin) if begin and ids[: len(begin)] == begin else None

    for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
        start, stop = length(messages[:index], add_generation_prompt=True), length(messages[: index + 1])
        if start is None:
            continue
        if learned[start - 1] and start != length(messages[:index]):
            yield f"the prompt for message {index + 1} is learned"
        if stop is not None:
            left = [token for token, on in zip(ids[start:stop], learned[start:stop], strict=True) if not on]
            # A template may end every text with its end token, or with a prompt that nobody asked for.
            text = reference.decode(left).strip()
            if text != EOS and not reference.decode(ids[:start]).rstrip().endswith(text):
                yield f"{text!r} of message {index + 1} is not learned"
            if sum(learned[stop : stop + 4]) > 2 and stop + 4 < len(ids):
                yield f"text after message {index + 1} is learned"


def judge(template, folder):
    """For each kind of conversation, its verdict and its faults."""
    reference = reference_tokenizer(template)
    reference.save_pretrained(folder / "tokenizer")
    tokenizer = load_tokenizer(str(folder / "tokenizer"))
    for kind, row in ROWS.items():
        try:
            ids, learned, notes = prepared(folder, tokenizer, row)
        except InputError as refusal:
            is_whole = whole_spellings(reference, row)
            yield (kind, "wrongly refused", [str(refusal)]) if is_whole else (kind, "refused", [])
            continue
        found = list(faults(reference, row, ids, learned, notes))
        yield kind, "wrong" if found else "right, with a note" if notes else "right", found


def shipped_templates():
    """By name. TRL is not imported, which would take long."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


def main(names):
    logging.disable(logging.WARNING)
    templates = {name: text for name, text in shipped_templates().items() if not names or name in names}
    counts = Counter()
    for name, template in templates.items():
        with tempfile.TemporaryDirectory() as folder:
            for kind, verdict, found in judge(template, Path(folder)):
                counts[kind, verdict] += 1
                if found:
                    print(f"{name}, {kind}: {'; '.join(found)}", flush=True)
    marked = sum("endgeneration" in template for template in templates.values())
    print(f"{len(templates)} templates of TRL {importlib.metadata.version('trl')}, {marked} with marks\n")
    verdicts = ("right", "right, with a note", "refused", "wrongly refused", "wrong")
    print("| Conversation", *(verdict.capitalize() for verdict in verdicts), sep=" | ", end=" |\n")
    print("|---" * (1 + len(verdicts)) + "|")
    for kind in ROWS:
        print(
            f"| {kind.capitalize()}", *(counts[kind, verdict] for verdict in verdicts), sep=" | ", end=" |\n"
        )
    return int(not templates or any("wrong" in verdict for _, verdict in counts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
