"""Things that change under a run. tests/chaos/nodes.py has those that several nodes must meet together."""

import shutil

import pytest
import torch

from meshwright import LanguageTask
from meshwright.checkpoint.folders import list_checkpoints
from meshwright.checkpoint.store import find_checkpoint
from meshwright.errors import RunError
from meshwright.launch.local import launch
from meshwright.train.trainer import Trainer
from tests.support import run_command, tiny_job, train, uneven_rows, write_rows


def steps_in(folder):
    return [step for step, _ in list_checkpoints(folder)]


class FailsInEvaluation(LanguageTask):
    def loss(self, outputs, batch, context):
        if context.mode != "train" and context.runtime.rank == 1:
            raise ZeroDivisionError("planted")
        return super().loss(outputs, batch, context)


def fit_and_fail(config):
    with Trainer(config, task=FailsInEvaluation()) as trainer:
        trainer.fit()


def test_a_failure_in_one_ranks_evaluation_loses_no_step(tmp_path):
    with pytest.raises(RunError, match="planted"):
        launch(fit_and_fail, 2, tiny_job(tmp_path, train={"eval_every": 3}))
    assert steps_in(tmp_path) == [3]


def test_the_config_of_a_copied_run_trains_the_copy(tmp_path):
    train(tiny_job(tmp_path / "run", train={"stop_at": 2}))
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    status, output = run_command("train", tmp_path / "copy/config.toml", "train.stop_at=3")
    assert (status, steps_in(tmp_path / "run"), steps_in(tmp_path / "copy")) == (0, [2], [2, 3]), output


def test_the_best_step_is_not_chosen_across_two_held_out_sets(tmp_path):
    easy = write_rows(tmp_path / "easy.jsonl", [{"input_ids": [7] * 9}])
    hard = write_rows(tmp_path / "hard.jsonl", uneven_rows(9, seed=3))
    config = tiny_job(tmp_path / "run", train={"eval_every": 1}, checkpoint={"keep_best": True})
    for stop, data in enumerate([easy, hard], 1):
        lines = train(config.replace(data={"eval": data}, train={"stop_at": stop}))
    record = find_checkpoint(tmp_path / "run").run
    assert (record.kept, record.best_loss) == ({"1": ["best before"], "2": ["best"]}, lines[1]["eval/loss"])
    assert "The held-out data has changed" in (tmp_path / "run/logs/rank-0.log").read_text()


def test_training_does_not_prune_a_checkpoint_that_is_being_read(tmp_path):
    config = tiny_job(tmp_path, checkpoint={"every": 1, "keep": 1})
    train(config.replace(train={"stop_at": 1}))
    checkpoint = find_checkpoint(tmp_path)
    train(config.replace(train={"stop_at": 3}))
    assert all(torch.isfinite(checkpoint.read(key)).all() for key in checkpoint.tensors)
    checkpoint.release()
    train(config.replace(train={"stop_at": 4}))
    assert steps_in(tmp_path) == [4]
