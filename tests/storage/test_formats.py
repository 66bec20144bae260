"""What a released version wrote must still open. `released/` is never regenerated: a new format adds a file.

Each archive holds a tiny model, its text, and one store and several outputs of the jobs in `jobs.json`, with
the logits that each output gave.
"""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.processes import markers
from support.released import as_it_ran
from support.tiny import logits_of, shard_bytes

import rankfold
from rankfold.config import job as job_module
from rankfold.config.recipe import Recipe
from rankfold.models.runtime import rankfold_model
from rankfold.storage import store_root
from rankfold.storage.store import Store

ARCHIVES = sorted((Path(__file__).parents[1] / "released").glob("*.tar.xz"))
# For what a later release will do, which is the same for all of them.
one_archive = pytest.mark.parametrize("jobs", ARCHIVES[-1:], indirect=True, ids=lambda path: path.name)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def jobs(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return [as_it_ran(job) for job in json.loads(Path("jobs.json").read_text())]


def test_every_released_checkpoint_gives_its_logits(jobs):
    expected = load_file("logits.safetensors")
    for job in jobs:
        model = rankfold.load(job["output"], dtype=torch.float32)
        torch.testing.assert_close(
            logits_of(model, expected["tokens"]), expected[job["output"]], atol=1e-4, rtol=1e-4
        )


def computed_since(published):
    """The kinds of artifact. The report's samples have grown longer, so they alone are written again."""
    return {key.split("/")[0] for key, _ in markers("store").items() ^ published.items()}


def test_a_released_store_gives_the_same_outputs_and_computes_nothing(jobs):
    assert Store("store").discard_damaged() == []
    published = markers("store")
    for job in jobs:
        expected = shard_bytes(job["output"])
        shutil.rmtree(job["output"])
        rankfold.run(job)
        assert shard_bytes(job["output"]) == expected
    assert computed_since(published) <= {"samples"}


@one_archive
def test_a_release_with_a_new_setting_and_later_formats_reuses_the_store(jobs, monkeypatch):
    class Later(Recipe):
        novelty: int = 0

    monkeypatch.setattr(job_module, "Recipe", Later)
    monkeypatch.setattr(store_root, "FORMAT_VERSION", 9)
    monkeypatch.setattr(rankfold_model, "FORMAT_VERSION", 9)
    published, job = markers("store"), jobs[0]
    rankfold.load(job["output"])
    rankfold.run(job)
    assert computed_since(published) <= {"samples"}
    rankfold.run(job | {"options": job["options"] | {"novelty": 1}})
    assert len(markers("store")) > len(published)


def test_improved_defaults_reuse_a_released_calibration(jobs):
    published = markers("store")
    rankfold.run(jobs[0] | {"options": {}, "evaluation": None})
    assert computed_since(published).isdisjoint({"statistics", "spectrum"})


def test_a_released_job_that_stopped_before_its_fit_goes_on_from_its_statistics(jobs):
    job, expected = jobs[0], load_file("logits.safetensors")
    shutil.rmtree(job["output"])
    shutil.rmtree("store/artifacts/fitted")
    shutil.rmtree("store/artifacts/basis", ignore_errors=True)  # format 1 has none
    published = markers("store")
    rankfold.run(job | {"evaluation": None})
    assert computed_since(published) - {"costs"} == {"basis", "fitted"}
    found = logits_of(rankfold.load(job["output"], dtype=torch.float32), expected["tokens"])
    (fresh,) = rankfold.run(job | {"output": "fresh", "store": "fresh.store", "evaluation": None})
    assert (
        torch.dist(found, logits_of(rankfold.load(fresh.output, dtype=torch.float32), expected["tokens"]))
        < 0.02 * found.norm()
    )


@one_archive
def test_a_later_format_is_refused(jobs):
    for path in (Path("store/rankfold-store.json"), Path(jobs[0]["output"], "config.json")):
        path.write_text(re.sub(r'"format_version": \d+', '"format_version": 99', path.read_text()))
    with pytest.raises(rankfold.InputError, match="format 99; upgrade"):
        rankfold.load(jobs[0]["output"])
    with pytest.raises(rankfold.InputError, match="format 99; upgrade"):
        rankfold.run(jobs[1])
