"""The job's data sections, and the local files behind them."""

import subprocess
import sys
from pathlib import Path

import pytest

from rankfold.config.job_file import load_job
from rankfold.config.paths import local_files, relocated
from rankfold.config.sources import DataSource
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
