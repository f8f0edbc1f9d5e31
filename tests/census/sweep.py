"""Every causal model type of the installed Transformers in every dimension, against plain Transformers.

python -m tests.census [MODEL_TYPE ...]

Without names it rewrites docs/census.md.
"""

import contextlib
import functools
import json
import logging
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import transformers

from meshwright.config import DistributedConfig
from meshwright.errors import InputError
from meshwright.job.resolve import resolve
from meshwright.launch.local import launch
from meshwright.runtime.session import start_runtime
from tests.census import judge
from tests.census.configs import TYPES, tiny_keys

DIMENSIONS = ("dp_shard", "tp", "pp", "cp", "ep")
RECOMPUTE = {"tp": "selective", "pp": "full"}
PAGE = Path(__file__).parents[2] / "docs" / "census.md"
INTRODUCTION = """\
`make census` writes this page, here with Transformers {version}. Each causal model type gets four narrow
layers with perturbed weights, is saved, and is loaded as a job's source. Every gradient of one step on two
CPU ranks, in float32, is then compared with plain Transformers on each document alone, to 0.1%. "no" means
that the job is refused with its cause, or that packing is turned off. `meshwright inspect` gives the cause.
`tp` runs with selective recomputation, and `pp` with full.
"""
MARKS = {"right": "yes", "refused": "no", "wrong": "**wrong**", "crashed": "**crash**"}


def try_types(names, folder):
    """On each of two ranks. Results go to files, so that a crash loses only its own model."""
    warnings.simplefilter("ignore")
    logging.getLogger("meshwright").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with contextlib.ExitStack() as stack:
        layouts = {name: DistributedConfig(device="cpu", timeout_sec=60, **{name: 2}) for name in DIMENSIONS}
        runtimes = {name: stack.enter_context(start_runtime(layout)) for name, layout in layouts.items()}
        for name in names:
            result = try_type(name, folder / name, runtimes)
            if runtimes["tp"].is_main_process:
                (folder / f"{name}.json").write_text(json.dumps(result))
                print(
                    name,
                    *(f"{key}: {' '.join(v)}" for key, v in result.items() if v[0] != "right"),
                    flush=True,
                )


def try_type(name, folder, runtimes):
    world, source = runtimes["dp_shard"], folder / "source"
    gradients_of = functools.cache(functools.partial(judge.plain_gradients, source))

    def failure_of(function):
        try:
            function()
        except Exception as error:
            return ["not run", repr(error)[:200]]

    failure = failure_of(lambda: world.is_main_process and judge.save_source(source, tiny_keys(name)))
    if failure := world.all_gather_objects(failure)[0] or failure_of(lambda: gradients_of(0)):
        return {"dp_shard": failure}
    result, has_experts = {}, any("expert" in key for key in gradients_of(0))
    for dimension, runtime in runtimes.items():
        if dimension != "ep" or has_experts:
            train = {"recompute": RECOMPUTE.get(dimension, "none")}
            result[dimension] = judge.judge(folder / dimension, source, runtime, gradients_of, train=train)
    with contextlib.suppress(InputError):
        packs = resolve(judge.job(folder / f"packing-{world.rank}", source), 1).config.data.pack
        result["packing"] = ["right" if packs else "refused", ""]
    return result


def take_census(names, folder):
    while left := [name for name in names if not (folder / f"{name}.json").exists()]:
        try:
            launch(try_types, 2, left, folder)
        except Exception as error:
            name = next(name for name in left if not (folder / f"{name}.json").exists())
            print(name, "crashed:", *traceback.format_exception_only(error), flush=True)
            (folder / f"{name}.json").write_text(json.dumps({"dp_shard": ["crashed", ""]}))
    return {name: json.loads((folder / f"{name}.json").read_text()) for name in names}


def page(results):
    ran = {name: result for name, result in results.items() if result["dp_shard"][0] != "not run"}
    columns = [*DIMENSIONS, "packing"]
    counts = Counter(
        key for result in ran.values() for key, (verdict, _) in result.items() if verdict == "right"
    )
    whole = sum(all(r[key][0] == "right" for key in DIMENSIONS if key in r) for r in ran.values())
    lines = [
        "# Census of Transformers' models\n",
        INTRODUCTION.format(version=transformers.__version__),
        f"Of {len(results)} types, {len(ran)} could be made, saved and run in plain Transformers at that "
        f"size.\nOf those, {whole} have every dimension that applies to them.\n",
        "| Model type | "
        + " | ".join(f"`{key}`" if key in DIMENSIONS else "Packing" for key in columns)
        + " |",
        "|---" * (1 + len(columns)) + "|",
        "| **Types that have it** | " + " | ".join(f"**{counts[key]}**" for key in columns) + " |",
        *(
            f"| {name} | "
            + " | ".join(MARKS[result[key][0]] if key in result else "" for key in columns)
            + " |"
            for name, result in ran.items()
        ),
        f"\nNot run: {', '.join(name for name in results if name not in ran) or 'none'}.",
    ]
    return "\n".join(lines) + "\n"


def main(names):
    with tempfile.TemporaryDirectory(prefix="meshwright-census-") as folder:
        results = take_census(names or TYPES, Path(folder))
    print(page(results)) if names else PAGE.write_text(page(results))
    return int(any(verdict in ("wrong", "crashed") for r in results.values() for verdict, _ in r.values()))
