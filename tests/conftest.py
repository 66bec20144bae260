import gc
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

# A job makes and syncs hundreds of small files, which takes longer on a disk than its arithmetic does.
if Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 8e9:
    tempfile.tempdir = os.environ.setdefault("TMPDIR", "/dev/shm")
# Or each of the many child processes compiles rankfold again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Where transformers copies a checkpoint's code. Python caches the package, so a process can have only one.
_MODULES = tempfile.TemporaryDirectory()
os.environ["HF_MODULES_CACHE"] = _MODULES.name
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# Tiny models gain nothing from threads, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
# Child processes, Ray's among them, import `support`.
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, Path(__file__).parents[:2]))

import pytest
from support.tiny import save_model, write_corpus

from rankfold.models import self_check


def pytest_collection_modifyitems(items):
    """Long files first and short ones last, so that no process is left to finish alone."""
    places = {
        "cluster": -2,
        "end_to_end": -1,
        "gpu": -1,
        "workers": -1,
        "reporting": 1,
        "data": 2,
        "config": 3,
    }
    items.sort(key=lambda item: places.get(item.path.parent.name, 0))


@pytest.fixture(scope="session", autouse=True)
def short_samples():
    """Each token of a report's samples is a round trip through the workers."""
    with patch.multiple("rankfold.coordinator.evaluate", _SAMPLE_TOKENS=4, _FEWEST_SAMPLE_TOKENS=4):
        yield


@pytest.fixture(scope="session", autouse=True)
def small_files_in_line():
    """Zarr hands each file to a thread, which takes longer than a tiny file does."""

    async def in_line(function, *args, **kwargs):
        return function(*args, **kwargs)

    with patch("asyncio.to_thread", in_line):
        yield


@pytest.fixture(scope="module", autouse=True)
def earlier_objects_unscanned():
    """A recovery collects garbage, and would walk every library that earlier tests have imported."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings list their objects as leaks


@pytest.fixture(scope="module", autouse=True)
def common_families_unchecked(request):
    """The check of an architecture takes as long as a tiny job. Hundreds of jobs take one of two families in
    some new shape, so in this process only the tests of architectures check those."""
    check = self_check._refusal

    def refusal(config, code, export):
        known = json.loads(config).get("model_type") in ("llama", "qwen3") and not code
        return None if known else check(config, code, export)

    about_it = request.path.stem in ("test_self_check", "test_families", "test_architectures")
    with patch.object(self_check, "_refusal", check if about_it else refusal):
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("text") / "corpus.txt")


@pytest.fixture
def job(llama, corpus, tmp_path):
    """Builds a small job; keywords replace its fields."""

    def build(**fields):
        return {
            "model": str(llama),
            "output": str(tmp_path / "out"),
            "keep": 0.6,
            "calibration": {"data": str(corpus), "samples": 7, "length": 48},
            "evaluation": None,
        } | {key: str(value) if isinstance(value, os.PathLike) else value for key, value in fields.items()}

    return build
