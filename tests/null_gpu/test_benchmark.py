import json
import subprocess
import sys


def test_the_gpu_benchmark_times_both_contenders_on_both_workloads(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--seconds", "3000"]
    subprocess.run([*command, "--output", tmp_path / "figures.json"], check=True)
    cases = json.loads((tmp_path / "figures.json").read_text())["cases"]
    assert [len(case["step_seconds"]) for case in cases] == [3] * 4
