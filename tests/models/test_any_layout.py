"""Transformers' models on real ranks, against plain Transformers. `make census` tries all of them."""

import json

import pytest
import torch

from meshwright.config import DistributedConfig
from meshwright.errors import InputError
from meshwright.launch.local import launch
from meshwright.models.transformers import attention
from meshwright.runtime.session import start_runtime
from meshwright.tasks.task import Task
from meshwright.train import check
from meshwright.train.trainer import Trainer
from tests.census import families, judge
from tests.census.configs import TYPES

pytestmark = pytest.mark.skipif("gemma4_text" not in TYPES, reason="This Transformers lacks Gemma 4.")
CASES = {
    "gemma4_text": [({"pp": 2, "tp": 2, "ep": 2, "pp_schedule": "zbv"}, "none")],
    "gpt_oss": [({"tp": 4, "ep": 2}, "selective")],
    "qwen3_5_text": [({"cp": 2, "pp": 2, "pp_schedule": "interleaved_1f1b"}, "full")],
    "gpt2": [({"tp": 2, "cp": 2, "loss_parallel": False}, "selective")],
}
RUNS = [("deepseek_v3", False), ("gpt2", True)]


class Outputs(Task):
    def __init__(self, output):
        self.output = output

    def inputs(self, batch, context):
        return {"input_ids": batch["ids"], "targets": batch["ids"].roll(-1, 1), "output": self.output}

    def predict(self, outputs, batch, context):
        return outputs[self.output]


def predictions(folder):
    config = judge.job(folder / "outputs", folder / "gemma4_text/source", distributed={"tp": 2, "cp": 2})
    found = {}
    for output in ("logits", "logprobs", "hidden"):
        with Trainer(config, task=Outputs(output)) as trainer:
            (found[output],) = trainer.predict([{"ids": torch.tensor(judge.documents()[0])}])
    return found


def with_a_fault_in_cp(folder, **sections):
    """Other ranks' keys and values lose their gradients, which only the check on real ranks can see."""
    gather = attention.gather_over
    attention.gather_over = lambda x, axis: gather(x, axis).detach() if axis.size > 1 else x
    config = judge.job(folder / "faulty", folder / "gpt2/source", distributed={"tp": 2, "cp": 2}, **sections)
    try:
        with Trainer(config) as trainer:
            return trainer.fit().status
    except InputError as refusal:
        return str(refusal)
    finally:
        attention.gather_over = gather


def on_each_rank(folder, jobs):
    with start_runtime(DistributedConfig(device="cpu")):
        families.train_in_two_layouts(jobs)
        return {
            **{name: families.judge_layouts([name], folder, cases) for name, cases in CASES.items()},
            "outputs": predictions(folder),
            "fault": with_a_fault_in_cp(folder),
            "unchecked": with_a_fault_in_cp(folder, model={"check": False}),
        }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


@pytest.fixture(scope="module")
def results(folder):
    for name in {*CASES, *dict(RUNS)}:
        families.save_family(name, folder)
    jobs = [(name, families.job_of(name, folder, "split", has_lora)) for name, has_lora in RUNS]
    return launch(on_each_rank, 4, folder, jobs)


@pytest.mark.parametrize("name", CASES)
def test_every_gradient_is_that_of_plain_transformers(results, name):
    assert list(results[0][name].values()) == [("right", "")]


@pytest.mark.parametrize(("name", "has_lora"), RUNS)
def test_a_run_goes_on_in_another_layout_and_exports_to_its_own_loss(results, folder, name, has_lora):
    families.assert_resumed_and_exported(name, folder, has_lora)


@torch.no_grad()
def test_every_output_is_that_of_plain_transformers_under_tp_and_cp(results, folder):
    ids = torch.tensor(judge.documents()[0])
    model, hidden = judge.load_plain(folder / "gemma4_text/source"), []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0][0]))
    logits = model(ids[None]).logits[0]
    logprobs = logits.log_softmax(1).gather(1, ids.roll(-1)[:, None])[:, 0]
    expected = {"logits": logits, "logprobs": logprobs, "hidden": hidden[0]}
    torch.testing.assert_close(results[0]["outputs"], expected, rtol=1e-3, atol=1e-3)


def test_a_wrong_layout_is_refused_on_every_rank_with_the_dimension_the_tensor_and_a_way_out(results):
    (refusal,) = {result["fault"] for result in results}
    assert "the gradient of transformer." in refusal
    assert "The fault is in cp: dp_shard 2 × tp 2 passes, with distributed.cp=1" in refusal
    assert results[0]["unchecked"] == "finished"


def test_the_check_is_remembered_until_the_job_changes(results, folder, monkeypatch):
    checks = []
    monkeypatch.setattr(check, "find_fault", lambda *_: checks.append(1))
    config = judge.job(folder / "remembered", folder / "gpt2/source", train={"epochs": None, "steps": 4})
    for stop, recompute, count in ((1, "none", 1), (2, "none", 1), (3, "full", 2)):
        Trainer(config.replace(train={"stop_at": stop, "recompute": recompute})).fit()
        assert len(checks) == count
    assert json.loads((folder / "remembered/checked.json").read_text())["format_version"] == 1
