"""A job that learns quickly, and whose data has a block of garbage rows."""

import random

from tests.support import DENSE, tiny_job, write_rows

STEPS, ROWS, GARBAGE = 70, 4, range(41, 49)
"""A step takes `ROWS` lines of the file, and the `GARBAGE` steps take two garbage rows each."""


def counting_job(folder, garbage=False, **sections):
    def counting(draw):
        first = draw.randrange(12)
        return {"input_ids": [(first + place + draw.randrange(2)) % 12 for place in range(16)]}

    draw, noise = random.Random(0), random.Random(1)
    rows = [counting(draw) for _ in range(STEPS * ROWS + 40)]
    for line in garbage_lines(*GARBAGE) if garbage else ():
        rows[line - 1] = {"input_ids": [noise.randrange(12, 257) for _ in range(16)]}
    folder.mkdir(exist_ok=True)
    data = {"train": write_rows(folder / "rows.jsonl", rows[:-40]), "shuffle": False, "seq_len": 32}
    return tiny_job(
        folder / "run",
        DENSE | {"num_hidden_layers": 2},
        data=data | {"eval": write_rows(folder / "held-out.jsonl", rows[-40:])},
        train={"steps": STEPS, "global_batch_size": ROWS // 2, "eval_every": 0},
        optimizer={"lr": 0.03},
        checkpoint={"every": 12},
    ).replace(**sections)


def garbage_lines(*steps):
    return [(step - 1) * ROWS + row for step in steps for row in (2, 3)]


def skipped(lines):
    return [line["step"] for line in lines if line.get("skipped")]
