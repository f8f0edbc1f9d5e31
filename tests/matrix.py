"""`make matrix`: every layout up to 8 ranks, and all dimensions at once on 32, against one process.

Pipeline schedules, ties and kinds of balancing take turns. The summary goes to docs/matrix.md.
"""

import gc
import itertools
import math
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from meshwright.config.distributed import divisors
from meshwright.launch.local import launch
from meshwright.tools.verify import run as verify
from meshwright.tools.verify.verdict import judge
from tests.support import DENSE, SPARSE, scratch, tiny_job

DIMENSIONS = ("pp", "dp_replicate", "dp_shard", "cp", "tp")
SCHEDULES = ("1f1b", "zbv", "gpipe", "interleaved_zero_bubble", "interleaved_1f1b")
STEPS = 3
PAGE = """\
# The matrix of layouts

`make matrix` writes this page. It runs the checks of [`meshwright verify`](layouts.md#verify)
for {steps} steps
on every way to factor each number of ranks into `pp`, `dp_replicate`, `dp_shard`, `cp` and `tp`,
and for a model with experts on every `ep` that fits each of those.
The 32-rank rows set all six to 2, under each schedule.

The models are tiny: vocabulary 257, packed rows of uneven length, 7 sequences a step and clipping active.
Pipeline schedules, tied and untied embeddings and the two kinds of balancing take turns. Differences are
relative to one process, in float32, and the limit is 1e-4. Run with torch {torch} on CPU over gloo.

| Ranks | Model | Layouts | Failed | Worst gradient | Worst loss or norm | Routing flips |
|--:|---|--:|--:|--:|--:|--:|
{rows}

{total} layouts, {failed} failed.
"""


def layouts(ranks):
    if ranks == 32:
        for schedule, ep in itertools.product(SCHEDULES, (None, 2)):
            yield dict.fromkeys(DIMENSIONS, 2) | {"pp_schedule": schedule}, ep
        return
    for degrees in itertools.product(divisors(ranks), repeat=len(DIMENSIONS)):
        if math.prod(degrees) == ranks:
            for ep in (None, *divisors(math.prod(degrees[2:]))):
                yield dict(zip(DIMENSIONS, degrees, strict=True)), ep


def jobs(ranks, schedules, variants):
    for layout, ep in layouts(ranks):
        if layout["pp"] > 1:
            layout = {"pp_schedule": next(schedules)} | layout
        tied, balancing = next(variants[ep is None])
        stages = layout["pp"] * (1 if layout.get("pp_schedule", "1f1b") in ("1f1b", "gpipe") else 2)
        arch = (DENSE if ep is None else SPARSE | {"num_experts": 12 if 12 % ep == 0 else 2 * ep}) | {
            "num_attention_heads": 6 if 6 % layout["tp"] == 0 else 2 * layout["tp"],
            "num_hidden_layers": max(5, stages + 1),
            "tie_word_embeddings": tied,
        }
        model = {"balancing": balancing} if ep else {}
        yield verify.prepare(tiny_job(arch=arch, model=model, distributed=layout | {"ep": ep or 1}), ranks)


def trace_all(work):
    """One launch serves all layouts of its size, since starting ranks costs more than these steps."""
    traces = []
    for config, folder in work:
        traces.append(verify.trace_job(config, folder, STEPS, False))
        gc.collect()  # Cycles keep the groups alive, and each has a thread that keeps waking up.
    return traces


def sweep(ranks, configs, references):
    keys = [config.model.model_dump_json() for config in configs]
    for key, config in zip(keys, configs, strict=True):
        if key not in references:
            references[key] = verify.record_reference(config, Path(tempfile.mkdtemp(dir=scratch())), STEPS)
    traces = launch(
        trace_all, ranks, [(c, references[key].folder) for c, key in zip(configs, keys, strict=True)]
    )[0]
    for config, key, trace in zip(configs, keys, traces, strict=True):
        verdict = judge(config.distributed.resolve(ranks).describe(), references[key].trace, trace)
        yield config, verify.verify(config, ranks, STEPS) if verdict.flip and not verdict.passed else verdict


def main():
    schedules, references, results = itertools.cycle(SCHEDULES), {}, defaultdict(list)
    variants = [
        itertools.cycle([(True, "aux_loss"), (False, "bias"), (True, "bias"), (False, "aux_loss")])
        for _ in range(2)
    ]
    for ranks in (*range(2, 9), 32):
        configs = list(jobs(ranks, schedules, variants))
        for start in range(0, len(configs), 20):
            for config, verdict in sweep(ranks, configs[start : start + 20], references):
                kind = "experts" if "num_experts" in config.model.config else "dense"
                results[ranks, kind].append(verdict)
                print(
                    f"ok  {ranks:2} ranks  {kind:7}  {verdict.layout}" if verdict.passed else verdict,
                    flush=True,
                )

    rows = []
    for (ranks, kind), verdicts in sorted(results.items()):
        gradient = max(verdict.checks[2].difference for verdict in verdicts)
        later = max(check.difference for v in verdicts for check in v.checks[3:] if not check.excused)
        failed, flips = (
            sum(not v.passed for v in verdicts),
            sum(bool(v.flip or v.seeds_tried > 1) for v in verdicts),
        )
        rows.append(
            f"| {ranks} | {kind} | {len(verdicts)} | {failed} | {gradient:.1e} | {later:.1e} | {flips} |"
        )
    passed = [verdict.passed for verdicts in results.values() for verdict in verdicts]
    page = PAGE.format(
        steps=STEPS,
        torch=torch.__version__,
        rows="\n".join(rows),
        total=len(passed),
        failed=passed.count(False),
    )
    (Path(__file__).parents[1] / "docs" / "matrix.md").write_text(page)
    print(page)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    from tests import matrix  # The ranks find `trace_all` under this name.

    sys.exit(matrix.main())
