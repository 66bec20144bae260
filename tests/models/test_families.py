"""Model families, in the layouts that their published checkpoints have, from disk to disk."""

import json

import pytest
import torch
from sentencepiece import SentencePieceTrainer
from support.tiny import edit_weights, logits_of, random_tokens, save_model, tensors_of, words, write_job
from support.whole_model import Trace, distance, finish, matrix_of
from transformers import AutoModelForCausalLM, Qwen2Tokenizer
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.streaming import StreamedModel
from rankfold.models.structure import find_structure

HALF, BRAIN = {"dtype": torch.float16}, {"dtype": torch.bfloat16}
SHARDED, TIED = {"shard_size": "60kB"}, {"tie_word_embeddings": True}
LOCAL = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
ROUTED = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 32, "num_dense_layers": 1}
# Each family's settings, and the sizes of the groups in its last layer.
FAMILIES = {
    "llama": (HALF | SHARDED, [3, 1, 2, 1]),
    "llama 1": (HALF | {"num_key_value_heads": 4}, [3, 1, 2, 1]),
    "llama 3": (BRAIN | TIED | {"rope_parameters": LLAMA_3}, [3, 1, 2, 1]),
    "mistral": (BRAIN | {"sliding_window": 8}, [3, 1, 2, 1]),
    "qwen2": (BRAIN | TIED, [3, 1, 2, 1]),
    "qwen3": (BRAIN | SHARDED | TIED | {"head_dim": 32}, [3, 1, 2, 1]),
    "qwen3_5_text": (BRAIN | HYBRID, [3, 1, 2, 1]),
    "opt": (HALF | {"ffn_dim": 160, "word_embed_proj_dim": 48, "init_std": 0.1}, [3, 1, 1, 1]),
    "gptj": ({"rotary_dim": 8}, [3, 1, 1, 1]),
    "gpt2": ({}, [1, 1, 1, 1]),
    "gpt_neox": (HALF, [1, 1, 1, 1]),
    "phi3": (BRAIN | SHARDED, [1, 1, 1, 1]),
    "gemma2": (LOCAL | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}, [3, 1, 2, 1]),
    "gemma3_text": (BRAIN | LOCAL, [3, 1, 2, 1]),
    "mixtral": (BRAIN | SHARDED | EXPERTS, [3, 1, 1, 1]),
    "qwen3_moe": (EXPERTS | {"moe_intermediate_size": 64}, [3, 1, 1, 1]),
}
# What older versions of transformers saved: no prefix of the base model, and each attention's masks.
PREFIXES = {"gpt2": "transformer.", "opt": "model."}
MASKS = {"gpt2": "h.{}.attn", "gptj": "transformer.h.{}.attn", "gpt_neox": "gpt_neox.layers.{}.attention"}


def _as_vicuna(folder):
    """Llama 1 and its fine-tunes: a short config, stored rotary frequencies, and SentencePiece alone."""
    config = json.loads((folder / "config.json").read_text())
    recent = ("head_dim", "num_key_value_heads", "rope_parameters", "dtype")
    config = {key: value for key, value in config.items() if key not in recent} | {"torch_dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0.9, "top_p": 0.6}')
    frequencies = {f"model.layers.{index}.self_attn.rotary_emb.inv_freq": torch.ones(8) for index in (0, 1)}
    edit_weights(folder, lambda tensors: tensors.update(frequencies))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
    )
    with (folder / "tokenizer.model").open("wb") as file:
        text = iter([words(200)])
        SentencePieceTrainer.train(sentence_iterator=text, model_writer=file, vocab_size=64, model_type="bpe")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family, tmp_path_factory):
    def as_published(tensors):
        for name in list(tensors):
            tensors[name.removeprefix(PREFIXES.get(family, ""))] = tensors.pop(name)
        for index in range(2 * (family in MASKS)):
            tensors[f"{MASKS[family].format(index)}.bias"] = torch.ones(1, 1, 256, 256).tril().bool()
            tensors[f"{MASKS[family].format(index)}.masked_bias"] = torch.tensor(-1e4)

    folder = save_model(tmp_path_factory.mktemp(family), family.split()[0], **FAMILIES[family][0])
    if family == "llama 1":
        _as_vicuna(folder)
    if family in PREFIXES | MASKS:
        edit_weights(folder, as_published)
    if family == "qwen2":  # transformers gives this family its own tokenizer, whatever the files say
        Qwen2Tokenizer(
            vocab={letter: id for id, letter in enumerate("wĠ0123456789")}, merges=[]
        ).save_pretrained(folder)
    return folder


@torch.no_grad()
def streamed_logits(folder, tokens):
    checkpoint = Checkpoint(str(folder))
    model = StreamedModel(checkpoint.blueprint, torch.device("cpu"), torch.float32)
    model.load_outer(checkpoint.load(checkpoint.stem()).tensors)
    hidden = model.embed(tokens)
    for index, weights in checkpoint.layers(range(checkpoint.depth)):
        hidden = model.run(index, model.layer(index, weights), hidden)
    model.load_outer(checkpoint.load(checkpoint.head()).tensors)
    return torch.stack([model.logits(sequence) for sequence in hidden])


def test_streamed_logits_equal_the_whole_models(family, model):
    whole = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    assert distance(streamed_logits(model, random_tokens(3, 24)), logits_of(whole)) < 1e-5
    assert distance(logits_of(rankfold.load(model, dtype=torch.float32)), logits_of(whole)) < 1e-5
    if "num_local_experts" in FAMILIES[family][0]:
        assert any(".experts.3." in name for name in tensors_of(model))


def test_groups_are_found_by_looking(family, model):
    groups = find_structure(Checkpoint(str(model)).blueprint).layouts[-1].groups
    assert [len(group.members) for group in groups] == FAMILIES[family][1]
    assert [group.attention for group in groups] == [True, True, False, False][: len(groups)]
    assert [group.heads is not None for group in groups] == [True, False, False, False][: len(groups)]


# What `io-svd` needs of a family, `auto` needs too, but for the labels' gradients.
CASES = [(family, method) for family in FAMILIES for method in ("ftc", "auto")]
CASES += [(family, "io-svd") for family in ("llama", "opt", "gpt2", "gemma2", "mixtral")]


@pytest.mark.parametrize(("family", "method"), CASES, indirect=["family"])
def test_a_compressed_model_loads_as_it_was_fitted(job, model, corpus, method):
    options, few = {"prune_rate": 0.5}, {"data": str(corpus), "samples": 5, "length": 48}
    run = finish(job(model=model, method=method, keep=0.8, options=options, calibration=few))
    assert 0.97 < run.report.bytes.targets_after / run.report.bytes.targets_budget <= 1
    assert ("tucker" in {matrix.form for matrix in run.report.matrices.values()}) == (method == "ftc")
    dense, compressed = run.models()
    assert compressed.dtype == dense.dtype
    assert 0.01 < distance(logits_of(compressed, run.tokens), logits_of(dense, run.tokens)) < 1
    student = Trace(
        compressed, run.tokens, [name for name, own in run.report.matrices.items() if not own.experts]
    )
    errors = [
        distance(*(student.x(name) @ matrix_of(model, name).T for model in (compressed, dense)))
        for name, matrix in run.report.matrices.items()
        if not (matrix.channels or matrix.experts)
    ]
    assert sum(errors) / len(errors) < 0.5
    whole = logits_of(rankfold.load(run.report.output, dtype=torch.float32), run.tokens[:2])
    assert distance(streamed_logits(run.report.output, run.tokens[:2]), whole) < 1e-4


@pytest.mark.parametrize(("name", "config"), [("phimoe", EXPERTS), ("afmoe", ROUTED)])
def test_a_router_is_no_target(tmp_path, name, config):
    layouts = find_structure(Checkpoint(str(save_model(tmp_path, name, **config))).blueprint).layouts
    assert len(layouts[-1].projections) >= 4
    assert all(member.name.endswith("_proj") for member in layouts[-1].projections)


def test_plan_and_report_say_how_much_the_experts_keep(job, tmp_path):
    model = save_model(tmp_path / "model", "mixtral", **EXPERTS)
    experts = sum(tensor.nbytes for name, tensor in tensors_of(model).items() if ".experts." in name)
    fields = job(model=model, method="svd", exclude=["o_proj", "experts"])
    (report,) = rankfold.run(fields)
    assert report.untouched == rankfold.plan(fields).untouched
    assert report.untouched["routed experts"] == experts
    assert report.untouched["other projections"] == 2 * 64 * 64 * 4
    assert sum(report.untouched.values()) == report.bytes.model_before - report.bytes.targets_before
    for command in ("plan", "run"):
        printed = CliRunner().invoke(app, [command, write_job(tmp_path / "job.yaml", fields)]).stdout
        assert "routed experts" in " ".join(printed.split())
