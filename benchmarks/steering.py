"""Garbage rows in a text, with and without the guards: `python -m benchmarks.steering TEXT`."""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from meshwright import Config, Trainer
from meshwright.checkpoint.schema import CourseState
from meshwright.cli import main as command
from meshwright.launch.local import launch
from meshwright.observe.history import read_history
from meshwright.step.course import WINDOW, Course

STEPS, BATCH, LENGTH = 400, 16, 64
GARBAGE = range(201, 209)
"""The steps in which half of the rows are garbage."""
MODEL = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
GUARDS: dict[str, dict[str, Any]] = {
    "no guard": {},
    "skip_spikes": {"skip_spikes": 6},
    "rollback": {"rollback": 2},
}
LAYOUTS: list[tuple[int, dict[str, int]]] = [(1, {}), (2, {"tp": 2}), (2, {"pp": 2})]


def write_data(text: str, folder: Path) -> None:
    """Rows of one sequence each, in a random order that the runs keep."""
    draw, size = random.Random(0), LENGTH - 1
    rows = [text[start : start + size] for start in range(0, len(text) - size, size)]
    draw.shuffle(rows)
    clean, spoiled = rows[: STEPS * BATCH], rows[: STEPS * BATCH]
    for row in (row for step in GARBAGE for row in range((step - 1) * BATCH, step * BATCH, 2)):
        spoiled[row] = "".join(chr(draw.randrange(33, 127)) for _ in range(size))
    for name, texts in {"clean": clean, "garbage": spoiled, "held-out": rows[-512:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def fit(config: Config) -> None:
    with Trainer(config) as trainer:
        trainer.fit()


def run(folder: Path, data: str, guard: str, nproc: int, layout: dict[str, int]) -> tuple[Config, list[Any]]:
    files = {"train": str(folder / f"{data}.jsonl"), "eval": str(folder / "held-out.jsonl")}
    config = Config().replace(
        run={"dir": tempfile.mkdtemp(dir=folder)},
        model={"config": MODEL | {"num_attention_heads": 4}},
        data=files | {"seq_len": LENGTH, "shuffle": False, "pack": False, "cache_dir": str(folder / "cache")},
        train={"steps": STEPS, "global_batch_size": BATCH, "micro_batch_size": BATCH, "eval_every": 0}
        | GUARDS[guard],
        optimizer={"lr": 3e-3},
        checkpoint={"every": 50, "keep": 9},
        distributed=layout,
    )
    launch(fit, nproc, config)
    return config, list(read_history(Path(config.run.dir)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    with tempfile.TemporaryDirectory() as name:
        write_data(parser.parse_args().text.read_text(), folder := Path(name))
        cases = [(data, guard, *LAYOUTS[0]) for data in ("clean", "garbage") for guard in GUARDS]
        cases += [("garbage", guard, *layout) for guard in list(GUARDS)[1:] for layout in LAYOUTS[1:]]
        runs = [run(folder, *case) for case in cases]
        for (data, guard, _, layout), (_, lines) in zip(cases, runs, strict=True):
            skipped, loss = [line["step"] for line in lines if line.get("skipped")], lines[-1]["eval/loss"]
            print(f"{data:8} {guard:12} {layout!s:10} held out {loss:.5f}, skipped {skipped}")
        config, lines = runs[1]
        course = Course(config.train, CourseState([(2.0, 1.0)] * WINDOW))
        began = time.perf_counter()
        for step in range(1000):
            course.limits(step)
            course.observe(step, 2.0, 1.0, False)
        step_ms = 1000 * statistics.median(line["time/step"] for line in lines)
        print(f"Deciding takes {time.perf_counter() - began:.3f} ms of a step of {step_ms:.1f} ms.")
        command(["replay", runs[3][0].run.dir, "--step", str(GARBAGE[0]), "--nproc", "2", "distributed.tp=2"])


if __name__ == "__main__":
    main()
