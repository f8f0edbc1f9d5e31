"""The decisions alone, on made-up losses."""

import math

from meshwright.checkpoint.schema import CourseState
from meshwright.config.train import TrainConfig
from meshwright.step.course import LEAST_STEPS, MOST_SPIKES, PATIENCE, Course


def take(steps, state=None, **train):
    """The steps that are skipped, and those that the first rollback would pass over."""
    course, skipped = Course(TrainConfig(**train), state or CourseState()), []
    for step, (loss, norm) in enumerate(steps, 1):
        limits = course.limits(step)
        is_spike = limits is not None and (loss > limits.loss or norm > limits.grad_norm)
        skipped += [step] * is_spike
        if passed := course.observe(step, loss, norm, is_spike):
            return skipped, passed
    return skipped, None


CALM = [(2 + 0.05 * math.sin(2 * step), 1 + 0.2 * math.cos(2 * step)) for step in range(30)]


def test_a_spike_of_either_number_is_skipped_and_does_not_count_as_usual():
    steps = [*CALM, (3, 1), (2, 9), (2.1, 1.3), (3, 1)]
    assert take(steps, skip_spikes=6) == ([31, 32, 34], None)


def test_nothing_is_a_spike_before_there_is_a_history_or_for_rounding():
    assert take([*CALM[: LEAST_STEPS - 1], (9, 9)], skip_spikes=6) == ([], None)
    assert take([(1, 1)] * 30 + [(1.001, 1.001)], skip_spikes=6) == ([], None)


def test_a_lasting_change_becomes_usual():
    assert take(CALM + [(4, 1)] * 60, skip_spikes=6) == ([*range(31, 31 + MOST_SPIKES)], None)


def test_only_a_loss_that_stays_high_or_gradients_that_stay_infinite_roll_back():
    assert take(CALM + [(4, 1)] * (PATIENCE - 1) + CALM + [(2, 50)] * 9, rollback=1) == ([], None)
    for bad in [(4, 1), (math.nan, math.nan)]:
        assert take(CALM + [bad] * 9, rollback=1) == ([], range(30, 31 + PATIENCE))


def test_after_a_rollback_the_rest_of_the_bad_data_is_passed_over_too():
    steps = CALM + [(4, 1)] * 8 + CALM + [(4, 1)]
    assert take(steps, CourseState(passed=[(30, 35)]), rollback=1) == ([*range(30, 39)], None)
