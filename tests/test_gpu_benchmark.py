"""How `make bench-gpu` treats a contender. Stand-ins print the steps, with times of their own."""

import sys
from dataclasses import replace

from benchmarks.gpu import Case, measure, table


def run(times, then="", contender="meshwright", seconds=300):
    lines = [f'STEP {{"time": {time}, "peak_bytes": 1}}' for time in times]
    code = f"import time; print(*{lines}, sep='\\n', flush=True); {then}"
    case, recorded = Case("qwen2.5-1.5b", contender, 120_000), []
    measure(case, [sys.executable, "-c", code], seconds, lambda: recorded.append(replace(case)))
    return case, recorded


def test_the_speed_leaves_out_the_first_step_and_is_recorded_after_each():
    ours, recorded = run([100, 104, 106, 108], then="time.sleep(600)")
    assert [case.tokens_per_s for case in recorded] == [None, 30_000, 40_000, 60_000]
    theirs, _ = run([0, 2.5, 5, 7.5], contender="Trainer")
    row = table([ours, theirs], has_targets=True).splitlines()[2]
    assert "| 60,000 | 1.25 × | 3 |" in row
    assert "meets 59,000 (set for an H100); misses 1.5 ×" in row


def test_a_case_that_fails_keeps_its_steps_and_tells_why():
    case, recorded = run([0, 2], then="raise MemoryError('out of memory')")
    assert (case.tokens_per_s, case.failure) == (60_000, "MemoryError: out of memory")
    assert recorded[-1] == case


def test_a_case_is_ended_when_its_time_is_up():
    case, _ = run([], then="time.sleep(600)", seconds=0)
    assert case.failure == "No timed step ended within 0 s."
