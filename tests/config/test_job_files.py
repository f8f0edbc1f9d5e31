"""Job files as people save them, and the forms of the `[data]` section."""

import pytest

from meshwright.config import dump_config, load_config
from meshwright.errors import InputError

JOBS = {
    "toml": '[run]\ndir = "naïve"\n[data]\ntrain = "007"\nseq_len = 64\n[optimizer]\nlr = 1e-4\n',
    "yaml": 'run:\n  dir: naïve\ndata:\n  train: "007"\n  seq_len: 64\noptimizer:\n  lr: 1e-4\n',
}
SAVES = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "blank lines and comments": lambda text: ("# A title\n" + text.replace("\n", "  \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "a quoted number": lambda text: text.replace("64", '"64"').encode(),
}


def load(tmp_path, content, suffix="toml"):
    path = tmp_path / f"job.{suffix}"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(path)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("suffix", JOBS)
def test_a_variant_reads_as_the_clean_file(tmp_path, suffix, save):
    job = load(tmp_path, SAVES[save](JOBS[suffix]), suffix)
    assert (job.run.dir, job.data.train, job.data.seq_len, job.optimizer.lr) == ("naïve", "007", 64, 1e-4)


@pytest.mark.parametrize(
    "suffix, content, cause",
    [
        ("toml", JOBS["toml"].encode("latin-1"), "line 2: not valid utf-8"),
        ("toml", JOBS["toml"].replace("seq_len", "Seq_Len"), r"did you mean data\.seq_len"),
        ("toml", JOBS["toml"].replace('"007"', "“007”"), "line 4"),
        ("toml", "", "holds no sections"),
        ("yaml", JOBS["yaml"].replace("  seq_len", "\tseq_len"), "line 5"),
        ("yaml", JOBS["yaml"] + "  lr: 1e-3\n", "'lr' is given twice"),
        ("yaml", JOBS["yaml"].replace('"007"', "007"), r"data\.train"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, suffix, content, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, content, suffix)


@pytest.mark.parametrize(
    "settings, cause",
    [
        ('train = [{path = "a", wieght = 1}]', r"did you mean data\.train\.0\.weight"),
        ('train = [{path = "a", weight = 1}, "b"]', "every source"),
        ('train = {path = "a", split = "test"}', "split does not apply"),
        ("train = {weight = 1}", "either path or dataset"),
        ("train = []", "not empty"),
        ('eval = {path = "a", weight = 1}', "takes no weight"),
        ('eval = {path = "a", fromat = "csv"}', "fromat"),
        ('train = "a"\neval = "b"\neval_fraction = 0.1', "give one"),
        ('columns = {prompt = "q"}', "prompt and completion"),
    ],
)
def test_data_settings_that_cannot_work_are_refused(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, f"[data]\n{settings}\n")


@pytest.mark.parametrize("held_out", ['"v"', '{path = "v", format = "csv"}', '{x = "v", y = {path = "v"}}'])
def test_absolute_paths_survive_being_written_and_read(tmp_path, monkeypatch, held_out):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tok").mkdir()
    sources = '["a/*.txt", {path = "b", columns = {text = "body"}}, {dataset = "org/name"}]'
    job = load(tmp_path, f'[data]\ntrain = {sources}\neval = {held_out}\ntokenizer = "tok"\ncache_dir = "c"')
    data = job.data.absolute()
    assert [s.path or s.dataset for s in data.train_sources()] == [
        f"{tmp_path}/a/*.txt",
        f"{tmp_path}/b",
        "org/name",
    ]
    assert {source.path for source in data.eval_sources().values()} == {f"{tmp_path}/v"}
    assert (data.tokenizer, data.cache_dir) == (f"{tmp_path}/tok", f"{tmp_path}/c")
    assert load(tmp_path, dump_config(job.model_copy(update={"data": data}))).data == data
