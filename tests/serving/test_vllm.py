"""Each kind of output in vLLM's loader, against the logits that it has in transformers."""

import itertools

import pytest
import torch
from support.random_forms import (
    INT4,
    any_widths,
    dense,
    int8,
    low_rank,
    mixed,
    pivot,
    relative_error,
    save_compressed,
    save_packed_tables,
    tucker,
)
from support.tiny import edit_weights, logits_of, random_tokens, save_model
from support.tiny_experts import save_mixture
from transformers import AutoModelForCausalLM
from vllm_loader import Served

import rankfold
from rankfold.coordinator.convert import convert
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.convert import CompressedTensorsFormat, DenseFormat
from rankfold.models.runtime.rankfold_matrices import integer_spec
from rankfold.models.vllm_tables import EMBEDDINGS

TOKENS = random_tokens(1, 24)


def every_mix():
    """In 8 layers, every subset of Q, K and V, and of the MLP's three, is compressed. The first is whole."""
    place = dict(zip(("q", "k", "v", "gate", "up", "down", "o"), (1, 2, 4, 1, 2, 4, 1), strict=True))
    seen = {name: itertools.count() for name in place}

    def spec(name, rows):
        name = name.removesuffix("_proj")
        return pivot()(name, rows) if next(seen[name]) & place[name] else None

    return spec


def attention_only(name, rows):
    return low_rank()(name, rows) if name in ("q_proj", "k_proj", "v_proj", "o_proj") else None


TIED, WHOLE_GROUPS = {"tie_word_embeddings": True}, {"intermediate_size": 192}
# The specs, the family, its config, and the bits of each table.
OUTPUTS = {
    "low-rank": (low_rank, "llama", {"attention_bias": True}, None),
    "mix": (every_mix, "llama", {"num_hidden_layers": 8}, None),
    "tucker": (tucker, "llama", {}, None),
    "int8": (lambda: low_rank(32, left=int8(0), right=int8(1)), "qwen3", {}, None),
    "remap": (lambda: low_rank(32, left=mixed(0, 20), right=mixed(1, 32)), "mistral", {}, None),
    "integer-factors": (lambda: low_rank(21, left=integer_spec(3), right=integer_spec(6)), "olmo2", {}, None),
    "int4": (lambda: dense(INT4), "qwen3", WHOLE_GROUPS, None),
    "widths": (any_widths, "llama", WHOLE_GROUPS | {"mlp_bias": True}, [3, 5]),
    "tied": (any_widths, "qwen3", WHOLE_GROUPS | TIED | {"vocab_size": 150}, [6]),
    "fused": (any_widths, "phi3", WHOLE_GROUPS, [4, None]),
    "scaled-embedding": (pivot, "gemma3_text", TIED, [5]),
    "scaled-logits": (pivot, "granite", {"logits_scaling": 4.0}, [None, 8]),
    "biased-head": (pivot, "phi", {"vocab_size": 150}, [8, 2]),
    "whole-experts": (lambda: attention_only, "mixtral", {"num_local_experts": 4}, None),
    "renamed-head": (low_rank, "gpt_neox", {}, [7, 4]),
}


def save(kind, folder, dtype=torch.float32):
    specs, family, config, tables = OUTPUTS[kind]
    layers = save_compressed(folder / "layers", specs(), family, dtype, **config)
    if tables is None:
        return layers
    save_packed_tables(layers, folder / "out", tables)
    return folder / "out"


def error_of(served, folder):
    return relative_error(served.logits(TOKENS[0]), logits_of(rankfold.load(folder).float(), TOKENS)[0])


def stock_error(folder):
    """vLLM's compressed-tensors is too old for transformers, so the reference gets the weights as floats."""
    written = Checkpoint(folder)
    floats = AutoModelForCausalLM.from_config(written.blueprint.parsed()).eval()
    floats.load_state_dict(written.read(floats.state_dict()))
    return relative_error(
        Served(folder, trust_remote_code=False).logits(TOKENS[0]), logits_of(floats, TOKENS)[0]
    )


@pytest.mark.parametrize("kind", OUTPUTS)
def test_our_own_format(kind, tmp_path):
    folder = save(kind, tmp_path)
    assert error_of(Served(folder), folder) < 1e-4


@pytest.mark.parametrize("kind", ["widths", "tied"])
def test_in_bfloat16_the_matrices_and_tables_stay_packed_for_the_kernel(kind, tmp_path):
    folder = save(kind, tmp_path, torch.bfloat16)
    served = Served(folder, dtype="bfloat16")
    assert error_of(served, folder) < 0.05
    assert all(parameter.ndim == 1 for parameter in served.model.parameters())
    assert served.model.lm_head.quant_method.matrix.ready is not None
    assert served.model.model.layers[0].mlp.up_proj.matrix.ready is not None


def test_one_compiled_graph_serves_every_length(tmp_path):
    folder = save("tied", tmp_path, torch.bfloat16)
    compiled = {"mode": 2, "backend": "eager"}  # traced once, and never guarded
    served = Served(folder, dtype="bfloat16", enforce_eager=False, compilation_config=compiled)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    served.logits(random_tokens(1, 100)[0])
    assert served.model.model.compiled and torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert error_of(served, folder) < 0.05


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((kind, CompressedTensorsFormat) for kind in ("int4", "widths", "tied", "fused")),
        ("widths", DenseFormat),
    ],
)
def test_an_export_loads_without_our_code(kind, layout, tmp_path):
    folder = save(kind, tmp_path)
    convert(str(folder), str(tmp_path / "export"), layout, trust_remote_code=False)
    assert error_of(Served(tmp_path / "export", trust_remote_code=False), folder) < 1e-4


def test_a_jobs_output(job, tmp_path):
    rankfold.run(job())
    assert error_of(Served(tmp_path / "out"), tmp_path / "out") < 1e-4


@pytest.mark.parametrize(
    ("family", "tied"), [*itertools.product(EMBEDDINGS, (False, True)), ("phi3", False), ("phi3", True)]
)
def test_a_job_in_the_stock_format(job, tmp_path, family, tied):
    source = save_model(tmp_path / "model", family, tie_word_embeddings=tied, **WHOLE_GROUPS)
    targets = ["all", *["embedding"] * (family in EMBEDDINGS), *["head"] * (family in EMBEDDINGS or not tied)]
    (report,) = rankfold.run(job(model=source, format="compressed-tensors", keep=0.16, targets=targets))
    assert len({matrix.bits for matrix in report.matrices.values()}) > 1
    assert stock_error(report.output) < 1e-4


@pytest.mark.parametrize(("vocabulary", "size", "bits"), [(1003, "680kB", None), (1004, "480kB", 8)])
def test_a_head_gets_only_widths_that_vllm_loads_for_its_vocabulary(job, tmp_path, vocabulary, size, bits):
    source = save_model(tmp_path / "model", vocab_size=vocabulary, **WHOLE_GROUPS)
    (report,) = rankfold.run(job(model=source, format="compressed-tensors", keep=None, size=size))
    assert getattr(report.matrices.get("lm_head"), "bits", None) == bits
    assert stock_error(report.output) < 1e-4


@pytest.mark.parametrize(("family", "keep"), [("mixtral", 0.12), ("qwen3_moe", 0.15)])
def test_experts_are_served_in_the_stock_format_and_refused_in_ours(job, tmp_path, family, keep):
    source = save_mixture(tmp_path / "model", family, moe_intermediate_size=64)
    (stock,) = rankfold.run(job(model=source, format="compressed-tensors", keep=keep))
    assert stock_error(stock.output) < 1e-4
    (own,) = rankfold.run(job(model=source, precision="int4", keep=0.3, output=tmp_path / "own"))
    with pytest.raises(ValueError, match="with compressed experts"):
        Served(own.output)
    convert(own.output, str(tmp_path / "export"), CompressedTensorsFormat, trust_remote_code=False)
    assert error_of(Served(tmp_path / "export", trust_remote_code=False), own.output) < 1e-4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}, "with tensor parallelism"),
        ({"pipeline_parallel_size": 2, "distributed_executor_backend": "mp"}, "with pipeline parallelism"),
        ({"enable_lora": True}, "with LoRA adapters"),
        ({"cpu_offload_gb": 1}, "with offloaded weights"),
        ({"runner": "pooling"}, "for pooling"),
    ],
)
def test_what_it_cannot_do_is_refused_in_words(options, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        Served(save("tied", tmp_path), **options)


def test_a_form_that_it_does_not_serve_is_refused(tmp_path):
    folder = save("low-rank", tmp_path)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"low-rank"', '"experts"', 1))
    with pytest.raises(ValueError, match="in the form `experts`"):
        Served(folder)


def test_a_missing_tensor_is_named(tmp_path):
    folder = save("int4", tmp_path)
    edit_weights(folder, lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.matrix.zeros"))
    with pytest.raises(ValueError, match=r"not initialized.*up_proj.matrix.zeros"):
        Served(folder)


def test_without_trust_it_does_not_load(tmp_path):
    with pytest.raises(ValueError, match="trust_remote_code"):
        Served(save("widths", tmp_path), trust_remote_code=False)
