"""The embedding and the head as integer matrices."""

import copy
import json
import pickle

import pytest
import torch
from support.any_model import save_any, stock_builder
from support.random_forms import (
    assert_same_generation,
    dense,
    generate,
    relative_error,
    save_compressed,
    save_packed_tables,
)
from support.tiny import edit_weights, logits_of, random_tokens, save_model, tensors_of, write_corpus
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, CompileConfig
from transformers.models.llama.modeling_llama import LlamaForCausalLM
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.models.checkpoint import Checkpoint, Part
from rankfold.models.convert import CompressedTensorsFormat, DenseFormat, write_converted
from rankfold.models.runtime import rankfold_bytes, rankfold_matrices
from rankfold.models.runtime.rankfold_matrices import integer_spec
from rankfold.models.runtime.rankfold_tables import TableMatrix
from rankfold.models.streaming import StreamedModel
from rankfold.models.tables import Table, find_tables
from rankfold.models.tensor_files import TensorFile

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
# The family, its config, and the bits of each table.
CASES = {
    "tied": ("llama", {"tie_word_embeddings": True, "vocab_size": 150}, [5]),
    "scaled": ("gemma3_text", {}, [3]),
    "biased": ("phi", {}, [2, 8]),
    "head-alone": ("llama", {}, [None, 4]),
    "vision": ("llava", None, [6, 3]),
}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Gives an output with packed tables, and the stock model that has the same weights."""
    made = {}

    def make(case):
        if case not in made:
            (family, config, widths), folder = CASES[case], tmp_path_factory.mktemp(case)
            source = folder / "source"
            save_any(source, family) if config is None else save_model(source, family, **config)
            stock = stock_builder(AutoConfig.from_pretrained(source)).from_pretrained(source)
            stock.load_state_dict(save_packed_tables(source, folder / "out", widths), strict=False)
            made[case] = folder / "out", stock
        return made[case]

    return make


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_loaded_streamed_saved_and_exported_it_is_the_stock_model(packed, case, tmp_path):
    (folder, stock), tokens = packed(case), random_tokens(3, 24)
    expected, model, checkpoint = logits_of(stock), rankfold.load(folder), Checkpoint(str(folder))
    assert_close(logits_of(model), expected)
    assert model.config.rankfold["format_version"] == 2
    assert checkpoint.dtype == torch.float32

    streamed = StreamedModel(checkpoint.blueprint, torch.device("cpu"), torch.float32)
    streamed.load_outer(checkpoint.load(checkpoint.stem()))
    hidden = streamed.embed(tokens)
    for index, weights in checkpoint.layers(range(checkpoint.depth)):
        hidden = streamed.run(index, streamed.layer(index, weights), hidden)
    streamed.load_outer(checkpoint.load(checkpoint.head()))
    assert_close(streamed.logits(hidden.flatten(0, 1)).view_as(expected), expected)

    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits_of(rankfold.load(tmp_path / "saved")), logits_of(model))
    assert Checkpoint(str(tmp_path / "saved")).sizes == checkpoint.sizes

    (floats := tmp_path / "dense").mkdir()
    write_converted(checkpoint, DenseFormat(checkpoint), floats, lambda _: None)
    assert tensors_of(floats).keys() == tensors_of(folder.with_name("source")).keys()
    assert_close(logits_of(type(stock).from_pretrained(floats)), expected)
    if case in ("tied", "scaled"):
        with pytest.raises(rankfold.InputError, match="no module would stay in integers"):
            CompressedTensorsFormat(checkpoint)


@pytest.mark.parametrize("case", ["tied", "biased"])
def test_the_folders_own_code_loads_it_with_or_without_a_head(packed, case):
    (folder, stock), tokens = packed(case), random_tokens(2, 5)
    whole = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert_close(logits_of(whole), logits_of(stock))
    base = AutoModel.from_pretrained(folder, trust_remote_code=True)
    assert_close(base(tokens).last_hidden_state, stock.model(tokens).last_hidden_state)
    with pytest.raises(ValueError, match="load it with trust_remote_code=True"):
        AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(stock).from_pretrained(folder, experts_implementation="eager")


@pytest.mark.parametrize("case", ["tied", "scaled", "biased"])
def test_in_bfloat16_only_some_rows_are_ever_decoded(packed, case, monkeypatch):
    monkeypatch.setitem(rankfold_matrices._RUN_ENTRIES, "cpu", 1)
    (folder, stock), decode, counts = packed(case), TableMatrix.decode, []
    monkeypatch.setattr(TableMatrix, "decode", lambda *args: counts.append(len(W := decode(*args))) or W)
    model = rankfold.load(folder, dtype=torch.bfloat16)
    few, many = random_tokens(1, 3), random_tokens(24, 24)
    assert relative_error(logits_of(model, few), logits_of(stock, few)) < 0.03
    assert counts == [3]
    assert relative_error(logits_of(model, many), logits_of(stock, many)) < 0.03
    assert max(counts) == 64
    assert relative_error(logits_of(copy.deepcopy(model).float(), few), logits_of(stock, few)) < 0.03


def test_tall_matrices_are_stacked_and_a_tall_table_is_read_in_the_int8_layout(tmp_path):
    shape = {"intermediate_size": 1088, "vocab_size": 1100, "tie_word_embeddings": True}
    layers = save_compressed(tmp_path / "layers", dense(integer_spec(7)), dtype=torch.bfloat16, **shape)
    save_packed_tables(layers, folder := tmp_path / "out", [8])
    model, tokens = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True), random_tokens(2, 3)
    matrices = (model.model.embed_tokens.matrix, model.model.layers[0].mlp.up_proj.shared.stack.matrix)
    assert [matrix.ready.dtype for matrix in matrices] == [torch.int8] * 2
    exact = logits_of(rankfold.load(folder, dtype=torch.float32), tokens)
    assert relative_error(logits_of(model, tokens), exact) < 0.03
    assert relative_error(model(tokens).logits.detach().float(), exact) < 0.03
    model.save_pretrained(tmp_path / "saved")
    saved = tensors_of(tmp_path / "saved")
    assert all(torch.equal(saved[name], tensor) for name, tensor in tensors_of(folder).items())


def test_a_gradient_passes_through_the_head(packed):
    folder, stock = packed("tied")
    tokens, gradients = random_tokens(2, 6), []
    for model in (rankfold.load(folder), stock):
        gradients += torch.autograd.grad(model(tokens, labels=tokens).loss, model.model.norm.weight)
    assert_close(*gradients)


@pytest.mark.parametrize(
    ("case", "offloaded"), [("tied", ()), ("tied", (EMBEDDING, HEAD)), ("biased", (HEAD,))], ids=str
)
def test_device_map(packed, case, offloaded, tmp_path):
    pytest.importorskip("accelerate")
    folder, stock = packed(case)
    places = dict.fromkeys([HEAD, *(f"model.{name}" for name, _ in stock.model.named_children())], "cpu")
    places |= dict.fromkeys(offloaded, "disk")
    model = rankfold.load(folder, dtype=torch.bfloat16, device_map=places, offload_folder=tmp_path)
    assert relative_error(logits_of(model), logits_of(stock)) < 0.03


def test_decoding_compiles_to_one_graph(packed, monkeypatch):
    monkeypatch.setattr(rankfold_bytes, "LEAST_ROWS", 128)
    model = rankfold.load(packed("tied")[0], dtype=torch.bfloat16)
    config = CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    expected = generate(model, cache_implementation="static")
    assert_same_generation(generate(model, cache_implementation="static", compile_config=config), expected)


def test_the_commands_agree_with_the_dense_export(packed, tmp_path):
    def run(*args):
        result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    folder, floats = packed("tied")[0], tmp_path / "dense"
    run("export", folder, floats, "--dense")
    written = [
        run("generate", model, "--prompt", "w1 w2", "--max-new-tokens", 4) for model in (folder, floats)
    ]
    assert written[0] == written[1]
    data = ["--data", write_corpus(tmp_path / "text.txt", 100), "--length", 16, "--json"]
    scores = json.loads(run("eval", folder, *data, "--reference", floats))
    assert scores["perplexity"] == pytest.approx(scores["reference_perplexity"], rel=1e-5)
    assert max(scores["kl"].values()) < 1e-6


def test_tables_are_found_and_only_the_rows_asked_for_are_read(packed, monkeypatch):
    untied, tied = (Checkpoint(str(packed(case)[0].with_name("source"))) for case in ("head-alone", "tied"))
    assert find_tables(untied) == [
        Table(EMBEDDING, 128, 64, EMBEDDING, None),
        Table(HEAD, 128, 64, None, HEAD),
    ]
    (table,) = pickle.loads(pickle.dumps(find_tables(tied)))
    assert table == Table(EMBEDDING, 150, 64, EMBEDDING, HEAD)
    expected, read, sizes = tensors_of(tied.source.folder)[f"{EMBEDDING}.weight"], TensorFile.read_into, []
    part = Part(tied.id, (f"{EMBEDDING}.weight",), rows=range(140, 150))
    monkeypatch.setattr(TensorFile, "read_into", lambda *args: sizes.append(len(args[1])) or read(*args))
    assert torch.equal(tied.load(part).tensors[part.names[0]], expected[140:])
    assert sizes == [10 * 64 * 4]


def test_a_table_whose_floats_the_model_reads_is_left_out(tmp_path, monkeypatch):
    def forward(self, *args, **kwargs):
        output = stock(self, *args, **kwargs)
        output.logits = output.logits + self.lm_head.weight.sum(1)
        return output

    checkpoint, stock = Checkpoint(str(save_model(tmp_path, rms_norm_eps=3e-6))), LlamaForCausalLM.forward
    monkeypatch.setattr(LlamaForCausalLM, "forward", forward)
    assert [table.name for table in find_tables(checkpoint)] == [EMBEDDING]


def test_a_tied_pair_that_is_stored_with_different_values_is_left_out(tmp_path):
    save_model(tmp_path, tie_word_embeddings=True, vocab_size=150)
    edit_weights(tmp_path, lambda tensors: tensors.update({f"{HEAD}.weight": torch.ones(150, 64)}))
    assert find_tables(Checkpoint(str(tmp_path))) == []
