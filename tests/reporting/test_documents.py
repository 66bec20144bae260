"""Each output gets a card and a page, and running the job again never loses what a user wrote."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import huggingface_hub.constants
import pytest
from huggingface_hub import metadata_load
from support.reports import quality
from support.tiny import save_model, write_corpus, write_job
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.coordinator import pipeline
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.files import ModelFiles
from rankfold.reporting import documents
from rankfold.reporting.public import Origin
from rankfold.reporting.warnings import guards
from rankfold.storage.disk import DiskFolder
from rankfold.storage.output import DOCUMENTS


@pytest.fixture
def quick(job):
    return lambda **fields: job(method="svd", **fields)


def budgets_on(folder):
    return re.findall(r"<th>(0\.\d)", (folder / "report.html").read_text())


def test_the_card_names_the_source_keeps_its_licence_and_loads_the_model(job, llama, tmp_path, monkeypatch):
    model = shutil.copytree(llama, tmp_path / "tiny-llama")
    (model / "README.md").write_text("---\nlicense: other\nlicense_name: own\ntags: [big]\n---\nThe source.")
    (model / "LICENSE").write_text("Terms.")
    (report,) = rankfold.run(job(model=model, method="io-svd", evaluation={"samples": 2}))
    card, page = ((tmp_path / "out" / name).read_text() for name in DOCUMENTS)
    matter = metadata_load(tmp_path / "out" / "README.md")
    assert (matter["license"], matter["license_name"], "base_model" in matter) == ("other", "own", False)
    assert "(LICENSE)" in card and (tmp_path / "out" / "LICENSE").read_text() == "Terms."
    for text in (card, page):
        assert "tiny-llama" in text and f"{report.perplexity['held-out'].compressed:.2f}" in text
        assert str(tmp_path.parent) not in text
    assert not guards(report)  # a wide matrix records the output's damping, which is no guard

    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"(?s)```python\n(.*?)```", card)[1], names)
    assert type(names["model"]).__name__ == "RankfoldLlamaForCausalLM"


@pytest.mark.parametrize(
    ("card", "licence"),
    [("---\nlicense: mit\n---\n", {"license": "mit"}), ("---\n[: x\n---\n", {}), (None, {})],
)
def test_a_model_from_the_hub_is_named_by_its_id(llama, tmp_path, monkeypatch, card, licence):
    repository, commit = tmp_path / "models--acme--tiny", "a" * 40
    snapshot = shutil.copytree(llama, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    if card:
        (snapshot / "README.md").write_text(card)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for name in ("acme/tiny", str(snapshot)):
        assert Origin.of(ModelFiles(name)) == Origin("acme/tiny", "acme/tiny", licence)


def test_every_page_compares_the_finished_budgets_and_is_drawn_once(quick, tmp_path, monkeypatch):
    fields, out, fit = quick(keep=[0.8, 0.6, 0.4]), tmp_path / "out", pipeline.fit

    def fit_two(*args):
        if (out / "keep-0.6" / "config.json").exists():
            raise KeyboardInterrupt
        fit(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "fit", fit_two)
        rankfold.run(fields)
    assert budgets_on(out / "keep-0.8") == budgets_on(out / "keep-0.6") == ["0.8", "0.6"]
    rankfold.run(fields)
    assert [budgets_on(folder) for folder in out.iterdir()] == [["0.8", "0.6", "0.4"]] * 3

    written = {path: path.stat().st_mtime_ns for name in DOCUMENTS for path in out.rglob(name)}
    rankfold.run(fields)
    assert written == {path: path.stat().st_mtime_ns for path in written}


def test_an_edited_card_outlives_any_run_and_an_unedited_page_follows_the_job(quick, tmp_path, monkeypatch):
    card, page = (tmp_path / "out" / name for name in DOCUMENTS)
    warnings = []
    monkeypatch.setattr("rankfold.storage.output.log.warning", lambda *args: warnings.append(args[-1]))
    rankfold.run(quick())
    card.write_text("Mine.")
    rankfold.run(quick(evaluation={"samples": 2}))
    assert "held-out" in page.read_text()
    rankfold.run(quick(keep=0.5))
    assert "keep 0.5" in page.read_text()
    assert (card.read_text(), warnings) == ("Mine.", ["README.md"] * 2)
    card.unlink()
    rankfold.run(quick(keep=0.5))
    assert "keep: 0.5" in card.read_text()


def test_a_page_whose_writing_failed_is_still_ours(quick, tmp_path, monkeypatch):
    rankfold.run(quick())
    write = DiskFolder.write

    def all_but_the_page(self, name, content):
        if name == "report.html":
            raise OSError("no room")
        write(self, name, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no room"):
        patch.setattr(DiskFolder, "write", all_but_the_page)
        rankfold.run(quick(evaluation={"samples": 2}))
    rankfold.run(quick(evaluation={"samples": 2}))
    assert "held-out" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize("own", DOCUMENTS)
def test_a_released_output_gains_the_documents_that_the_user_has_not_put_there(tmp_path, monkeypatch, own):
    with tarfile.open(Path(__file__).parents[1] / "released" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    job = json.loads(Path("jobs.json").read_text())[0]
    Path(job["output"], own).write_text("Mine.")
    for keep in (job["keep"], 0.7):
        rankfold.run(job | {"keep": keep})
        texts = {name: Path(job["output"], name).read_text() for name in DOCUMENTS}
        assert texts.pop(own) == "Mine."
        assert f"keep: {keep}" in texts.popitem()[1]


def test_a_readme_in_a_folder_that_is_no_result_is_refused(quick, tmp_path):
    rankfold.run(quick())
    command = ["export", str(tmp_path / "out"), str(tmp_path / "dense"), "--dense"]
    assert CliRunner().invoke(app, command).exit_code == 0
    (tmp_path / "dense" / "README.md").write_text("Mine.")
    assert "README.md was edited" in CliRunner().invoke(app, command).stderr
    with pytest.raises(rankfold.InputError, match=r"README\.md was edited"):
        rankfold.run(quick(output=tmp_path / "dense"))


def test_plan_and_run_both_say_that_excluded_experts_are_untouched(quick, tmp_path):
    path = write_job(
        tmp_path / "job.yaml", quick(model=save_model(tmp_path / "experts", "mixtral"), exclude="experts")
    )
    for command in ("plan", "run"):
        words = " ".join(CliRunner().invoke(app, [command, path]).stdout.split())
        assert re.search(r"9\d\.\d% of the model \(.*?\) is left untouched: routed experts 1.966 MB", words)


def test_the_page_gives_way_to_size(quick, tmp_path):
    def folder_bytes():
        return sum(path.stat().st_size for path in (tmp_path / "out").iterdir())

    corpora = [str(write_corpus(tmp_path / f"{seed}.txt", 200, seed)) for seed in range(3)]
    fields = quick(keep=None, size="450kB", evaluation={"data": corpora, "samples": 1})
    (report,) = rankfold.run(fields)
    page = tmp_path / "out" / "report.html"
    assert folder_bytes() <= 450_000 and "What was kept" in page.read_text()

    report.size = folder_bytes() - 1
    documents.write_documents([report], Checkpoint(fields["model"]))
    assert folder_bytes() <= report.size and "would not fit" in page.read_text()


def test_any_number_of_corpora_fits_in_size(quick, tmp_path):
    fields, out = quick(keep=None, size="450kB"), tmp_path / "out"
    (report,) = rankfold.run(fields)
    source, seen = Checkpoint(fields["model"]), []
    reports = ("report.json", *DOCUMENTS)
    report.size = 52_000 + sum(p.stat().st_size for p in out.iterdir() if p.name not in reports)
    for count in (60, 130, 400):
        report.perplexity = {f"corpus-{n}": quality(drift=[0.12345] * 16) for n in range(count)}
        documents.write_report(report)
        documents.write_documents([report], source)
        assert sum(path.stat().st_size for path in out.iterdir()) <= report.size
        kept = json.loads((out / "report.json").read_text()).get("perplexity", {})
        card = (out / "README.md").read_text() if (out / "README.md").exists() else ""
        seen.append(
            (
                len(kept),
                "drift" in kept.get("corpus-0", {}),
                "from_pretrained" in card,
                "would not fit" in card,
            )
        )
    assert seen == [(60, True, True, False), (130, False, True, True), (0, False, True, True)]
