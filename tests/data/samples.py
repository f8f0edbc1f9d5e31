"""Small tokenizers and files, and a plain reading of sequences to compare with."""

import itertools
import json
from pathlib import Path

from meshwright.config import DataConfig
from meshwright.data.corpus.corpus import open_corpus
from meshwright.data.tokenizers.load import load_tokenizer

BYTES = load_tokenizer("bytes")
END = 256
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "naïve", "user", "assistant"]
CHATML = (
    "{{ bos_token }}{% for m in messages %}{{ '<|turn|>' + m.role + '\\n' + m.content + '<|done|>\\n' }}"
    "{% endfor %}{{ '<|turn|>assistant\\n' if add_generation_prompt else '' }}"
)


def write_jsonl(path: Path, rows) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def corpus_of(path: Path, tokenizer=BYTES, **settings):
    config = DataConfig(**{"train": str(path), "cache_dir": str(path.parent / ".cache"), **settings})
    return open_corpus(config, tokenizer)


def documents(sequences) -> list[tuple[list[int], list[int]]]:
    """The ids and targets of each run of positions that counts up from 0."""
    found = []
    for sequence in sequences:
        for token, target, position, real in zip(
            *(sequence[key].tolist() for key in ("input_ids", "targets", "position_ids", "attention_mask")),
            strict=True,
        ):
            if not real:
                assert target == -100
                continue
            if position == 0:
                found.append(([], []))
            assert position == len(found[-1][0])
            found[-1][0].append(token)
            found[-1][1].append(target)
    return found


def rows_of(path: Path, tokenizer=BYTES, **settings):
    return documents(corpus_of(path, tokenizer, pack=False, **settings).train[0])


def shown(path: Path, tokenizer=BYTES, **settings) -> list[str]:
    """Each row's text, with what is learned in [[ ]] and the byte tokenizer's end token as $."""
    texts = []
    for ids, targets in rows_of(path, tokenizer, **{"seq_len": 2048, **settings}):
        marks = [False, *(target != -100 for target in targets[:-1])]
        runs = itertools.groupby(zip(ids, marks, strict=True), key=lambda pair: pair[1])
        parts = [(tokenizer.decode(token for token, _ in run), mark) for mark, run in runs]
        texts.append("".join(f"[[{text}]]" if mark else text for text, mark in parts))
    return [text.replace(BYTES.END, "$") for text in texts]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name, arguments, **fields):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def result(content, **fields):
    return {"role": "tool", "content": content, **fields}


def learned(targets: list[int]) -> list[int]:
    return [target for target in targets if target != -100]


def save_tokenizer(folder: Path, template: str | None = None, prefix_space: bool = False):
    """Train and save a tokenizer that adds a start token and pads with its end token."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    if prefix_space:
        backend.normalizer = normalizers.Prepend(" ")
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<s>", "</s>", "<|turn|>", "<|done|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS)] * 2, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer, load_tokenizer(str(folder))
