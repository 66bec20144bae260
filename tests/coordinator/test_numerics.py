"""Ill-conditioned, non-finite and half-precision models."""

from dataclasses import replace

import pytest
import torch
from support.tiny import edit_weights, logits_of, save_model, tensors_of
from support.whole_model import Trace, distance, finish

import rankfold
from rankfold.cluster.engine import Engine
from rankfold.coordinator import pipeline
from rankfold.methods import tucker
from rankfold.workers.choice import Choice

METHODS = {
    "svd-llm": {"method": "svd-llm"},
    "io-svd": {"method": "io-svd"},
    "ftc": {"method": "ftc", "options": {"prune_rate": 0.5}},
    "auto": {},
    "int4": {"precision": "int4", "keep": 0.12},
}
FIRST = "model.layers.0."


def enlarge(tensors, source, readers, channel, factor):
    """Scales one channel, and leaves the model's function as it was."""
    tensors[f"{FIRST}{source}.weight"][channel] *= factor
    for reader in readers:
        tensors[f"{FIRST}{reader}.weight"][:, channel] /= factor


@pytest.fixture(scope="module")
def odd_channels(tmp_path_factory):
    def edit(tensors):
        tensors[f"{FIRST}input_layernorm.weight"][0] = 0
        tensors["model.embed_tokens.weight"][:, 1] = tensors["model.embed_tokens.weight"][:, 2]
        for name in ("self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
            weight = tensors[f"{FIRST}{name}.weight"]
            weight[0], weight[1] = 0, weight[2]
        for channel in (1, 2, 3):
            enlarge(tensors, "input_layernorm", [f"self_attn.{p}_proj" for p in "qkv"], channel, 1e4)
            enlarge(tensors, "mlp.up_proj", ["mlp.down_proj"], channel, 1e4)
        # Nothing downstream then depends on this block, so its gradients and token weights are zero.
        tensors["model.layers.1.self_attn.o_proj.weight"].zero_()

    folder = save_model(tmp_path_factory.mktemp("odd"))
    edit_weights(folder, edit)
    return folder


def assert_sound(report):
    assert all(tensor.isfinite().all() for tensor in tensors_of(report.output).values())
    assert logits_of(rankfold.load(report.output)).isfinite().all()
    assert all(matrix.damping or matrix.guard_retries for matrix in report.matrices.values() if matrix.rank)


@pytest.mark.parametrize("method", METHODS)
def test_dead_duplicated_and_huge_channels_give_finite_factors(job, odd_channels, method):
    assert_sound(*rankfold.run(job(model=odd_channels, **METHODS[method])))


@pytest.mark.parametrize("method", METHODS)
def test_fewer_tokens_than_the_width_give_finite_factors(job, corpus, method):
    few = {"data": str(corpus), "samples": 1, "length": 8}
    assert_sound(*rankfold.run(job(calibration=few, **METHODS[method])))


@pytest.mark.parametrize("method", ["svd", "svd-llm", "io-svd", "ftc"])
def test_a_nan_in_a_weight_stops_the_job_and_names_it(job, tmp_path, method):
    model = save_model(tmp_path / "model")
    edit_weights(model, lambda tensors: tensors["model.layers.1.self_attn.v_proj.weight"][3].fill_(torch.nan))
    with pytest.raises(rankfold.InputError, match=r"layer 1 .* self_attn\.v_proj\.weight"):
        rankfold.run(job(model=model, **METHODS.get(method, {"method": method})))
    assert not (tmp_path / "out" / "config.json").exists()


@pytest.mark.parametrize("method", ["svd-llm", "io-svd", "ftc"])
def test_an_activation_that_overflows_stops_the_job_and_names_the_layer(job, tmp_path, method):
    model = save_model(tmp_path / "model")
    edit_weights(model, lambda tensors: tensors["model.layers.1.input_layernorm.weight"].fill_(1e30))
    with pytest.raises(rankfold.RankfoldError, match="layer 1 holds a NaN or an infinity"):
        rankfold.run(job(model=model, **METHODS[method]))


@pytest.fixture(scope="module")
def near_overflow(tmp_path_factory):
    def edit(tensors):
        enlarge(tensors, "input_layernorm", [f"self_attn.{p}_proj" for p in "qkv"], 5, 1e4)
        enlarge(tensors, "mlp.up_proj", ["mlp.down_proj"], 5, 1.6e4)

    folder = save_model(tmp_path_factory.mktemp("half"), dtype=torch.float16)
    edit_weights(folder, edit)
    return folder


@pytest.mark.parametrize(
    "fields",
    [
        {"method": "io-svd", "keep": 0.8},
        {"method": "io-ftc", "keep": 0.8, "options": {"prune_rate": 0.5}},
        {"keep": 0.8},
    ],
    ids=["low-rank", "tucker", "pivot"],
)
def test_float16_with_activations_near_its_limit(job, near_overflow, fields):
    run = finish(job(model=near_overflow, **fields))
    dense, compressed = run.models()
    names = [f"{FIRST}self_attn.q_proj", f"{FIRST}mlp.down_proj"]
    trace = Trace(dense, run.tokens, names)
    assert [float(trace.x(name).abs().max()) for name in names] == pytest.approx([3e4, 3e4], rel=0.5)
    assert compressed.dtype == torch.float16
    half = logits_of(compressed, run.tokens)
    assert distance(half, logits_of(compressed.float(), run.tokens)) < 0.02
    assert distance(half, trace.logits.detach()) < 1


@pytest.mark.parametrize(
    "fields",
    [
        {"method": "obd-llm"},
        {"method": "io-ftc", "refine": True, "options": {"refine_steps": 2, "prune_rate": 1}},
    ],
    ids=["one shot", "sequential"],
)
def test_layers_that_compute_in_bfloat16_as_on_a_gpu_fit_as_well(job, tmp_path, monkeypatch, fields):
    model, errors = save_model(tmp_path / "model", dtype=torch.bfloat16), []
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(Engine, "compute_dtype", lambda *args, dtype=dtype, **kwargs: dtype)
        run = finish(job(model=model, output=tmp_path / str(dtype), **fields))
        dense, compressed = (logits_of(model, run.tokens) for model in run.models())
        errors.append(distance(compressed, dense))
    assert errors[1] == pytest.approx(errors[0], rel=0.05)


AWKWARD = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 12, "attention_bias": True}


@pytest.mark.parametrize(("family", "config"), [("qwen3", AWKWARD), ("phi3", {}), ("gpt2", {})])
@pytest.mark.parametrize("method", ["io-svd", "ftc", "io-ftc"])
def test_at_full_rank_every_form_reproduces_the_logits(job, tmp_path, monkeypatch, family, config, method):
    allocate = pipeline.allocate

    def full_rank(context, budget):
        shares = {name: Choice(min(w.m, w.n), 10**7) for name, w in context.plan.matrices.items()}
        return replace(allocate(context, budget), choices=shares)

    monkeypatch.setattr(pipeline, "allocate", full_rank)
    monkeypatch.setattr(tucker, "_R1_SHARES", (1,))
    run = finish(job(model=save_model(tmp_path / "model", family, **config), method=method))
    forms = {"io-svd": {"low-rank"}, "ftc": {"tucker", "low-rank"}, "io-ftc": {"tucker", "pivot"}}
    assert {matrix.form for matrix in run.report.matrices.values()} == forms[method]
    dense, compressed = run.models()
    assert distance(logits_of(compressed), logits_of(dense)) < 1e-3
