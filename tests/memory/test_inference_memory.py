"""Evaluation and generation stay under a memory cap that is below the checkpoint's size."""

import json
import shutil
import sys

import pytest
from safetensors.torch import save_file
from support.processes import peak_usage
from support.tiny import save_model, tensors_of

from rankfold.planning.memory import LIBRARIES

CAP = int(LIBRARIES) + 350_000_000
DEPTH = CAP // 16_000_000 + 1
FIRST = "model.layers.0."

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """One layer many times over, in a shard each, so that making it takes little memory."""
    folder = tmp_path_factory.mktemp("deep")
    save_model(folder, hidden_size=512, intermediate_size=2560, num_hidden_layers=1)
    tensors = tensors_of(folder)
    files = dict.fromkeys(tensors, "first.safetensors")
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    for index in range(1, DEPTH):
        layer = {k.replace(FIRST, f"model.layers.{index}."): v for k, v in tensors.items() if FIRST in k}
        save_file(layer, folder / f"{index}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(layer, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": DEPTH}))
    assert sum(path.stat().st_size for path in folder.glob("*.safetensors")) > CAP
    yield folder
    shutil.rmtree(folder)


def peak(tmp_path, *args):
    return peak_usage(tmp_path / "log", *args, "--device", "cpu", "--memory", CAP, scratch=tmp_path / "none")[
        0
    ]["coordinator"]


def test_evaluation(deep, corpus, tmp_path):
    options = ["--data", corpus, "--length", 16, "--samples", 2, "--reference", deep]
    assert peak(tmp_path, "eval", deep, *options) < CAP


def test_generation(deep, tmp_path):
    options = ["--prompt", "w1 w2 w3", "--prompt", "w4", "--max-new-tokens", 3]
    assert peak(tmp_path, "generate", deep, *options) < CAP
    assert f"of {DEPTH} layers do not fit" in (tmp_path / "log").read_text()
