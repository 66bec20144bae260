"""`format: compressed-tensors`: the job's own output is a stock checkpoint."""

import json
from pathlib import Path

import pytest
import torch
from support.forked import forked
from support.tiny import logits_of, random_tokens, save_model, shard_bytes, tensors_of
from support.tiny_experts import save_mixture
from transformers import AutoModelForCausalLM

import rankfold
from rankfold.coordinator.convert import convert
from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.convert import DenseFormat

STOCK = {"format": "compressed-tensors"}
WIDE = {"hidden_size": 128, "intermediate_size": 192, "vocab_size": 1000}


def sized(job, source, share, **fields):
    """A job whose tensors may take `share` of the source's."""
    forecast = rankfold.plan(job(model=source, keep=None, size="1GB", **STOCK)).outputs[0]
    size = (
        forecast.folder - forecast.tensors + int(share * sum(t.nbytes for t in tensors_of(source).values()))
    )
    return job(model=source, keep=None, size=size, **STOCK | fields)


@pytest.mark.parametrize(
    ("family", "tied", "targets", "packed"),
    [
        ("llama", True, ["all", "embedding"], {"model.embed_tokens", "lm_head"}),
        ("qwen3", False, ["all", "embedding"], {"model.embed_tokens", "lm_head"}),
        ("gpt_neox", False, None, {"embed_out"}),
        ("qwen3", False, None, {"lm_head"}),
        ("llama", True, None, set()),
    ],
)
def test_it_loads_without_our_code_as_it_was_scored(job, corpus, tmp_path, family, tied, targets, packed):
    source = save_model(tmp_path / "model", family, tie_word_embeddings=tied, **WIDE)
    evaluation = {"data": str(corpus), "samples": 2}
    fields = sized(job, source, (0.5, 0.4, 0.19)[len(packed)], evaluation=evaluation, targets=targets)
    (report,) = rankfold.run(fields)
    folder, stored = Path(report.output), tensors_of(report.output)
    assert not list(folder.glob("*.py")) and sum(p.stat().st_size for p in folder.iterdir()) <= fields["size"]
    tables = {name.removesuffix(".weight_packed") for name in stored if name.endswith("_packed")}
    assert {name for name in tables if ".layers." not in name} == packed
    assert report.bytes.model_before == sum(tensor.nbytes for tensor in tensors_of(source).values())
    untouched = report.bytes.model_before - report.bytes.targets_before
    assert report.bytes.targets_after + untouched == sum(tensor.nbytes for tensor in stored.values())
    assert 0.95 < report.bytes.targets_after / report.bytes.targets_budget <= 1

    bits = {name: matrix.bits for name, matrix in report.matrices.items()}
    assert len(set(bits.values())) > 1 and not any(matrix.rank for matrix in report.matrices.values())
    for name in bits:
        joined = name.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_proj", "gate_proj")
        assert bits[name] == bits[joined]

    load = rankfold.load if targets else AutoModelForCausalLM.from_pretrained
    stock, scored = load(folder), Checkpoint(report.output)
    floats = AutoModelForCausalLM.from_config(scored.blueprint.parsed()).eval()
    floats.load_state_dict(scored.read(floats.state_dict()))
    torch.testing.assert_close(logits_of(stock), logits_of(floats), atol=1e-4, rtol=1e-4)
    assert report.perplexity[str(corpus)].kl < 0.2
    card = (folder / "README.md").read_text()
    assert "vllm serve ./out\n" in card and "trust" not in card
    assert ("from_pretrained" in card) == (not targets)


def test_it_shares_a_store_with_our_own_format_and_workers_agree(job, tmp_path):
    source, store = save_model(tmp_path / "model", intermediate_size=192), str(tmp_path / "store")
    fields = job(model=source, keep=0.16, store=store, **STOCK)
    rankfold.run(fields)
    assert not Path(store, "artifacts", "spectrum").exists()
    (own,) = rankfold.run(job(model=source, keep=0.5, store=store, output=tmp_path / "own"))
    assert "calibrate" not in own.seconds and any(matrix.rank for matrix in own.matrices.values())

    before = shard_bytes(tmp_path / "out")
    next((tmp_path / "out").glob("*00002-of*")).unlink()
    rankfold.run(fields)
    assert shard_bytes(tmp_path / "out") == before

    with forked(2):
        rankfold.run(job(model=source, keep=0.16, output=tmp_path / "two", cluster={"workers": 2}, **STOCK))
    one, two = (logits_of(rankfold.load(tmp_path / name), random_tokens(4, 32)) for name in ("out", "two"))
    assert (one - two).norm() < 0.05 * one.norm()


def test_keep_is_a_share_of_the_source_and_a_dense_export_undoes_the_layout(job, tmp_path):
    source = save_model(tmp_path / "model", tie_word_embeddings=True, **WIDE)
    (report,) = rankfold.run(job(model=source, keep=0.25, targets=["all", "embedding"], **STOCK))
    assert 0.23 < report.bytes.targets_after / report.bytes.targets_before <= 0.25
    convert(report.output, str(tmp_path / "dense"), DenseFormat, trust_remote_code=False)
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    torch.testing.assert_close(
        logits_of(dense), logits_of(rankfold.load(report.output)), atol=1e-4, rtol=1e-4
    )


def test_int4_is_predicted_to_cost_the_same_in_both_formats(job, tmp_path):
    fields = job(model=save_model(tmp_path / "model", intermediate_size=192), precision="int4", keep=0.5)
    own, stock = (rankfold.run(fields | other)[0].predicted_kl for other in ({}, STOCK))
    assert stock == pytest.approx(own)


def test_plain_rounding_and_a_budget_that_rounds_nothing(job, tmp_path):
    source = save_model(tmp_path / "model", intermediate_size=192)
    (report,) = rankfold.run(job(model=source, method="svd", precision="int4", keep=0.5, **STOCK))
    assert {matrix.bits for matrix in report.matrices.values()} == {4}
    rankfold.run(job(model=source, keep=1, output=tmp_path / "whole", **STOCK))
    assert "quantization_config" not in json.loads((tmp_path / "whole" / "config.json").read_text())


@pytest.mark.parametrize(
    ("config", "fields", "words"),
    [
        ({}, {"precision": "int8"}, "needs `precision: auto` or `int4`"),
        ({}, {"method": "io-svd"}, "needs `precision: auto` or `int4`"),
        ({}, {"kv_keep": 0.5}, "remove `kv_keep`"),
        ({}, {"options": {"drop_channels": True}}, "every channel"),
        ({}, {"exclude": "k_proj"}, "together, or use `format: rankfold`"),
        ({}, {"keep": 0.02}, "below the smallest"),
        ({"intermediate_size": 160}, {}, "down_proj is not one; exclude it"),
        ({"family": "phi3"}, {"targets": ["all", "embedding"]}, "vLLM does not run this model with its emb"),
        ({"family": "nanochat"}, {}, "initialises the float weights .*; use `format: rankfold`"),
    ],
)
def test_what_it_cannot_hold_is_refused_before_any_work(job, tmp_path, config, fields, words):
    source = save_model(tmp_path / "model", **{"intermediate_size": 192} | config)
    with pytest.raises(InputError, match=words):
        rankfold.run(job(model=source, **STOCK | fields))
    assert {path.name for path in tmp_path.iterdir()} == {"model"}


def test_the_plan_names_the_engines_and_counts_the_cache(job, tmp_path):
    source = save_model(tmp_path / "model", dtype=torch.bfloat16, intermediate_size=192)
    fields = job(model=source, keep=0.3, precision="auto", cluster={"device_memory": "10GB"})
    own, stock = rankfold.plan(fields), rankfold.plan(fields | STOCK)
    assert all("trust" in engine for engine in own.engines) and "trust" not in "".join(stock.engines)
    assert stock.engines[0].endswith("on one GPU")  # no two halves of 192 are whole groups
    token = 2 * 2 * 2 * 16 * 2  # K and V, layers, heads, width, bytes
    assert stock.outputs[0].cache_tokens == (9 * 10**9 - stock.outputs[0].tensors) // token
    assert own.outputs[0].cache_tokens < stock.outputs[0].cache_tokens


def test_latent_attention_caches_one_latent_and_one_rotary_key(job, tmp_path):
    source = save_mixture(tmp_path / "model", "deepseek_v3", torch.bfloat16, intermediate_size=192)
    fields = job(model=source, keep=0.3, targets="mlp", cluster={"device_memory": "10GB"})
    (output,) = rankfold.plan(fields | STOCK).outputs
    assert output.cache_tokens == (9 * 10**9 - output.tensors) // (2 * (64 + 8) * 2)
