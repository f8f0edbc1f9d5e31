from meshwright.tools.generate import Sampling, generate
from tests.support import DENSE, tiny_job, train


def test_a_run_that_was_trained_in_float8_generates_without_it(tmp_path, monkeypatch):
    arch = DENSE | {"num_hidden_layers": 1}
    train(tiny_job(tmp_path, arch, data={"tokenizer": "bytes"}, train={"float8": "tensorwise", "steps": 1}))
    made = []
    monkeypatch.setattr("meshwright.models.decoder.provider.float8_linear", lambda *_: made.append(True))
    generate(tmp_path, "ab", Sampling(max_tokens=2), device="cpu")
    assert not made
