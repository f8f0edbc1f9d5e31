import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks.memory import CPU, job_of, measure
from meshwright.launch.local import launch
from meshwright.tools.plan.memory import fullest_rank
from meshwright.tools.plan.search import choice_of
from meshwright.tools.plan.trace import trace_fullest, trace_memory
from meshwright.tools.plan.tracking import MemoryCounter
from meshwright.tools.plan.workload import read_workload
from tests.support import run_command

SMALL = "model.config.num_hidden_layers=4"
OWN_MODEL = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(257, 512), nn.Linear(512, 257)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.ReLU()) for _ in range(4)))

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids)))

class Picky(Model):
    def forward(self, ids):
        logits = super().forward(ids)
        return logits + logits[logits > 0].sum()
"""
WITH_REFERENCE = """
import meshwright as mw

class WithReference(mw.LanguageTask):
    def reference(self, outputs, batch, context):
        return outputs["loss_sum"]

    def loss(self, outputs, batch, context):
        assert context.reference is not None
        return super().loss(outputs, batch, context)
"""


def trace(job, gpus, *arguments):
    status, output = run_command("plan", job, "--gpus", gpus, "--hardware", "h100", "--trace", *arguments)
    assert not dist.is_initialized()
    return status, output


def test_the_counter_counts_each_storage_once_until_it_is_freed():
    with MemoryCounter() as counter:
        tensor = torch.zeros(1000)
        view, doubled = tensor[:10], tensor * 2
        del tensor, doubled
        assert (counter.live, counter.peak) == (4000, 8000)
        view.untyped_storage().resize_(0)
        assert counter.live == 0


@pytest.mark.parametrize(
    ("model", "ranks", "changes"),
    [
        ("dense", 1, "recompute=selective"),
        ("dense", 2, "dp_shard=2 recompute=full"),
        ("tied", 2, "pp=2"),
        ("experts", 2, "tp=2 ep=2"),
    ],
)
def test_the_trace_and_the_estimate_are_within_a_tenth_of_real_ranks(model, ranks, changes):
    config = job_of(model, ranks, f"{changes} {SMALL}")
    if config.distributed.pp > 1:  # More micro-batches than the trace runs.
        config = config.replace(train={"global_batch_size": 12, "micro_batch_size": 1})
    found = [measure(config)] if ranks == 1 else launch(measure, ranks, config)
    real = max(memory.total for memory, _, _ in found)
    _, traced, estimates = trace_fullest(config, ranks, CPU)
    assert traced.total == pytest.approx(real, rel=0.1 if model == "experts" else 0.01)
    assert estimates["estimated_memory_bytes"] == pytest.approx(real, rel=0.1)


def test_a_rank_of_512_is_traced_at_full_width():
    job = Path(__file__).parents[2] / "examples/llama3-70b.toml"
    status, output = trace(
        job, 512, "--json", "model.config.num_hidden_layers=8", "train.global_batch_size=128"
    )
    (row,) = json.loads(output)
    assert status == 0 and row["fits"] and row["pp"] * row["dp_shard"] * row["tp"] == 512
    assert row["memory_bytes"] == pytest.approx(row["estimated_memory_bytes"], rel=0.1)


@pytest.fixture
def own_job(tmp_path):
    (tmp_path / "traced_model.py").write_text(OWN_MODEL)
    (tmp_path / "job.toml").write_text('[code]\nmodel = "traced_model:Model"\n[data]\ntrain = "absent.txt"\n')
    return tmp_path / "job.toml"


def test_an_own_model_is_traced_without_its_data(own_job):
    status, output = trace(own_job, 4, "--json")
    parameters = 4 * 513 * 512 + 2 * 257 * 512 + 257
    assert status == 0, output
    assert json.loads(output)[0]["memory"]["optimizer"] == pytest.approx(8 * parameters / 4, rel=0.01)


@pytest.mark.parametrize("pp", [1, 2])
def test_a_tasks_frozen_model_is_traced_too(tmp_path, pp):
    (tmp_path / "traced_task.py").write_text(WITH_REFERENCE)
    plain = job_of("dense", pp, f"pp={pp} {SMALL}").replace(train={"global_batch_size": 4})
    frozen = plain.replace(code={"task": "traced_task:WithReference", "path": str(tmp_path)})
    alone, both = (trace_memory(config, pp, CPU, pp - 1) for config in (plain, frozen))
    assert both.total - alone.total == pytest.approx(alone.weights, rel=0.05)
    alone, both = (fullest_rank(read_workload(c, CPU), choice_of(c, pp))[1] for c in (plain, frozen))
    assert both.total - alone.total == pytest.approx(alone.weights, rel=0.05)


def test_a_layout_that_is_too_large_exits_1(own_job):
    (small := own_job.with_name("small.toml")).write_text('preset = "h100"\nmemory_gb = 0.01\n')
    status, output = run_command("plan", own_job, "--gpus", 1, "--hardware", small, "--trace")
    assert status == 1 and "does not fit" in output


def test_a_shape_that_depends_on_values_is_refused(own_job):
    status, output = trace(own_job, 2, "code.model=traced_model:Picky")
    assert status == 2 and "depends on values" in output
