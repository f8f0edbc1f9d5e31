"""Time and peak memory of preparing JSONL corpora of several sizes, each in a fresh process.

python -m benchmarks.prepare --megabytes 100 1000
python -m benchmarks.prepare --megabytes 20 --exchanges 1 --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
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


def write_corpus(path: Path, size: int, exchanges: int) -> None:
    """Rows from the standard library's source: documents, or conversations of so many exchanges."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(module.read_text(encoding="utf-8") for module in modules)
    rng = random.Random(0)

    def excerpt(shortest: int, longest: int) -> str:
        start = rng.randrange(len(text) - longest)
        return text[start : start + rng.randint(shortest, longest)]

    with path.open("w") as file:
        while size > 0:
            turns = [
                {"role": role, "content": excerpt(50, 500)} for role in ("user", "assistant") * exchanges
            ]
            size -= file.write(
                json.dumps({"messages": turns} if turns else {"text": excerpt(200, 4000)}) + "\n"
            )


def measure(config: DataConfig, tokenizer_name: str) -> str:
    tokenizer = load_tokenizer(tokenizer_name).with_chat_template(config.chat_template)
    start, cpu_start = time.perf_counter(), time.process_time()
    open_corpus(config, tokenizer)
    prepared, cpu = time.perf_counter(), time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    (sequences,) = open_corpus(config, tokenizer).train
    opened = time.perf_counter()
    indices = random.Random(0).choices(range(len(sequences)), k=10_000)
    for index in indices:
        sequences[index]
    access = (time.perf_counter() - opened) / len(indices)
    return (
        f"{sequences.stats.tokens:,} tokens in {prepared - start:.1f} s ({cpu:.1f} s of CPU), "
        f"peak {peak / 1e6:.0f} MB; "
        f"opens again in {(opened - prepared) * 1e3:.1f} ms; {access * 1e6:.0f} µs a random sequence"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--exchanges", type=int, default=0, help="Make each row a conversation of so many.")
    arguments = parser.parse_args()
    for megabytes in arguments.megabytes:
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            path = Path(folder) / "corpus.jsonl"
            write_corpus(path, megabytes * 10**6, arguments.exchanges)
            template = "plain" if arguments.exchanges and arguments.tokenizer == "bytes" else None
            config = DataConfig(train=str(path), cache_dir=folder, chat_template=template)
            print(f"{megabytes:,} MB: {fresh.submit(measure, config, arguments.tokenizer).result()}")


if __name__ == "__main__":
    main()
