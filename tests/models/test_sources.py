"""Every tensor and file of a source is compressed, carried over, or the reason for a refusal."""

import base64
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from support.tiny import edit_weights, logits_of, make_model, make_tokenizer, save_model, tensors_of, words
from support.tiny_vision import save_vision_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.data.tokenizer_check import check_copied_files
from rankfold.models import files
from rankfold.models.checkpoint import Checkpoint

EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}


@pytest.fixture
def model(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def raw(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist()


def test_tensors_that_transformers_does_not_build_are_carried_over_and_counted(job, tmp_path):
    torch.manual_seed(0)
    extra = {
        "mtp.fc.weight": torch.randn(300, 128).bfloat16(),
        "mtp.odd": torch.arange(3, dtype=torch.uint8),
        "mtp.scale": torch.tensor(0.5, dtype=torch.float64),
        "mtp.codes": torch.randn(5, 3).to(torch.float8_e4m3fn),
        "mtp.layers.0.block_sparse_moe.experts.0.w1.weight": torch.randn(8, 4),
        "model.layers.2.self_attn.q_proj.weight": torch.randn(64, 64),  # where DeepSeek keeps that head
        "model.layers.0.self_attn.k_scale": torch.tensor([7], dtype=torch.int16),
    }
    rebuilt = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    model = save_model(tmp_path / "model", "mixtral", **EXPERTS)
    size = rankfold.plan(job(model=model)).outputs[0].folder + sum(t.nbytes for t in extra.values())
    edit_weights(model, lambda tensors: tensors.update(extra | rebuilt))
    (report,) = rankfold.run(job(model=model, method="svd", keep=None, size=size))
    out, dense = tmp_path / "out", tmp_path / "dense"
    assert sum(path.stat().st_size for path in out.glob("*.safetensors")) < size
    assert report.keep == pytest.approx(0.6, abs=0.03)
    assert report.untouched["tensors that transformers does not load"] == sum(
        t.nbytes for t in extra.values()
    )
    assert report.bytes.model_after == sum(tensor.nbytes for tensor in tensors_of(out).values())
    assert CliRunner().invoke(app, ["export", str(out), str(dense), "--dense"]).exit_code == 0
    for folder in (out, dense):
        found = tensors_of(folder)
        assert {name: raw(found[name]) for name in extra} == {name: raw(t) for name, t in extra.items()}
        assert not rebuilt.keys() & found.keys()
        assert (
            found.keys()
            == json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].keys()
        )
    loaded = [AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True) for folder in (out, dense)]
    torch.testing.assert_close(*map(logits_of, loaded), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ("self_attn.o_proj.weight", "lacks the tensor model.layers.1.self_attn.o_proj.weight"),
        ("block_sparse_moe.experts.3.w2.weight", r"down_proj has shape \(3, 64, 160\)"),
        ("block_sparse_moe.experts.3.w1.weight", "gate_up_proj, such as .* are incomplete"),
    ],
)
def test_a_tensor_that_a_mixture_of_experts_lacks_is_named(tmp_path, lost, cause):
    model = save_model(tmp_path, "mixtral", **EXPERTS)
    edit_weights(model, lambda tensors: tensors.pop(f"model.layers.1.{lost}"))
    with pytest.raises(rankfold.InputError, match=cause):
        Checkpoint(str(model))


def test_a_classifier_with_tied_embeddings_is_refused(job, tmp_path):
    config = make_model("qwen3", tie_word_embeddings=True).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    with pytest.raises(rankfold.InputError, match=r"is a Qwen3ForSequenceClassification, and .* only causal"):
        rankfold.run(job(model=tmp_path / "model"))


@pytest.mark.parametrize("name", ["LlamaModel", "LlamaForTokenClassification", "LlamaForRewardModel"])
def test_other_heads_are_refused_and_the_old_spelling_is_not(model, name):
    edit_json(model / "config.json", architectures=["LLaMAForCausalLM"])
    assert Checkpoint(str(model)).depth == 2
    edit_json(model / "config.json", architectures=[name])
    with pytest.raises(rankfold.InputError, match=f"is a {name}"):
        Checkpoint(str(model))


@pytest.mark.parametrize("absent", [(), ("model.safetensors",), ("model.safetensors", "config.json")])
def test_an_adapter_is_refused_with_the_way_to_merge(job, model, absent):
    (model / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    save_file({"lora_A.weight": torch.ones(2, 64)}, model / "adapter_model.safetensors")
    for name in absent:
        (model / name).unlink()
    with pytest.raises(rankfold.InputError, match=r"adapter_config\.json.*merge_and_unload"):
        rankfold.run(job(model=model))


def test_a_folder_without_its_index_or_weights_does_not_blame_pickles(job, tmp_path):
    model = save_model(tmp_path / "model", shard_size="60kB")
    torch.save({}, model / "training_args.bin")
    (model / "model.safetensors.index.json").write_text('{"weight_map": []}')
    with pytest.raises(rankfold.InputError, match=r"index\.json is damaged"):
        rankfold.run(job(model=model))
    (model / "model.safetensors.index.json").unlink()
    with pytest.raises(
        rankfold.InputError, match=r"nor model\.safetensors\.index\.json, which lists the shards"
    ):
        rankfold.run(job(model=model))
    for shard in model.glob("*.safetensors"):
        shard.unlink()
    with pytest.raises(rankfold.InputError, match="has no weights"):
        rankfold.run(job(model=model))


@pytest.mark.parametrize(
    "fields",
    [
        {"hidden_act": "swoosh"},
        {"rope_parameters": {"rope_type": "llama3"}},
        {"rope_parameters": {"rope_type": "new", "rope_theta": 1.0}},
        {"num_attention_heads": 0},
        {"dtype": "float17"},
        {"pad_token_id": 500},
        {"model_type": ["llama"]},
        {"auto_map": None, "vocab_size": -1},
    ],
    ids=str,
)
def test_a_config_that_transformers_rejects_is_blamed(job, model, fields):
    edit_json(model / "config.json", **fields)
    with pytest.raises(rankfold.InputError, match=r"config\.json"):
        rankfold.plan(job(model=model))


def ids_of(folder):
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=True)(words(20)).input_ids


def test_a_tekken_tokenizer_is_carried_over_and_private_files_are_not(job, tmp_path, caplog):
    model = save_model(tmp_path / "model", "mistral", vocab_size=259)
    for path in model.glob("tokenizer*"):
        path.unlink()
    tekken = {
        "config": {"pattern": r"\s?\S+", "default_vocab_size": 259, "default_num_special_tokens": 3},
        "vocab": [{"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode()} for i in range(256)],
        "special_tokens": [
            {"rank": i, "token_str": token, "is_control": True}
            for i, token in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    (model / "tekken.json").write_text(json.dumps(tekken))
    private = ["hf_token.json", "tokens.json", "wandb_config.json"]
    for name in private:
        (model / name).write_text("{}")
    (model / "qformer_tokenizer").mkdir()
    (model / "qformer_tokenizer" / "vocab.txt").write_text("a")
    rankfold.run(job(model=model, method="svd"))
    assert ids_of(tmp_path / "out") == ids_of(model)
    assert len(set(ids_of(model))) > 10
    assert (tmp_path / "out" / "qformer_tokenizer" / "vocab.txt").read_text() == "a"
    assert not any((tmp_path / "out" / name).exists() for name in private)
    assert Checkpoint(str(model)).source.left_behind(False) == private


def test_a_tokenizer_with_its_own_code_keeps_that_and_the_files_it_names(job, model, tmp_path):
    (model / "tokenizer.json").rename(model / "pieces.dat")
    (model / "tokenization_own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n\n"
        "class Own(PreTrainedTokenizerFast):\n"
        "    vocab_files_names = {'pieces': 'pieces.dat'}\n\n"
        "    def __init__(self, pieces, **kwargs):\n"
        "        super().__init__(**kwargs | {'tokenizer_file': pieces})\n"
    )
    auto_map = {"AutoTokenizer": [None, "tokenization_own.Own"]}
    edit_json(model / "tokenizer_config.json", tokenizer_class="Own", auto_map=auto_map)
    rankfold.run(job(model=model, method="svd", trust_remote_code=True))
    assert (
        CliRunner()
        .invoke(app, ["export", str(tmp_path / "out"), str(tmp_path / "dense"), "--dense"])
        .exit_code
        == 0
    )
    assert ids_of(tmp_path / "out") == ids_of(tmp_path / "dense") == make_tokenizer()(words(20)).input_ids
    assert [path.name for path in (tmp_path / "dense").glob("*.py")] == ["tokenization_own.py"]


@pytest.mark.parametrize(
    ("without", "cause"), [("pass", "its tokenizer gives other ids"), ("raise KeyError", "does not load")]
)
def test_a_tokenizer_that_needs_a_file_which_is_not_copied_is_refused(job, model, tmp_path, without, cause):
    (model / "words.1").write_text("w1 w2")
    (model / "tokenization_own.py").write_text(
        "from pathlib import Path\nfrom transformers import PreTrainedTokenizerFast\n\n"
        "class Own(PreTrainedTokenizerFast):\n"
        "    def __init__(self, **kwargs):\n"
        "        super().__init__(**kwargs)\n"
        "        if not self.add_tokens([p.read_text() for p in Path(self.name_or_path).glob('words.*')]):\n"
        f"            {without}\n"
    )
    auto_map = {"AutoTokenizer": [None, "tokenization_own.Own"]}
    edit_json(model / "tokenizer_config.json", tokenizer_class="Own", auto_map=auto_map)
    with pytest.raises(rankfold.InputError, match=rf"would not get `words\.1` .*{cause}"):
        rankfold.run(job(model=model, trust_remote_code=True))
    assert not (tmp_path / "out").exists()


def test_what_training_leaves_behind_costs_no_second_tokenizer(model):
    for name in ("trainer_state.json", "training_args.bin", "pytorch_model.bin", "README.md", "notes.txt"):
        (model / name).write_text("{}")
    assert Checkpoint(str(model)).source.doubtful(False) == ["notes.txt"]


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer_config.json", "config.json"])
def test_a_broken_link_is_named(job, model, name):
    (model / name).unlink()
    (model / name).symlink_to("../../blobs/0")
    with pytest.raises(rankfold.InputError, match=f"/{name} is a link to a file that is missing"):
        rankfold.run(job(model=model))


def test_damaged_tokenizer_settings_are_named(job, model):
    (model / "tokenizer_config.json").write_text('{"bos_token": ')
    with pytest.raises(rankfold.InputError, match=r"cannot read \S*tokenizer_config\.json"):
        rankfold.run(job(model=model))


def test_a_config_that_names_its_weights_is_followed_or_refused(job, model, tmp_path):
    edit_json(model / "config.json", transformers_weights="tuned.safetensors")
    with pytest.raises(rankfold.InputError, match=r"takes the weights from `tuned\.safetensors`"):
        rankfold.run(job(model=model))
    edit_json(model / "config.json", transformers_weights="model.safetensors")
    rankfold.run(job(model=model, method="svd"))
    assert logits_of(rankfold.load(tmp_path / "out")).isfinite().all()


def test_a_processor_is_checked_on_the_copied_files(tmp_path, monkeypatch):
    save_vision_model(tmp_path, "llava")
    (tmp_path / "notes.txt").touch()
    checkpoint, tokenizer = Checkpoint(str(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    check_copied_files(checkpoint, tokenizer, False)
    monkeypatch.setattr(files, "_COMPANIONS", ("tokenizer*.json", "*.jinja"))
    with pytest.raises(rankfold.InputError, match=r"would not get .*processor_config\.json.* does not load"):
        check_copied_files(checkpoint, tokenizer, False)
