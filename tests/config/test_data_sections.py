"""The job's data sections, and the local files behind them."""

import subprocess
import sys
from pathlib import Path

import pytest

from rankfold.config.job_file import load_job
from rankfold.config.paths import local_files, relocated
from rankfold.config.sources import DataSource, as_source
from rankfold.errors import InputError


def job_with(calibration, evaluation=()):
    sections = {"calibration": {"data": calibration}, "evaluation": {"data": evaluation}}
    return load_job({"model": "m", "output": "o", "keep": 0.5} | sections)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "web/1.jsonl.gz", "web/deep/2.csv", "web/README.md", "web/.git/3.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize(
    "data", ["a.txt", {"path": "org/set", "split": "train"}, ["self", {"path": "a.csv", "weight": 3}]]
)
def test_every_form_survives_a_dump(data):
    job = job_with(data, ["./b.txt", {"path": "org/set", "config": "en", "split": "test"}])
    assert load_job(job.model_dump(mode="json")) == job
    assert isinstance(job.calibration.data, str) == isinstance(data, str)
    assert [source.name for source in job.evaluation.sources] == ["./b.txt", "org/set:en:test"]


@pytest.mark.parametrize(
    ("calibration", "evaluation", "message"),
    [
        ({"path": "a", "colum": "b"}, [], "calibration.data: unknown key `colum`; did you mean `column`"),
        ([{"path": "a", "weight": 0}], [], "calibration.data.weight: .* greater than 0"),
        ({"split": "train"}, [], "calibration.data.path: Field required"),
        ([], [], "calibration.data: .* at least 1"),
        ("a", {"path": "b", "weight": 2}, "evaluation.data: unknown key `weight`; only calibration mixes"),
        ("a", "self", "evaluation.data: `self` is for calibration"),
        ("a", ["b", {"path": "c", "label": "b"}], "two sources are named `b`"),
    ],
)
def test_a_mistake_gives_one_message(calibration, evaluation, message):
    with pytest.raises(InputError, match=message) as refusal:
        job_with(calibration, evaluation)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("path", ["b.txt", "corpus", "wbe/1.jsonl", "web/nope", "./org/set", "x/*", "/a/b"])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(files, path):
    with pytest.raises(InputError, match="no file at"):
        local_files(job_with(path))


def test_a_mistyped_name_gets_a_suggestion(files):
    with pytest.raises(InputError, match=r"did you mean web/1\.jsonl\.gz"):
        DataSource(path="web/1.jsonl").files()


def test_local_files_are_listed_by_path(files):
    job = job_with(["self", "org/set", "web"], ["*.txt", "web/*"])
    web = [Path("web/1.jsonl.gz"), Path("web/deep/2.csv")]
    found = local_files(job)
    assert list(found) == ["web", "*.txt", "web/*"]
    assert (found["web"], found["*.txt"], found["web/*"]) == (web, [Path("a.txt")], web)


def test_a_data_set_folder_includes_its_card(files):
    assert Path("web/README.md") in local_files(job_with({"path": "web", "split": "train"}))["web"]


def test_moved_sources_keep_their_settings_and_names(files):
    job = job_with(["self", "org/set", {"path": "web", "weight": 2}], "a.txt")
    moved = load_job(job.model_dump() | relocated(job, lambda path: f"shipped/{path}"))
    mix = [(source.path, source.weight) for source in moved.calibration.sources]
    assert mix == [("self", 1), ("org/set", 1), ("shipped/web", 2)]
    assert [(s.path, s.name) for s in moved.evaluation.sources] == [("shipped/a.txt", "a.txt")]
    assert load_job(job.model_dump() | relocated(job, str)) == job


def test_the_sections_need_no_heavy_import():
    check = "import sys, rankfold.data; assert not {'torch', 'datasets', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_processor_settings_are_numbers(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        "{model: m, output: o, keep: 0.5, calibration: {data: {path: a, processor: "
        "{rescale_factor: 0.004, image_mean: [0.5, -.5, 1e-3], size: {edge: 64}, data_format: first}}}}"
    )
    assert load_job(path).calibration.sources[0].processor == {
        "rescale_factor": 0.004,
        "image_mean": [0.5, -0.5, 0.001],
        "size": {"edge": 64},
        "data_format": "first",
    }


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ({"path": "a", "label": "\x1b[31mred\x1b[0m\r\nwine\x1b]0;title\x07\u202e"}, r"red wine\u202e"),
        ({"path": "a", "label": "\x1b[2J"}, "a"),
        ({"path": "a\x9b2J.csv", "column": "b\x08c"}, "a.csv:b c"),
        ({"path": "a", "label": "Größe [語] <b>"}, "Größe [語] <b>"),
    ],
)
def test_names_are_plain_text(source, name):
    (read,) = job_with("a", source).evaluation.sources
    assert read.name == name
    assert read.label in (None, name)


@pytest.mark.parametrize("url", ["https://me:secret@example.org/a.txt", "me:secret@example.org:a.txt"])
def test_a_url_is_refused_and_not_repeated(url):
    attempts = [
        lambda: job_with(url),
        lambda: job_with(["a", {"path": url}]),
        lambda: job_with("a", url),
        lambda: job_with({"path": "a", "images": url}),
        lambda: as_source(url),
    ]
    for attempt in attempts:
        with pytest.raises(InputError, match="a URL is not fetched") as refusal:
            attempt()
        assert "secret" not in str(refusal.value)


def test_a_password_in_a_label_is_not_kept():
    job = job_with("a", {"path": "b", "label": "from https://me:secret@example.org/a"})
    assert job.evaluation.sources[0].name == "from https://***@example.org/a"
    assert "secret" not in job.model_dump_json()
