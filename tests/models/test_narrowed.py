"""Outputs with any bit width, and with MLPs that have lost channels."""

import json

import pytest
import torch
from support.random_forms import INT4, dense, save_compressed
from support.tiny import logits_of
from transformers import AutoModelForCausalLM

import rankfold
from rankfold.models.checkpoint import Checkpoint, Weights
from rankfold.models.convert import DenseFormat, write_converted
from rankfold.models.runtime.rankfold_matrices import integer_spec
from rankfold.models.streaming import StreamedModel, zero_weights
from rankfold.models.structure import streamed_structure
from rankfold.workers.unpacking import unpacked

KEPT = 72
FORMS = {
    "gate_proj": {"form": "dense", "matrix": integer_spec(3), "outputs": KEPT},
    "up_proj": {"form": "pivot", "rank": 12, "outputs": KEPT},
    "gate_up_proj": {"form": "dense", "outputs": 2 * KEPT, "chunks": 2},
    "down_proj": {"form": "dense", "matrix": integer_spec(6), "inputs": KEPT},
    "dense_h_to_4h": {"form": "low-rank", "rank": 12, "left": integer_spec(2), "outputs": KEPT},
    "dense_4h_to_h": {"form": "low-rank", "rank": 12, "right": integer_spec(7), "inputs": KEPT},
}
FAMILIES = {"llama": {"mlp_bias": True}, "phi3": {}, "gpt_neox": {}}


@pytest.fixture(scope="module", params=FAMILIES)
def narrowed(request, tmp_path_factory):
    folder, family = tmp_path_factory.mktemp("narrowed"), request.param
    return save_compressed(folder, lambda name, rows: FORMS.get(name), family, **FAMILIES[family])


def test_a_dense_export_has_the_stock_shapes_and_the_same_logits(narrowed, tmp_path):
    checkpoint = Checkpoint(str(narrowed))
    write_converted(checkpoint, DenseFormat(checkpoint), tmp_path, lambda _: None)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(logits_of(stock), logits_of(rankfold.load(narrowed)), atol=1e-4, rtol=1e-4)


def test_a_streamed_layer_is_the_same_when_built_updated_or_unpacked(narrowed):
    checkpoint = Checkpoint(str(narrowed))
    model = StreamedModel(checkpoint.blueprint, torch.device("cpu"), torch.float32)
    weights = checkpoint.load(checkpoint.layer(0))
    floats = unpacked(weights, streamed_structure(model).layouts[0].projections, torch.float32)
    assert all(tensor.dtype != torch.uint8 for tensor in floats.tensors.values())
    stock = {name: zeros.clone() for name, zeros in zero_weights(model.templates[0]).tensors.items()}
    updated = model.layer(0, Weights(stock, {}))
    model.update(updated, weights)
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    expected = rankfold.load(narrowed).base_model.layers[0].mlp(x)
    for layer in (model.layer(0, weights), model.layer(0, floats), updated):
        torch.testing.assert_close(layer.mlp(x), expected)


@pytest.mark.parametrize(
    ("spec_of", "version"),
    [(dense(INT4), 1), (dense(integer_spec(5)), 2), (lambda name, rows: FORMS.get(name), 2)],
)
def test_the_format_rises_only_for_a_new_form(tmp_path, spec_of, version):
    config = json.loads((save_compressed(tmp_path, spec_of) / "config.json").read_text())
    assert config["rankfold"]["format_version"] == version
