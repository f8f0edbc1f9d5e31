"""The starter's job file, for each task."""

import json
from pathlib import Path

import tomli_w

from meshwright.config.paths import expanded
from meshwright.config.task import TaskName
from meshwright.errors import InputError
from meshwright.tools.starter.rows import python_sources, rows_for

_PREFERS = "learns to prefer a true line of Python to noise"
_TASKS: dict[TaskName, tuple[str, str]] = {
    "language": ("learns Python from the standard library's source", ""),
    "dpo": (_PREFERS, "beta = 0.1\n"),
    "kto": (_PREFERS, "beta = 0.1\n"),
    "reward": ("learns to score a true line of Python above noise", ""),
    "distill": (
        "learns Python from a teacher",
        "# This teacher only counted byte pairs. Give a real one.\n{teacher}\n",
    ),
}
"""What each starter does, and its keys of `[task]`."""
_JOB = """\
# A small Llama that {purpose}. Train it with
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

{task}[train]
steps = {steps}
global_batch_size = 16    # {unit} a step, whatever the layout.
micro_batch_size = 16     # The most that a rank runs at once.
eval_every = {half}

[optimizer]
lr = {lr}

[checkpoint]
every = {half}

[distributed]             # The ranks that these leave shard the weights (FSDP).
tp = 1
pp = 1
cp = 1
"""


def write_starter(folder: Path, task: TaskName = "language") -> Path:
    folder = expanded(folder).absolute()
    job, corpus, teacher = folder / "job.toml", folder / "corpus.jsonl", folder / "teacher"
    for path in (job, corpus, *[teacher] * (task == "distill")):
        if path.exists():
            raise InputError(f"{path} exists; give a new folder, or remove it.")
    paths = {"dir": folder / "run", "train": corpus, "teacher": teacher}
    lines = {key: tomli_w.dumps({key: str(path)}).strip() for key, path in paths.items()}
    (purpose, keys), texts = _TASKS[task], python_sources()
    section = "" if task == "language" else f'[task]\nname = "{task}"\n{keys.format(**lines)}\n'
    steps = 400 if task == "language" else 100
    lr, unit = ("3e-3", "Sequences") if task in ("language", "distill") else ("1e-3", "Rows")
    text = _JOB.format(**lines, purpose=purpose, task=section, steps=steps, half=steps // 2, lr=lr, unit=unit)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        corpus.write_text("".join(json.dumps(row) + "\n" for row in rows_for(task, texts)), encoding="utf-8")
        if task == "distill":
            from meshwright.tools.starter.teacher import write_teacher

            write_teacher(teacher, texts)
        job.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from None
    return job
