import pytest
import torch
from support.any_model import save_any
from support.random_forms import INT4, any_widths, dense, save_compressed, save_packed_tables
from support.tiny import logits_of, save_model, shard_bytes, tensors_of
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.models.convert import CompressedTensorsFormat, DenseFormat
from rankfold.reporting.report import Report


def export(*args):
    return CliRunner().invoke(app, ["export", *map(str, args)])


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {}),
        ("mixtral", {"method": "svd"}),
        ("gpt2", {"method": "io-ftc", "options": {"prune_rate": 0.5}}),
        ("gpt2", {"method": "io-svd", "precision": "remap"}),
        ("gpt_neox", {"precision": "int4", "keep": 0.1}),
    ],
)
def test_a_dense_export_is_a_stock_checkpoint_with_the_same_logits(job, tmp_path, family, fields):
    source = save_model(tmp_path / "model", family)
    rankfold.run(job(model=source, **fields))
    assert export(tmp_path / "out", tmp_path / "dense", "--dense").exit_code == 0
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert type(stock).__module__.startswith("transformers.models")
    assert not list((tmp_path / "dense").glob("*.py"))
    assert tensors_of(tmp_path / "dense").keys() == tensors_of(source).keys()
    assert (tmp_path / "dense" / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    torch.testing.assert_close(
        logits_of(stock), logits_of(rankfold.load(tmp_path / "out")), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_compressed_tensors_loads_an_untruncated_int4_result(job, tmp_path, family):
    source = save_model(tmp_path / "model", family, intermediate_size=192, attention_bias=True)
    rankfold.run(job(model=source, precision="int4", keep=0.3, exclude=["layers.1.mlp"]))
    assert export(tmp_path / "out", tmp_path / "packed").exit_code == 0
    assert any(name.endswith("weight_packed") for name in tensors_of(tmp_path / "packed"))
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    torch.testing.assert_close(
        logits_of(stock), logits_of(rankfold.load(tmp_path / "out")), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("family", "config", "tables"),
    [
        ("llama", {"mlp_bias": True}, [3, 5]),
        ("phi3", {"tie_word_embeddings": True}, [6]),
    ],
)
def test_compressed_tensors_holds_any_widths_dropped_channels_and_tables(tmp_path, family, config, tables):
    layers = save_compressed(tmp_path / "layers", any_widths(), family, intermediate_size=192, **config)
    save_packed_tables(layers, tmp_path / "out", tables)
    result = export(tmp_path / "out", tmp_path / "packed")
    assert result.exit_code == 0, result.stderr
    assert "model.embed_tokens becomes floats" in result.stderr and "dropped channels" in result.stderr
    stored = tensors_of(tmp_path / "packed")
    assert ("lm_head.weight_packed" in stored) == (len(tables) == 2) and "lm_head.weight" not in stored
    if family == "llama":  # Q, K and V have 3, 2 and 5 bits
        words = [stored[f"model.layers.0.self_attn.{name}_proj.weight_packed"].shape[1] for name in "qkvo"]
        assert words == [2 * bits for bits in (5, 5, 5, 7)]
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    torch.testing.assert_close(
        logits_of(stock), logits_of(rankfold.load(tmp_path / "out")), atol=1e-4, rtol=1e-4
    )


def test_refusals_name_the_cause_and_change_nothing(job, llama, tmp_path):
    rankfold.run(job())
    before = shard_bytes(tmp_path / "out")
    for args, cause in [
        ((tmp_path / "out", tmp_path / "new"), "is truncated or not in groups of integers"),
        ((tmp_path / "out", tmp_path / "out", "--dense"), "holds a job's result"),
        ((tmp_path / "out", llama, "--dense"), "holds other files"),
        ((llama, tmp_path / "new", "--dense"), "no compressed module"),
    ]:
        result = export(*args)
        assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert shard_bytes(tmp_path / "out") == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("family", "config", "exclude", "cause"),
    [
        ("mixtral", {"num_local_experts": 4}, ["experts"], "would have to be rounded too"),
        ("granitemoe", {"num_local_experts": 4}, [], "only where each has tensors of its own"),
        ("llama", {}, ["k_proj"], "layers.0.self_attn.k_proj is not, but vLLM joins"),
        ("llama", {}, ["layers.1.mlp.up_proj"], "layers.1.mlp.up_proj is not, but vLLM joins"),
        ("nanochat", {}, [], "initialises the float weights"),
    ],
)
def test_compressed_tensors_refuses_what_would_not_load(job, tmp_path, family, config, exclude, cause):
    source = save_model(tmp_path / "model", family, intermediate_size=64, **config)
    rankfold.run(job(model=source, precision="int4", keep=0.3, exclude=exclude))
    result = export(tmp_path / "out", tmp_path / "packed", "--compressed-tensors")
    assert (result.exit_code, cause in result.stderr, "--dense" in result.stderr) == (2, True, True)
    assert not (tmp_path / "packed").exists()


def test_compressed_tensors_of_a_vision_model_loads_as_its_language_model_alone(job, tmp_path):
    save_any(tmp_path / "model", "qwen3_5")
    rankfold.run(job(model=tmp_path / "model", precision="int4", keep=0.3, targets="mlp"))
    assert export(tmp_path / "out", tmp_path / "packed").exit_code == 0
    alone = AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    torch.testing.assert_close(
        logits_of(alone), logits_of(rankfold.load(tmp_path / "out")), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("layout", [DenseFormat, CompressedTensorsFormat])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda t: -t if t.is_floating_point() else t, "gives other logits"), (lambda t: t[:1], "")],
    ids=["values", "shape"],
)
def test_a_layout_that_loads_wrongly_is_refused_before_it_is_written(
    tmp_path, monkeypatch, layout, damage, cause
):
    source, replace = save_compressed(tmp_path / "out", dense(INT4), intermediate_size=64), layout.replace
    monkeypatch.setattr(
        layout, "replace", lambda *args: {name: damage(t) for name, t in replace(*args).items()}
    )
    result = export(source, tmp_path / "new", layout.option)
    assert result.exit_code == 2 and cause in result.stderr
    assert result.stderr.startswith(f"error: rankfold cannot export `llama` with {layout.option}")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("option", ["--dense", "--compressed-tensors"])
def test_an_export_keeps_a_card_and_a_report_with_its_own_size(job, corpus, tmp_path, option):
    source = save_model(tmp_path / "model", intermediate_size=192)
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    evaluation = {"data": str(corpus), "samples": 2}
    (first,) = rankfold.run(job(model=source, precision="int4", keep=0.3, evaluation=evaluation))
    for _ in range(2):  # the second replaces the first
        assert export(tmp_path / "out", tmp_path / "new", option).exit_code == 0
    report = Report.model_validate_json((tmp_path / "new" / "report.json").read_bytes())
    assert report.bytes.model_after == sum(t.nbytes for t in tensors_of(tmp_path / "new").values())
    assert report.perplexity == first.perplexity
    card, page = ((tmp_path / "new" / name).read_text() for name in ("README.md", "report.html"))
    assert "license: mit" in card and option in card and option in page
    assert "vllm serve ./new\n" in card and "trust" not in card and str(tmp_path) not in card + page
