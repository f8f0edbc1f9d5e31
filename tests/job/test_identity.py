import dataclasses
from pathlib import Path

import pytest

from meshwright.checkpoint.manifest import read_manifest
from meshwright.config import Config
from meshwright.config.job import ParameterGroup
from meshwright.config.lora import LoraConfig
from meshwright.errors import InputError
from meshwright.job.identity import GROUP_SETTINGS, LATER_KEYS, SETTINGS
from meshwright.job.resolve import resolve
from meshwright.models.decoder.provider import IDENTITY_FIELDS, DecoderProvider
from meshwright.models.spec.architecture import Architecture
from tests.support import DENSE, tiny_job, train

# These keys reach the identity through what they resolve to: the model, the data's digest or the length.
INDIRECT = {
    "model": "source revision files config implementation balancing balancing_bias_rate",
    "data": "train eval_fraction columns tokenizer chat chat_template chat_template_kwargs learn_turns "
    "left_out overlong add_tokens eos_token",
    "train": "steps epochs tokens",
    "checkpoint": "branch_from",
    "lora": "init_from revision",
    "task": "reference teacher revision",
}
# A resume may change these.
FREE = {
    "model": "save_frozen check",
    "data": "eval cache_dir",
    "train": "micro_batch_size recompute compile eval_every eval_at_start patience stop_at skip_steps "
    "skip_spikes rollback",
    "optimizer": "offload",
    "distributed": "dp_shard dp_replicate tp pp cp ep edp_shard sequence_parallel loss_parallel pp_schedule "
    "pp_stages_per_rank pp_split reshard_after_forward timeout_sec device backend",
    "checkpoint": "dir every every_minutes keep milestones keep_every keep_best keep_before_decay "
    "branch_mode branch_optimizer allow_changes grace_sec",
    "code": "callbacks trackers path",
}
FREE_SECTIONS = {"run", "log", "profile", "samples", "export", "slurm"}


def test_each_config_key_is_in_the_identity_or_known_not_to_be():
    """If a new key changes the result, add it to `SETTINGS` and `LATER_KEYS`. If not, add it to `FREE`."""
    for name, section in Config(lora=LoraConfig()):
        if name not in FREE_SECTIONS:
            decided = [*SETTINGS.get(name, ()), *INDIRECT.get(name, "").split(), *FREE.get(name, "").split()]
            assert sorted(type(section).model_fields) == sorted(decided), name
    assert set(ParameterGroup.model_fields) == set(GROUP_SETTINGS)


def test_each_field_of_the_architecture_is_in_the_identity():
    """A new field goes into `IDENTITY_FIELDS` and `LATER_KEYS`."""
    assert {field.name for field in dataclasses.fields(Architecture)} == set(IDENTITY_FIELDS)


def test_the_keys_that_the_first_release_lacks_are_those_with_defaults():
    folder = Path(__file__).parents[1] / "released/0.1.0/runs/lora/checkpoints/step-000003"
    written_out = {f"{name}.{key}" for name, keys in SETTINGS.items() for key in keys}
    written_out |= {f"model {name}" for name in IDENTITY_FIELDS}
    assert written_out - read_manifest(folder).run.identity.keys() == written_out & LATER_KEYS.keys()


def test_another_spelling_of_the_same_run_resumes(tmp_path):
    job = tiny_job(tmp_path, schedule={"warmup_steps": None}, model={"freeze": ["*norm*", "*q_proj*"]})
    train(job.replace(train={"stop_at": 1}))
    same = job.replace(
        train={"stop_at": 2},
        distributed={"param_dtype": "float32"},
        schedule={"warmup_steps": 1},
        optimizer={"fp32_main_params": False},
        model={"freeze": ["*q_proj*", "*norm*"], "implementation": "builtin"},
    )
    assert len(train(same)) == 2
    with pytest.raises(InputError, match='param_dtype: was "float32", is "bfloat16"'):
        train(job.replace(distributed={"param_dtype": "bfloat16"}))


def test_a_run_in_transformers_does_not_decide_for_another_family_in_its_folder():
    run = Path(__file__).parents[1] / "released/0.1.0/runs/gpt2"
    assert isinstance(resolve(tiny_job(run, DENSE), 1).provider, DecoderProvider)
