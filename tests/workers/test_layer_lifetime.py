"""Each layer must be freed at once, as the garbage collector may come many layers late."""

import gc
import weakref

import pytest
import torch
from support.tiny import save_model
from support.tiny_experts import save_mixture

import rankfold
from rankfold.workers.worker import Worker


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("save", "family", "fields"),
    [
        (save_model, "llama", {"refine": True, "options": {"refine_steps": 1}}),
        (save_mixture, "mixtral", {"precision": "int4", "keep": 0.2}),
        (save_mixture, "gpt_oss", {"method": "io-svd", "precision": "remap"}),
    ],
    ids=["dense", "experts", "remapped experts"],
)
def test_no_weight_outlives_its_step(job, tmp_path, monkeypatch, without_collector, save, family, fields):
    weights, alive, build = [], [], Worker.layer

    def watched(worker, *args):
        alive.append(sum(weight() is not None for weight in weights))
        layer = build(worker, *args)
        weights.extend(weakref.ref(own.untyped_storage()) for own in layer.parameters())
        return layer

    monkeypatch.setattr(Worker, "layer", watched)
    rankfold.run(job(model=save(tmp_path / "model", family, torch.bfloat16), **fields))
    assert len(alive) >= 6
    assert not any(alive)
