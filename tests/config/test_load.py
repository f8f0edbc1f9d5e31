import subprocess
import sys

import pytest

from meshwright.config import Config, dump_config, load_config
from meshwright.errors import InputError


def job(tmp_path, text, name="job.toml"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def test_toml_yaml_and_overrides_read_exponents_as_numbers(tmp_path):
    from_toml = load_config(job(tmp_path, "[optimizer]\nlr = 1e-4\n[model.config]\nrms_norm_eps = 1e-5"))
    from_yaml = load_config(
        job(tmp_path, "optimizer: {lr: 1e-4}\nmodel: {config: {rms_norm_eps: 1e-5}}", "job.yaml")
    )
    overridden = load_config(
        None, ["run.dir=runs/job", "optimizer.lr=1e-4", "model.config.rms_norm_eps=1e-5"]
    )
    assert from_toml == from_yaml == overridden
    assert (from_yaml.optimizer.lr, from_yaml.model.config["rms_norm_eps"]) == (1e-4, 1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "did you mean train.steps"),
        ("train.lr=3", "did you mean optimizer.lr"),
        ("trian.steps=3", "did you mean train?"),
        ("train.steps=many", "train.steps='many': expected a valid integer"),
        ("train.steps=true", "train.steps=True: expected a number"),
        ("optimizer.lr=nan", "finite"),
        ("schedule.name=cos", "'constant', 'linear', 'cosine' or 'wsd'"),
        ("distributed.tp=0", "distributed.tp=0"),
        ("distributed.tp=-1", "distributed.tp=-1"),
        ("distributed.dp_shard=-2", "or -1 for the ranks that are left"),
        ("optimizer.muon_momentum=0.5", "no effect"),
        ("steps", "section.key=value"),
    ],
)
def test_a_bad_setting_is_named_with_what_would_work(override, message):
    with pytest.raises(InputError) as error:
        load_config(None, [override])
    assert message in str(error.value)


def test_a_misspelt_key_inside_a_union_gives_one_message():
    with pytest.raises(InputError) as error:
        load_config(None, ['data.train=[{path="a", wieght=1}]'])
    assert str(error.value) == "data.train.0.wieght is not a setting; did you mean data.train.0.weight?"


def test_text_settings_keep_what_looks_like_a_number():
    assert load_config(None, ["run.dir=007"]).run.dir == "007"


def test_a_job_extends_another_and_a_later_length_replaces_an_earlier(tmp_path):
    job(tmp_path, "[train]\nsteps = 5\nseed = 3\n[distributed]\ntimeout_sec = 5", "base.toml")
    config = load_config(
        job(tmp_path, 'extends = "base.toml"\n[train]\nepochs = 2'), ["distributed.nccl_timeout_sec=9"]
    )
    assert (config.train.steps, config.train.epochs, config.train.seed) == (None, 2, 3)
    assert config.distributed.timeout_sec == 9


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("job.toml", 'extends = "job.toml"', "extends itself"),
        ("job.toml", "a = " + "[" * 5000 + "]" * 5000, "levels deep"),
        ("job.toml", "#" * 2**21, "larger than"),
        ("job.toml", "format_version = 2", "format_version 2"),
        ("job.toml", "[train]\nsteps\u00a0= 3", "no-break space"),
        ("job.yaml", "train: {steps: 1, steps: 2}", "given twice"),
        ("job.yaml", "train: {<<: {seed: 1}, steps: 1, steps: 2}", "given twice"),
        (
            "job.yaml",
            "a0: &a0 {a: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(40)),
            "merge keys",
        ),
        ("job.yaml", "a: !!bool perhaps", "not valid YAML"),
        ("job.yaml", "? [[a]]\n: 1", "a key may not be a list"),
        ("job.yaml", "a: !!python/name:os.system", "not valid YAML"),
        (
            "job.yaml",
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25)),
            "values",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_a_job_is_refused_by_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        load_config(job(tmp_path, text, name))


def test_a_dumped_job_reads_back_equal(tmp_path):
    config = Config().replace(
        model={"config": {"rope_scaling": None, "hidden_size": 8}},
        lora={"rank": 2},
        code={"path": "/somewhere"},
    )
    assert load_config(job(tmp_path, dump_config(config))).model_dump() == config.model_dump()


def test_config_and_help_do_not_import_torch():
    code = (
        "import sys, meshwright, meshwright.cli as cli; from meshwright.config import load_config\n"
        "load_config().distributed.resolve(4)\n"
        "try: cli.main(['--help'])\n"
        "except SystemExit: print('torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "verify" in output
    assert output.endswith("False\n")


def test_yaml_and_overrides_follow_yaml_1_2(tmp_path):
    text = """
        slurm: {time: 12:00:00}
        train: {<<: {steps: 1, seed: 2}, steps: 0100}
        data: {pack: no}
        model: {config: {tie_word_embeddings: no, id2label: {"0": no}}}
        log: {name: 2026-01-02T03:04:05, hyperparameters: {country: NO}}
    """
    config = load_config(job(tmp_path, text, "job.yaml"), ["log.hyperparameters.lang=no"])
    assert (config.slurm.time, config.log.name) == ("12:00:00", "2026-01-02T03:04:05")
    assert (config.train.steps, config.train.seed, config.data.pack) == (100, 2, False)
    assert config.model.config == {"tie_word_embeddings": False, "id2label": {"0": "no"}}
    assert config.log.hyperparameters == {"country": "NO", "lang": "no"}
