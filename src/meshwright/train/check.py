"""The check before the first step: a narrow copy of the model on the job's ranks, against Transformers."""

import contextlib
import hashlib
import json
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from torch import Tensor

from meshwright import __version__
from meshwright.config import Config
from meshwright.data.batches.datasets import Data, from_user
from meshwright.errors import InputError
from meshwright.job.code import Code
from meshwright.job.companions import naming
from meshwright.job.fill import fill_model
from meshwright.job.resolve import Resolved
from meshwright.models.language.provider import LanguageModelProvider, StandIn
from meshwright.parallel.parameters import gradient_of
from meshwright.runtime.disk import write_atomically
from meshwright.runtime.session import Runtime, start_runtime
from meshwright.step.engine import Engine

logger = logging.getLogger(__name__)

RECORD, FORMAT_VERSION = "checked.json", 1
TOLERANCE = 1e-3
"""Of each gradient's norm."""
NOISE = 1e-6
"""An error below this share of the whole gradient is rounding, which can be most of a very small gradient."""
SEEDS = 3
"""Rounding can flip a router's choice, so other rows are tried. A real fault fails on all."""
_DIMENSIONS = ("tp", "pp", "cp", "ep")


def check_layout(resolved: Resolved, runtime: Runtime) -> None:
    """Refuse a job whose layout does not give plain Transformers' gradients. A collective call."""
    config, language = resolved.config, resolved.language
    models: list[tuple[LanguageModelProvider, Runtime, contextlib.AbstractContextManager[None]]]
    models = [(language, runtime, contextlib.nullcontext())] if language else []
    for companion in resolved.companions.values():
        models.append(
            (
                companion.provider,
                replace(runtime, layout=runtime.layout.for_other_model()),
                naming(companion.name),
            )
        )
    models = [entry for entry in models if config.model.check and entry[0].stand_in(entry[1].layout)]
    if not models:
        return
    path = Path(config.run.dir, RECORD)
    mark = "+".join(_fingerprint(config, model, ranks) for model, ranks, _ in models)
    if runtime.all_gather_objects(runtime.is_main_process and _has_passed(path, mark))[0]:
        return
    for model, ranks, errors in models:
        with errors:
            _check_model(model, config, ranks)
    if runtime.is_main_process:
        write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, "passed": mark}).encode())


def _check_model(language: LanguageModelProvider, config: Config, runtime: Runtime) -> None:
    began = time.perf_counter()
    try:
        fault = find_fault(language, config.train.recompute, runtime)
    except Exception as error:  # It keeps its type, by which a launcher knows a lost node.
        error.add_note("This is from the check on a narrow copy of the model; model.check=false skips it.")
        raise
    if fault:
        raise InputError(
            f"{language.describe()} does not give the gradients of plain Transformers in the layout "
            f"{runtime.layout.describe()}: on a narrow copy, {fault}. {_advice(language, config, runtime)}"
        )
    logger.info(
        "%-7s a narrow copy agrees with plain Transformers (%.1f s)", "check", time.perf_counter() - began
    )


def _fingerprint(config: Config, language: LanguageModelProvider, runtime: Runtime) -> str:
    releases = [version(name) for name in ("torch", "transformers")]
    job = [language.architecture(), config.data.seq_len, config.train.recompute, runtime.layout.model_dump()]
    text = json.dumps([releases, __version__, job, runtime.device.type], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def _has_passed(path: Path, mark: str) -> bool:
    with contextlib.suppress(OSError, ValueError):  # Without a usable record, the check runs again.
        return json.loads(path.read_bytes()) == {"format_version": FORMAT_VERSION, "passed": mark}
    return False


def find_fault(language: LanguageModelProvider, recompute: str, runtime: Runtime) -> str | None:
    """Which gradient is wrong in the runtime's layout, if any. A collective call."""
    stand_in = language.stand_in(runtime.layout)
    assert stand_in is not None
    exact = runtime.layout.model_copy(update={"param_dtype": "float32", "reduce_dtype": "float32"})
    for seed in range(SEEDS):
        errors = _errors(stand_in, seed, recompute, replace(runtime, layout=exact))
        if not errors:
            return None
    name = max(errors, key=errors.__getitem__)
    others = f" (and {len(errors) - 1} other tensors differ)" if len(errors) > 1 else ""
    return f"the gradient of {name} is {errors[name]:.1%} off{others}"


def _errors(stand_in: StandIn, seed: int, recompute: str, runtime: Runtime) -> dict[str, float]:
    """The relative error of each gradient that is wrong on any rank."""
    columns = stand_in.rows(seed)
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    train = {
        "global_batch_size": len(rows),
        "micro_batch_size": 2,
        "recompute": recompute,
        "compile": False,
    }
    config = Config().replace(train=train, data={"shuffle": False, "seq_len": len(rows[0]["input_ids"])})
    engine = Engine(
        Resolved(config, stand_in.provider, None, Code(), from_user(Data(rows)), 1, len(rows)), runtime
    )
    fill_model(engine.model, seed, runtime)
    (batch,) = engine.batches(1)
    scale, expected = engine.compute_gradients(batch).scale, stand_in.gradients(seed)
    mine = [
        (shard.name, _norm([(gradient_of(shard) * scale).cpu() - expected[shard.name][shard.box.slices]]))
        for shard in engine.model.weights.trainable
    ]
    floor = NOISE * _norm(list(expected.values()))
    wrong = {
        name: error / (_norm([expected[name]]) or error)
        for name, error in mine
        if not error <= TOLERANCE * _norm([expected[name]]) + floor
    }
    return {name: error for rank in runtime.all_gather_objects(wrong) for name, error in rank.items()}


def _norm(tensors: Sequence[Tensor]) -> float:
    return math.hypot(*(tensor.norm().item() for tensor in tensors))


def _advice(language: LanguageModelProvider, config: Config, runtime: Runtime) -> str:
    """Find the dimension at fault, by checking the same ranks without each in turn, and then without all."""
    used = [name for name in _DIMENSIONS if getattr(runtime.layout, name) > 1]
    for dropped in [[name] for name in used] + [used] * (len(used) > 1):
        changes = {"dp_shard": -1, "edp_shard": -1, **dict.fromkeys(dropped, 1)}
        try:
            layout = runtime.layout.model_copy(update=changes).resolve(runtime.world_size)
        except InputError:
            continue
        with start_runtime(layout) as other:
            if find_fault(language, config.train.recompute, other) is None:
                settings = " ".join(f"distributed.{name}=1" for name in dropped)
                return (
                    f"The fault is in {' and '.join(dropped)}: {layout.describe()} passes, with {settings}."
                )
    return "No layout of these ranks passes. To train it all the same, set model.check=false."
