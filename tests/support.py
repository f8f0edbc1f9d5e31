"""Tiny jobs, and ways to run them. Sizes are odd on purpose, so that few things divide evenly."""

import contextlib
import functools
import io
import json
import random
import tempfile
from pathlib import Path

import pytest

from meshwright.checkpoint.store import find_checkpoint
from meshwright.cli import main
from meshwright.config import Config
from meshwright.launch.local import launch
from meshwright.observe.history import read_history
from meshwright.tools.verify import run as verify
from meshwright.train.trainer import Trainer

DENSE = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 24,
    "intermediate_size": 50,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
    "tie_word_embeddings": True,
}
SPARSE = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 12,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 10,
    "mlp_only_layers": [1],
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.1,
}
_scratch = functools.cache(lambda: tempfile.TemporaryDirectory(prefix="meshwright-tests-"))


def scratch():
    """A folder that lasts as long as this process."""
    return Path(_scratch().name)


def slow_but(cases, *quick):
    """The parameters of a test, of which `make test` runs only the `quick` ones."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def selected(request, parameter):
    """A parameter's values in the tests that will run, for a fixture that computes all their cases."""
    users = [item for item in request.session.items if item.path == request.path]
    return [item.callspec.params[parameter] for item in users if request.fixturename in item.fixturenames]


def uneven_rows(count=90, longest=20, seed=0):
    """Rows of ids whose first tokens are not supervised."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        ids = [draw.randrange(257) for _ in range(draw.randint(2, longest))]
        ignored = draw.randrange(len(ids))
        rows.append({"input_ids": ids, "labels": [-100] * ignored + ids[ignored:]})
    return rows


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@functools.cache
def _data():
    train, held_out = uneven_rows(200), uneven_rows(23, seed=1)
    return {
        "train": write_rows(scratch() / "train.jsonl", train),
        "eval": write_rows(scratch() / "eval.jsonl", held_out),
        "cache_dir": str(scratch() / "cache"),
    }


def tiny_job(folder=None, arch=DENSE, **sections):
    """Packed rows of uneven length, 7 sequences a step, with clipping active."""
    base = Config.model_validate(
        {
            "run": {"dir": str(folder or scratch() / "unused")},
            "model": {"config": arch},
            "data": {**_data(), "seq_len": 29},
            "train": {"steps": 10, "global_batch_size": 7, "micro_batch_size": 2, "max_grad_norm": 0.5},
            "optimizer": {"lr": 1e-3},
            "schedule": {"warmup_steps": 2},
            "distributed": {"device": "cpu", "timeout_sec": 120},
        }
    )
    return base.replace(**sections)


def _fit(config):
    with Trainer(config) as trainer:
        return trainer.fit()


def train(config, nproc=1):
    """Train on real processes, and return the lines of `metrics.jsonl`."""
    _fit(config) if nproc == 1 else launch(_fit, nproc, config)
    return list(read_history(Path(config.run.dir)))


_references = {}


def verdict_of(config, nproc, steps=3):
    """`meshwright verify`, with the one-process run shared among the layouts of one job."""
    config = verify.prepare(config, nproc)
    key = config.model_dump_json(exclude={"distributed": True, "train": {"recompute", "compile"}}), steps
    if key not in _references:
        _references[key] = verify.record_reference(config, Path(tempfile.mkdtemp(dir=scratch())), steps)
    verdict = verify.compare(config, nproc, _references[key])
    return verify.verify(config, nproc, steps) if verdict.flip and not verdict.passed else verdict


def assert_same_run(config, nproc, steps=3):
    verdict = verdict_of(config, nproc, steps)
    assert verdict.passed, str(verdict)


def run_command(*arguments):
    """The command line in this process. Returns the exit status, and stdout and stderr together."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return stop.code, output.getvalue()
    raise AssertionError("The command did not exit.")


def curve(lines, *keys):
    """Loss and gradient norm, or other keys, of each step as one flat list."""
    return [line[key] for line in lines for key in keys or ("loss", "grad_norm")]


def stored_tensors(run_dir):
    checkpoint = find_checkpoint(run_dir)
    return {key: checkpoint.read(key) for key in checkpoint.tensors if not key.startswith("task/")}
