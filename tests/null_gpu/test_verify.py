"""`verify` on the CUDA path, where float32 runs other kernels than training does."""

from pathlib import Path

from meshwright.tools.verify.run import verify
from tests.null_gpu.support import cpu_job

CUDA = {"device": "cuda"}


def test_the_jobs_own_dtype_and_compiling_are_compared_in_its_layout(tmp_path):
    verdict = verify(cpu_job(tmp_path, train={"compile": "auto"}, distributed=CUDA), 2, steps=1)
    assert verdict.passed, str(verdict)
    assert "dp_shard 2 on cuda (bfloat16, compiled) against float32" in str(verdict)


def test_a_faulty_kernel_is_caught_on_the_only_gpu_while_the_layout_runs_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr("meshwright.tools.verify.run.device_count", lambda kind: 1)
    code = {"model": "tests.tools.faults:HalvedKeyGradient", "path": str(Path(__file__).parents[2])}
    verdict = verify(cpu_job(tmp_path, arch={}, code=code, distributed=CUDA), 2, steps=1)
    assert all(check.passed for check in verdict.checks)
    assert not verdict.passed
    assert "one process on cuda (bfloat16) against float32" in str(verdict)
    assert "self_attn.k_proj.weight" in str(verdict).splitlines()[-1]
