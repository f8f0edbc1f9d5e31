"""Each dimension and schedule on four null GPUs, over torch's real NCCL process groups."""

import functools
import os
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.runtime.session import start_runtime
from meshwright.tools.verify import run as verify
from meshwright.tools.verify.verdict import judge
from tests.null_gpu import control, traces
from tests.null_gpu.replay import find_deadlock
from tests.null_gpu.support import DENSE, SPARSE, assert_follows, cpu_job, fit_each, history, on_gpu, on_ranks
from tests.support import scratch, train

RANKS = 4
pytestmark = pytest.mark.timeout(1500)  # The first test waits for the ranks to run every case.
DEEP = {"num_hidden_layers": 4}
# A model, a layout, and other settings.
CASES = {
    "fsdp": (DENSE, {}, {}),
    "hsdp": (SPARSE, {"dp_shard": 2, "dp_replicate": 2}, {}),
    "tp": (DENSE, {"tp": 4}, {}),
    "tp, compiled": (DENSE, {"tp": 2}, {"train": {"compile": "auto", "recompute": "selective"}}),
    "tp, selective": (DENSE, {"tp": 4}, {"train": {"recompute": "selective"}}),
    "cp": (DENSE, {"cp": 4}, {}),
    "cp, selective": (DENSE, {"cp": 4}, {"train": {"recompute": "selective"}}),
    "ep": (SPARSE, {"ep": 4}, {}),
    "ep, selective": (SPARSE, {"ep": 4}, {"train": {"recompute": "selective"}}),
    "ep, compiled": (SPARSE, {"ep": 2}, {"train": {"compile": "auto", "recompute": "full"}}),
    "tp, cp, ep, Muon": (SPARSE, {"tp": 2, "cp": 2, "ep": 4}, {"optimizer": {"name": "muon"}}),
    "gpipe": (DENSE | DEEP, {"pp": 2, "pp_schedule": "gpipe"}, {}),
    "1f1b": (DENSE | DEEP, {"pp": 4}, {}),
    "interleaved_1f1b": (DENSE | DEEP, {"pp": 2, "cp": 2, "pp_schedule": "interleaved_1f1b"}, {}),
    "zero_bubble": (DENSE | DEEP, {"pp": 2, "tp": 2, "pp_schedule": "interleaved_zero_bubble"}, {}),
    "zbv": (SPARSE | DEEP, {"pp": 2, "ep": 2, "pp_schedule": "zbv"}, {}),
    "Transformers": (
        DENSE,
        {"dp_shard": 2, "dp_replicate": 2},
        {"model": {"implementation": "transformers"}},
    ),
    "Transformers, tp, pp, ep, compiled": (
        SPARSE | DEEP,
        {"tp": 2, "pp": 2, "ep": 2},
        {"model": {"implementation": "transformers"}, "train": {"compile": "auto", "recompute": "selective"}},
    ),
    "Transformers, tp, cp, compiled": (
        DENSE | {"model_type": "gemma2", "sliding_window": 5},
        {"tp": 2, "cp": 2},
        {"train": {"compile": "auto", "recompute": "full"}},
    ),
}
EXACT = ("hsdp", "tp", "tp, cp, ep, Muon", "zero_bubble", "zbv")
"""Also run in float32, where every gradient must be that of one process on the CPU."""


@functools.cache
def jobs_of(case):
    arch, layout, sections = CASES[case]
    folder = Path(tempfile.mkdtemp(dir=scratch()))
    cpu = cpu_job(folder / "cpu", arch, **sections).replace(train={"steps": 2})
    gpu = on_gpu(cpu, folder / "gpu", **layout).replace(export={"dir": str(folder / "export")})
    return cpu.replace(train={"compile": False}), gpu


class _Measured(mw.LanguageTask):
    def metrics(self):
        return {"mean": mw.Mean(), "most": mw.Max()}

    def loss(self, outputs, batch, context):
        for metric in context.metrics.values():
            metric.update(outputs["loss_sum"].detach())
        return super().loss(outputs, batch, context)


class _CountingReads(mw.Callback):
    def __init__(self):
        self.reads = []

    def on_step(self, trainer, metrics):
        self.reads.append(control.blocking_reads())


def _reads_in_a_step(config):
    counter = _CountingReads()
    with mw.Trainer(config, task=_Measured(), callbacks=[counter]) as trainer:
        trainer.fit()
    return counter.reads[2] - counter.reads[1]


def _crossed_collectives(folder):
    """Half the ranks queue two groups' collectives in the other order. The null GPU itself survives that."""
    with start_runtime(mw.DistributedConfig(device="cuda", tp=2)) as runtime:
        groups, one = [runtime.mesh.tp.group, runtime.mesh.world.group], torch.ones(1, device="cuda")
        with control.tracing(folder / f"{runtime.rank}.trace"):
            for order in (groups, groups[:: 1 if runtime.rank % 2 else -1]):
                control.note("crossed" if order is not groups else "in order")
                for work in [dist.all_reduce(one.clone(), group=group, async_op=True) for group in order]:
                    work.wait()


def _everything(runs, exact, counted, folder):
    """Starting ranks costs more than the steps, so one launch serves all tests."""
    fit_each([config.replace(train={"stop_at": 1}) for config in runs])
    found = {"devices": fit_each(runs), "rank": int(os.environ["LOCAL_RANK"])}
    found["exact"] = {case: verify.trace_job(config, at, 1, False) for case, (config, at) in exact.items()}
    found["reads"] = {case: _reads_in_a_step(config) for case, config in counted.items()}
    _crossed_collectives(folder)
    return found


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    references, exact, counted = {}, {}, {}
    for case in EXACT:
        cpu, gpu = jobs_of(case)
        references[case] = verify.record_reference(cpu, tmp_path_factory.mktemp("reference"), 1)
        exact[case] = gpu.replace(distributed={"param_dtype": "float32"}), references[case].folder
    for case in ("hsdp", "tp", "cp", "1f1b", "ep"):
        counted[case] = jobs_of(case)[1].replace(
            run={"dir": str(tmp_path_factory.mktemp("reads"))},
            train={"steps": 4},
            model={"balancing": "bias"} if case == "hsdp" else {},
            checkpoint={"every": 0},
            export={"dir": None},
        )
    crossed = tmp_path_factory.mktemp("crossed")
    ranks = on_ranks(_everything, RANKS, [jobs_of(case)[1] for case in CASES], exact, counted, crossed)
    return {"ranks": ranks, "references": references, "crossed": crossed}


def traces_in(folder):
    return [traces.read_trace(Path(folder, f"{rank}.trace")) for rank in range(RANKS)]


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_follows_float32_on_the_cpu_and_exports(ran, case):
    cpu, gpu = jobs_of(case)
    assert_follows(history(gpu), train(cpu))
    exported = mw.Trainer(cpu_job(Path(cpu.run.dir, "exported"), {}, model={"source": gpu.export.dir}))
    assert exported.evaluate()["eval/loss"] == pytest.approx(history(gpu)[-1]["eval/loss"], rel=1e-2)


@pytest.mark.parametrize("case", EXACT)
def test_every_gradient_is_that_of_one_process_in_float32(ran, case):
    verdict = judge(case, ran["references"][case].trace, ran["ranks"][0]["exact"][case])
    assert verdict.passed, str(verdict)


@pytest.mark.parametrize("case", CASES)
def test_no_run_deadlocks_under_nccls_rules(ran, case):
    assert find_deadlock(traces_in(jobs_of(case)[1].run.dir)) is None


def test_the_replay_finds_a_planted_deadlock(ran):
    report = find_deadlock(traces_in(ran["crossed"]))
    assert "Rank 0's device waits" in report and "crossed" in report and "in order" not in report


def test_a_step_reads_the_device_once_with_callbacks_metrics_and_experts(ran):
    micro_batches = 1  # Under ep, each reads once in its one sparse layer.
    for rank in ran["ranks"]:
        assert rank["reads"] == {"hsdp": 1, "tp": 1, "cp": 1, "1f1b": 1, "ep": 1 + micro_batches}


@pytest.mark.parametrize("axis", ["tp", "cp", "ep"])
def test_selective_recomputation_sends_nothing_again(ran, axis):
    plain, selective = (
        sum(c.bytes for c in traces.collectives(traces_in(jobs_of(case)[1].run.dir)[0]) if c.stream != "0")
        for case in (axis, f"{axis}, selective")
    )
    assert selective == pytest.approx(plain, rel=1e-3)


def test_a_rank_makes_a_context_only_on_its_own_device(ran):
    assert [rank["devices"] for rank in ran["ranks"]] == [[rank["rank"]] for rank in ran["ranks"]]
