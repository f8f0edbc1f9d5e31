"""New tokens, adapters on experts, four bits, offload and samples, each on four ranks against one process."""

import pytest
import torch

from meshwright import InputError, Trainer
from meshwright.config import DistributedConfig
from meshwright.launch.local import launch
from meshwright.runtime.session import start_runtime
from meshwright.tools.verify import run as verify
from meshwright.tools.verify.verdict import judge
from tests.lora.support import job, source
from tests.support import selected, slow_but

NF4 = {"quantize": "nf4"}
TOKENS = {"lora": {"train_tokens": [0, 5, 200]}, "data": {"add_tokens": ["<a>", "<b>"]}}
EXPERTS = {"lora": {"rank": 3, "targets": ["all-linear", "experts"]}}
CASES = {
    "tokens, tied": ("tied", TOKENS, {"tp": 2, "pp": 2}),
    "tokens, untied": ("untied", TOKENS | {"optimizer": {"offload": True}}, {"tp": 2, "cp": 2}),
    "tokens, Transformers": ("gemma", TOKENS, {"tp": 2, "pp": 2}),
    "tokens, untied in Transformers": ("gpt_oss", TOKENS, {"pp": 2}),
    "experts": ("experts", EXPERTS, {"ep": 2, "tp": 2}),
    "experts, Transformers": ("gpt_oss", EXPERTS | {"model": NF4}, {"ep": 2}),
    "nf4": ("wide", {"lora": {}, "model": NF4}, {"tp": 2, "pp": 2}),
    "nf4, FSDP": ("wide experts", EXPERTS | {"model": NF4}, {"tp": 2, "ep": 2}),
    "nf4, Transformers": ("wide", {"lora": {}, "model": NF4 | {"implementation": "transformers"}}, {"tp": 2}),
    "offload": ("experts", {"optimizer": {"offload": True}}, {"pp": 2, "ep": 2}),
}
if torch.__version__ < "2.13":  # FSDP shards no bytes there.
    CASES = {name: case for name, case in CASES.items() if name == "nf4" or "model" not in case[1]}


def texts_of(config):
    with Trainer(config) as trainer:
        return trainer.generate(["a", "", "a longer one"], max_tokens=4, temperature=0.5)


def on_ranks(jobs, references, too_narrow):
    with start_runtime(DistributedConfig(device="cpu")):
        found = {
            n: (verify.trace_job(jobs[n], references[n].folder, 2, False), texts_of(jobs[n])) for n in jobs
        }
        with pytest.raises(InputError, match=r"would cut .*o_proj\.weight inside a block of 64"):
            Trainer(too_narrow).evaluate()
    return found


@pytest.fixture(scope="module")
def results(tmp_path_factory, request):
    jobs, references, texts = {}, {}, {}
    for name in dict.fromkeys(["nf4", *selected(request, "name")]):
        model, sections, layout = CASES[name]
        folder = tmp_path_factory.mktemp("case")
        config = job(folder, source(folder, model), optimizer={"lr": 1e-3}).replace(**sections)
        references[name] = verify.record_reference(config.replace(optimizer={"offload": False}), folder, 2)
        jobs[name], texts[name] = config.replace(distributed=layout), texts_of(config)
    return (
        references,
        texts,
        launch(on_ranks, 4, jobs, references, jobs["nf4"].replace(distributed={"tp": 4, "pp": 1})),
    )


@pytest.mark.parametrize("name", slow_but(CASES, "tokens, untied", "experts", "nf4", "nf4, FSDP"))
def test_the_run_and_its_samples_are_those_of_one_process(results, name):
    references, texts, ranks = results
    verdict = judge(name, references[name].trace, ranks[0][name][0])
    assert verdict.passed, str(verdict)
    assert [rank[name][1] for rank in ranks] == [texts[name]] * 4
