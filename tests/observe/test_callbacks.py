import gc
import weakref

import pytest

import meshwright as mw
from meshwright.checkpoint.folders import list_checkpoints
from tests.support import tiny_job
from tests.train import toys


class Diary(mw.Callback):
    def __init__(self):
        self.events = []

    def on_start(self, trainer):
        self.events.append(f"start {trainer.step}")

    def on_step(self, trainer, metrics):
        self.events.append(f"step {metrics['step']}")

    def on_evaluation(self, trainer, metrics):
        assert metrics == trainer.evaluate()
        self.events.append(f"evaluation {trainer.step}")

    def on_checkpoint(self, trainer, step):
        self.events.append(f"checkpoint {step}")

    def on_end(self, trainer, result):
        self.events.append(result.status)


def test_callbacks_follow_the_run_through_a_resume(tmp_path):
    diary, data = Diary(), mw.Data(toys.samples(), toys.samples(5))
    for stop_at in (1, None):
        config = toys.settings(tmp_path, train={"eval_every": 2, "stop_at": stop_at})
        with toys.trainer(config, data=data, callbacks=[diary]) as trainer:
            trainer.fit()
    assert ", ".join(diary.events) == (
        "start 0, step 1, checkpoint 1, stopped, "
        "start 1, evaluation 2, step 2, evaluation 3, step 3, checkpoint 3, finished"
    )


class StopAtTwo(mw.Callback):
    def on_step(self, trainer, metrics):
        if trainer.step == 2:
            trainer.stop()


def _fit(config):
    with toys.trainer(config, callbacks=[StopAtTwo()] * (mw.get_rank() == 1)) as trainer:
        result = trainer.fit()
        return result.status, result.step


def test_a_callback_that_one_rank_has_stops_them_all(tmp_path):
    config = toys.settings(tmp_path, export={"dir": str(tmp_path / "out")})
    assert toys.on_ranks(_fit, 2, config) == [("stopped", 2)] * 2
    assert [step for step, _ in list_checkpoints(tmp_path)] == [2]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("callbacks", "message"), [(Diary(), "must be a list"), ([3], "int is not a Callback")]
)
def test_what_is_no_list_of_callbacks_is_refused(tmp_path, callbacks, message):
    with pytest.raises(mw.InputError, match=message):
        toys.trainer(toys.settings(tmp_path), callbacks=callbacks)


def test_the_collector_runs_between_steps_and_never_within_one(tmp_path):
    states, cycles = [], []

    class Littering(mw.LanguageTask):
        def before_batch(self, batch, context):
            states.append((gc.isenabled(), sum(cycle() is not None for cycle in cycles)))
            litter = mw.Callback()
            litter.itself = litter
            cycles.append(weakref.ref(litter))

    mw.Trainer(tiny_job(tmp_path, train={"steps": 3}), task=Littering()).fit()
    assert len(states) > 3 and set(states) == {(False, 0)}
    assert gc.isenabled()
