"""Samples, the evaluation before the first step, and finishing early."""

import json

import pytest
import torch
import transformers

from meshwright import InputError, Tracker, Trainer, __version__
from meshwright.observe.samples import read_samples
from tests.lora.support import job, source
from tests.support import curve, run_command, stored_tensors, tiny_job, train

PROMPTS = ["<script>alert(1)</script>", "é\x1b[2J"]


class Keeping(Tracker):
    def __init__(self):
        self.samples = {}

    def log_samples(self, step, samples):
        self.samples[step] = list(samples)


def test_samples_go_everywhere_as_text_and_change_no_bit_of_the_run(tmp_path, capsys):
    config = job(tmp_path, source(tmp_path, "gpt2"), train={"steps": 4, "eval_every": 2})  # It has dropout.
    plain = train(config.replace(run={"dir": str(tmp_path / "plain")}))
    (tmp_path / "prompts.txt").write_bytes("\r\n".join([*PROMPTS, ""]).encode("utf-8-sig"))
    samples = {"file": str(tmp_path / "prompts.txt"), "max_tokens": 5, "temperature": 1}
    config = config.replace(samples=samples, train={"eval_at_start": True})
    with Trainer(config, trackers=[tracker := Keeping()]) as trainer:
        trainer.fit()
        texts = trainer.generate()
    assert curve(train(config)[1:]) == curve(plain)
    torch.testing.assert_close(
        stored_tensors(tmp_path / "run"), stored_tensors(tmp_path / "plain"), rtol=0, atol=0
    )
    assert tracker.samples == read_samples(tmp_path / "run") and list(tracker.samples) == [0, 2, 4]
    assert tracker.samples[4] == list(zip(PROMPTS, texts, strict=True))
    log = capsys.readouterr().out
    assert f"step 4  {PROMPTS[0]!r} -> " in log and "\x1b" not in log
    run_command("report", tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and PROMPTS[0] not in page


@pytest.mark.parametrize("name", ["tied", "gemma"])
def test_greedy_text_is_that_of_transformers(tmp_path, name):
    base = source(tmp_path, name, initializer_range=0.5)
    ids = transformers.AutoModelForCausalLM.from_pretrained(base).generate(
        torch.tensor([list(b"ab")]), max_new_tokens=6, do_sample=False, eos_token_id=256
    )
    expected = bytes(ids[0, 2:].tolist()).decode(errors="replace")
    assert Trainer(job(tmp_path, base)).generate("ab", max_tokens=6) == expected


def test_patience_finishes_the_run_and_counts_across_a_resume(tmp_path):
    """At this rate the held-out loss of random ids only rises."""
    settings = {"steps": 50, "eval_every": 1, "eval_at_start": True, "patience": 3}
    config = tiny_job(
        tmp_path, train=settings, optimizer={"lr": 0.5}, export={"dir": str(tmp_path / "export")}
    )
    train(config.replace(train={"stop_at": 2}))
    assert [(r.status, r.step) for r in (Trainer(config).fit() for _ in range(2))] == [("finished", 3)] * 2
    assert json.loads((tmp_path / "export/meshwright_export.json").read_text())["step"] == 3
    assert [line["step"] for line in train(config.replace(train={"patience": 4}))] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": {"patience": 1}, "data": {"eval": None}}, "train.patience needs held-out data"),
        ({"samples": {}}, "give either prompts or file"),
        ({"samples": {"prompts": ["a"]}}, "no tokenizer"),
        ({"samples": {"file": "absent.txt"}}, "Cannot read samples.file"),
        ({"model": {"quantize": "nf4"}}, "needs a \\[lora\\] section"),
    ],
)
def test_what_would_fail_at_an_evaluation_is_refused_before_the_first_step(tmp_path, sections, message):
    with pytest.raises(InputError, match=message):
        train(tiny_job(tmp_path, **sections))
    assert not (tmp_path / "metrics.jsonl").exists()


def test_offload_gives_the_same_run_and_resumes_without_it(tmp_path):
    config = tiny_job(tmp_path / "plain", train={"steps": 4}, distributed={"param_dtype": "bfloat16"})
    other = config.replace(run={"dir": str(tmp_path / "offloaded")})
    train(other.replace(optimizer={"offload": True}, train={"stop_at": 2}))
    assert curve(train(other)) == curve(train(config))


def test_the_version_is_printed():
    assert run_command("--version") == (0, f"meshwright {__version__}\n")
