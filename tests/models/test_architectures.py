"""Architectures that stream or load in a way of their own. tests/sweep.py tries all the others."""

import json
import math
from unittest import mock

import pytest
import torch
from support.any_model import make_any
from support.tiny import VOCABULARY, logits_of, make_tokenizer, save_model, words
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedModel
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.structure import find_structure

MAMBA = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
GEMMA_4 = {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
SETTINGS = {
    "falcon_h1": MAMBA | {"ssm_multipliers": [0.35, 0.25, 0.18, 0.5, 0.35]},
    "gemma4_text": GEMMA_4 | {"global_head_dim": 32, "sliding_window": 8},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True},
    "llama": {"output_hidden_states": True},
}
FROM_DEFAULTS = [
    "sarvam_moe",  # Q, K and V are stored as one tensor, and split on loading
    "glm_moe_dsa",  # has an indexer, which no gradient reaches
    "openai-gpt",  # its layers return lists
    "dbrx",  # its attention block returns two tensors that the layer uses
]


@pytest.mark.parametrize("family", [*SETTINGS, *FROM_DEFAULTS])
def test_the_loaded_output_has_the_reported_perplexity(family, job, tmp_path):
    if family not in CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks the family")
    model, text = tmp_path / "model", tmp_path / "held-out.txt"
    if family in SETTINGS:
        save_model(model, family, **SETTINGS[family])
    else:
        make_any(family).save_pretrained(model)
        make_tokenizer().save_pretrained(model)
    text.write_text(words(31, seed=1))
    (report,) = rankfold.run(job(model=model, evaluation={"data": str(text), "length": 32}))
    (measured,) = report.perplexity.values()
    tokens = torch.tensor([[1, *map(VOCABULARY.index, text.read_text().split())]])
    for loaded, reported in (
        (AutoModelForCausalLM.from_pretrained(model), measured.dense),
        (AutoModelForCausalLM.from_pretrained(report.output, trust_remote_code=True), measured.compressed),
        (rankfold.load(report.output), measured.compressed),
    ):
        loss = torch.nn.functional.cross_entropy(logits_of(loaded, tokens)[0, :-1], tokens[0, 1:])
        assert math.exp(loss) == pytest.approx(reported, rel=1e-4)
    assert measured.kl > 0


def test_each_layer_has_its_own_head_width(tmp_path):
    blueprint = Checkpoint(str(save_model(tmp_path, "gemma4_text", **SETTINGS["gemma4_text"]))).blueprint
    assert [layout.groups[0].heads.width for layout in find_structure(blueprint).layouts] == [16, 32]


def test_tensors_that_transformers_keeps_in_float32_stream_in_float32(tmp_path):
    make_any("deepseek_v3").save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    skeleton = Checkpoint(str(tmp_path)).blueprint.skeleton(torch.bfloat16)
    dtypes = [{name: t.dtype for name, t in model.state_dict().items()} for model in (loaded, skeleton)]
    assert dtypes[0] == dtypes[1]
    assert set(dtypes[0].values()) == {torch.bfloat16, torch.float32}


def test_loading_fetches_no_kernels_unless_asked(job, llama):
    (report,) = rankfold.run(job(method="svd"))
    with mock.patch.object(PreTrainedModel, "set_use_kernels") as switch:
        rankfold.load(llama)
        rankfold.load(report.output)
        AutoModelForCausalLM.from_pretrained(report.output, trust_remote_code=True)
        rankfold.load(report.output, use_kernels=True)
    assert [call.args[0] for call in switch.call_args_list] == [False, False, False, True]


def test_a_model_with_its_own_code_is_checked_and_loads(job, tmp_path):
    model = save_model(tmp_path / "model")
    (model / "modeling_own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    auto_map = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnModel"}
    config = json.loads((model / "config.json").read_text())
    config |= {"model_type": "own", "architectures": ["OwnModel"], "auto_map": auto_map}
    (model / "config.json").write_text(json.dumps(config))
    (report,) = rankfold.run(job(model=model, method="svd", trust_remote_code=True))
    loaded = AutoModelForCausalLM.from_pretrained(report.output, trust_remote_code=True)
    assert type(loaded).__name__ == "RankfoldOwnModel"
    assert torch.equal(logits_of(loaded), logits_of(rankfold.load(report.output, trust_remote_code=True)))
    args = ["export", report.output, str(tmp_path / "dense"), "--dense", "--trust-remote-code"]
    assert CliRunner().invoke(app, args).exit_code == 0
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", trust_remote_code=True)
    torch.testing.assert_close(logits_of(dense), logits_of(loaded), atol=1e-4, rtol=1e-4)
