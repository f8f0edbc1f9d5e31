"""`meshwright init`: a job that runs as it is, on text that every Python installation has. No torch."""

import json
import sysconfig
from pathlib import Path

import tomli_w

from meshwright.config.paths import expanded
from meshwright.errors import InputError

CORPUS_BYTES = 4_000_000
_JOB = """\
# A small Llama that learns Python from the standard library's source. Train it with
#     meshwright train job.toml --nproc 2
# and change any setting for one run with section.key=value. The same command again resumes.

[run]
{dir}

[model.config]            # The keys of a config.json. For a pretrained model, give model.source instead.
model_type = "llama"
hidden_size = 128
intermediate_size = 384
num_hidden_layers = 4
num_attention_heads = 4
num_key_value_heads = 2
tie_word_embeddings = true

[data]
{train}
eval_fraction = 0.01
tokenizer = "bytes"
seq_len = 128

[train]
steps = 400
global_batch_size = 16    # Sequences a step, whatever the layout.
micro_batch_size = 16     # The most that a rank runs at once.
eval_every = 200

[optimizer]
lr = 3e-3

[checkpoint]
every = 200

[distributed]             # The ranks that these leave shard the weights (FSDP).
tp = 1
pp = 1
cp = 1
"""


def write_starter(folder: Path) -> Path:
    folder = expanded(folder).absolute()
    job, corpus = folder / "job.toml", folder / "corpus.jsonl"
    for path in (job, corpus):
        if path.exists():
            raise InputError(f"{path} exists; give a new folder, or remove it.")
    paths = {"dir": folder / "run", "train": corpus}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in _sources()), encoding="utf-8")
        lines = {key: tomli_w.dumps({key: str(path)}).strip() for key, path in paths.items()}
        job.write_text(_JOB.format(**lines), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from None
    return job


def _sources() -> list[str]:
    texts, size = [], 0
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        texts.append(path.read_text(encoding="utf-8", errors="replace"))
        if (size := size + len(texts[-1])) >= CORPUS_BYTES:
            break
    if not texts:
        raise InputError("This Python has no source files in its standard library to learn from.")
    return texts
