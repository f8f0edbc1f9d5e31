"""Time and peak memory of preparing JSONL corpora of several sizes, each in a fresh process.

python -m benchmarks.prepare --megabytes 100 1000
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from meshwright.config import DataConfig
from meshwright.data.corpus.corpus import open_corpus
from meshwright.data.tokenizers.load import load_tokenizer


def write_corpus(path: Path, size: int) -> None:
    """Rows of 200 to 4,000 characters from the standard library's source."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(module.read_text(encoding="utf-8") for module in modules)
    rng = random.Random(0)
    with path.open("w") as file:
        while size > 0:
            start = rng.randrange(len(text))
            size -= file.write(json.dumps({"text": text[start : start + rng.randint(200, 4000)]}) + "\n")


def measure(config: DataConfig, tokenizer_name: str) -> str:
    tokenizer = load_tokenizer(tokenizer_name)
    start = time.perf_counter()
    open_corpus(config, tokenizer)
    prepared = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    (sequences,) = open_corpus(config, tokenizer).train
    opened = time.perf_counter()
    indices = random.Random(0).choices(range(len(sequences)), k=10_000)
    for index in indices:
        sequences[index]
    access = (time.perf_counter() - opened) / len(indices)
    return (
        f"{sequences.stats.tokens:,} tokens in {prepared - start:.1f} s, peak {peak / 1e6:.0f} MB; "
        f"opens again in {(opened - prepared) * 1e3:.1f} ms; {access * 1e6:.0f} µs a random sequence"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", default="bytes")
    arguments = parser.parse_args()
    for megabytes in arguments.megabytes:
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            path = Path(folder) / "corpus.jsonl"
            write_corpus(path, megabytes * 10**6)
            config = DataConfig(train=str(path), cache_dir=folder)
            print(f"{megabytes:,} MB: {fresh.submit(measure, config, arguments.tokenizer).result()}")


if __name__ == "__main__":
    main()
