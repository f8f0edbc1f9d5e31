"""The call that both implementations answer, against plain Transformers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from meshwright.errors import InputError
from meshwright.job.build import build_model
from meshwright.job.fill import fill_model
from meshwright.job.resolve import resolve
from meshwright.runtime.session import start_runtime
from tests.weights import tiny

MODELS = {
    "builtin": ("llama", {}),
    "plain head": ("llama", {}),
    "capped head": ("gemma2", {"head_dim": 8, "final_logit_softcapping": 0.5}),
    "scaled head": ("granite", {"logits_scaling": 8.0}),
    "biased head": ("phi", {}),
}
IDS = np.array([[5, 6, 7, 8, 9, 3, 0], [9, 8, 7, 0, 0, 0, 0]])
ROWS = {
    "input_ids": IDS,
    "position_ids": np.array([[0, 1, 2, 3, 0, 1, 0], [0, 1, 2, 0, 0, 0, 0]]),
    "attention_mask": IDS != 0,
}
TARGETS = np.array([[6, -100, 8, 1, 3, 2, 4], [-100, 7, 1, -100, -100, -100, -100]])


@pytest.fixture(params=MODELS, scope="module")
def models(request, tmp_path_factory):
    """Our stage, a function that calls it as the trainer does, and Transformers' model."""
    folder, (family, keys) = tmp_path_factory.mktemp("language"), MODELS[request.param]
    source = tiny.save_model(folder / "source", family, **keys)
    implementation = "builtin" if request.param == "builtin" else "transformers"
    config = tiny.job(folder, source, model={"implementation": implementation})
    with start_runtime(config) as runtime:
        model = build_model(resolve(config, 1), runtime)
        fill_model(model, 0, runtime)
        stage = model.stages[0].eval()
        if implementation == "transformers":
            assert stage.recipe.chunks_loss
        yield (
            stage,
            lambda **inputs: stage(**model.provider.prepare_inputs(inputs, runtime)),
            tiny.load_model(source, attn_implementation="eager"),  # Some releases' SDPA drops the soft cap.
        )


def each_document_alone(function):
    """`function` of the three documents of `ROWS`, laid out as they are, with zeros at the padding."""
    a, b, c = (function(torch.tensor([ids]))[0] for ids in ([5, 6, 7, 8], [9, 3], [9, 8, 7]))
    return torch.stack([F.pad(torch.cat([a, b]), (0, 0, 0, 1)), F.pad(c, (0, 0, 0, 4))])


def test_each_output_is_that_of_transformers(models):
    _, call, reference = models
    logits = each_document_alone(lambda ids: reference(ids).logits)
    hidden = each_document_alone(lambda ids: reference.model(ids).last_hidden_state)
    targets = torch.tensor(np.where(IDS != 0, TARGETS, -100))
    logprobs = -F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    expected = {"logits": logits, "hidden": hidden, "logprobs": logprobs, "loss_sum": -logprobs.sum()}
    for output, value in expected.items():
        found = call(**ROWS, targets=TARGETS, output=output)
        torch.testing.assert_close(found, {output: value}, rtol=1e-4, atol=1e-5)
    assert (list(call(**ROWS)), list(call(**ROWS, targets=TARGETS))) == (["logits"], ["loss_sum"])


def test_the_loss_has_the_gradients_of_transformers(models):
    stage, call, reference = models
    call(**ROWS, targets=TARGETS)["loss_sum"].backward()
    logits = each_document_alone(lambda ids: reference(ids).logits)
    targets = torch.tensor(np.where(IDS != 0, TARGETS, -100))
    F.cross_entropy(logits.transpose(1, 2), targets, reduction="sum").backward()
    ours, theirs = ({name: p.grad for name, p in model.named_parameters()} for model in (stage, reference))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": IDS, "output": "states"}, "output='states' must be"),
        ({"input_ids": IDS, "output": "logprobs"}, "with targets"),
        ({"input_ids": IDS, "targets": IDS + 10**6}, "targets holds 1000005"),
        ({"ids": IDS}, "must be a dict with input_ids"),
    ],
)
def test_a_wrong_call_is_refused(models, inputs, message):
    with pytest.raises(InputError, match=message):
        models[1](**inputs)
