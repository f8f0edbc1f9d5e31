"""The post-training tasks, and steering, on the null GPU in bfloat16, beside float32 on the CPU."""

from pathlib import Path

import pytest

import meshwright as mw
from tests.null_gpu import control
from tests.null_gpu.support import DENSE, assert_follows, cpu_job, history, on_gpu, on_ranks
from tests.reference import saved_model
from tests.support import train, uneven_rows, write_rows
from tests.tasks.definitions import LOSSES, rows_for

LAYOUTS = {"alone": (1, {}), "tp and pp": (4, {"tp": 2, "pp": 2}), "cp and FSDP": (4, {"cp": 2})}


class _CountingReads(mw.Callback):
    def __init__(self):
        self.reads = []

    def on_step(self, trainer, metrics):
        self.reads.append(control.blocking_reads())


def _reads_in_a_step(configs):
    reads = []
    for config in configs:
        with mw.Trainer(config, callbacks=[counter := _CountingReads()]) as trainer:
            trainer.fit()
        reads.append(counter.reads[2] - counter.reads[1])
    return reads


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("tasks"), {}
    saved_model(folder / "teacher", DENSE | {"hidden_size": 128, "initializer_range": 0.05})
    for task in LOSSES:
        rows = write_rows(folder / f"{task}.jsonl", rows_for(task, 28))
        jobs[task] = cpu_job(
            folder / task,
            DENSE | {"initializer_range": 0.02},
            data={"train": rows, "eval": rows},
            task={"name": task} | ({"teacher": str(folder / "teacher")} if task == "distill" else {}),
            train={"steps": 4},
            checkpoint={"every": 0},
            **({"lora": {}} if task == "dpo" else {}),
        )
        train(jobs[task])
    return jobs


def test_steering_and_a_mixture_add_no_read(tmp_path):
    sources = [write_rows(tmp_path / f"{seed}.jsonl", uneven_rows(seed=seed)) for seed in (1, 2)]
    steering = {"steps": 4, "skip_steps": [3], "skip_spikes": 6, "rollback": 1}
    job = cpu_job(tmp_path / "cpu", DENSE, data={"train": sources}, train=steering, checkpoint={"every": 99})
    gpu, lines = on_gpu(job, tmp_path / "gpu", tp=2), train(job)
    assert on_ranks(_reads_in_a_step, 2, [gpu]) == [[1]] * 2
    for line, expected in zip(history(gpu), lines, strict=True):
        assert line.get("skipped") == expected.get("skipped")
        for key in ("loss", "sources/1.jsonl/loss"):
            assert line[key] == pytest.approx(expected[key], rel=0.01)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_task_follows_the_cpu_and_reads_the_device_once_a_step(jobs, tmp_path, name):
    ranks, layout = LAYOUTS[name]
    on_gpus = [on_gpu(job, Path(tmp_path, task), **layout) for task, job in jobs.items()]
    if ranks == 1:
        on_gpus = [job.replace(train={"compile": "auto"}) for job in on_gpus]
    assert on_ranks(_reads_in_a_step, ranks, on_gpus) == [[1] * len(jobs)] * ranks
    for gpu, cpu in zip(on_gpus, jobs.values(), strict=True):
        assert_follows(history(gpu), history(cpu))
