"""The starter's data, made from the source of Python's standard library."""

import itertools
import random
import string
import sysconfig
from pathlib import Path
from typing import Any

from meshwright.config.task import TaskName
from meshwright.errors import InputError

CORPUS_BYTES = 4_000_000
RATED_ROWS = 5000


def python_sources() -> list[str]:
    texts, size = [], 0
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        texts.append(path.read_text(encoding="utf-8", errors="replace"))
        if (size := size + len(texts[-1])) >= CORPUS_BYTES:
            break
    if not texts:
        raise InputError("This Python has no source files in its standard library to learn from.")
    return texts


def rows_for(task: TaskName, texts: list[str]) -> list[dict[str, Any]]:
    """Whole files, or else a line as the prompt. The next line answers it well, and noise does not."""
    if task in ("language", "distill"):
        return [{"text": text} for text in texts]
    draw, lines = random.Random(0), [line.strip() for text in texts for line in text.splitlines()]
    usable = [
        pair for pair in itertools.pairwise(lines) if all(20 <= len(line.encode()) <= 60 for line in pair)
    ]
    rows: list[dict[str, Any]] = []
    for prompt, good in draw.sample(usable, min(RATED_ROWS, len(usable))):
        bad, label = "".join(draw.choices(string.printable[:95], k=len(good))), draw.random() < 0.5
        labelled = {"completion": good if label else bad, "label": label}
        rows.append(
            {"prompt": prompt + "\n"} | (labelled if task == "kto" else {"chosen": good, "rejected": bad})
        )
    return rows
