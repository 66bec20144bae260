"""Checkpoints that hold a vision tower beside the language model, calibrated on text."""

import pytest
import torch
from tiny import COMMON, SHAPE, logits_of, make_tokenizer, tensors_of
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Qwen2Tokenizer

import rankfold
from rankfold.models.checkpoint import Checkpoint

TOWER = {"hidden_size": 16, "intermediate_size": 16}
CONFIGS = {
    "qwen3_5": {
        "text_config": SHAPE | COMMON | {"layer_types": ["linear_attention", "full_attention"]},
        "vision_config": TOWER
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 4},
    },
    "gemma3": {
        "text_config": SHAPE | COMMON,
        "vision_config": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
        "mm_tokens_per_image": 4,
    },
}


@pytest.mark.parametrize("family", CONFIGS)
def test_the_output_loads_by_both_routes(job, tmp_path, family):
    torch.manual_seed(0)
    source = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **CONFIGS[family])).eval()
    source.save_pretrained(tmp_path / "model")
    # transformers gives Qwen its own tokenizer, whatever the files say.
    letters = Qwen2Tokenizer({letter: 4 + index for index, letter in enumerate("w0123456789Ġ")}, merges=[])
    (letters if family == "qwen3_5" else make_tokenizer()).save_pretrained(tmp_path / "model")
    assert not any("vis" in name for name in Checkpoint(str(tmp_path / "model")).stem())

    (report,) = rankfold.run(job(model=tmp_path / "model", keep=0.95, method="svd-llm", targets="o_proj"))
    logits, expected = logits_of(rankfold.load(report.output)), logits_of(source)
    assert 0 < (logits - expected).norm() < 0.5 * expected.norm()
    remote = AutoModelForCausalLM.from_pretrained(report.output, trust_remote_code=True)
    assert torch.equal(logits_of(remote), logits)
    # Qwen3.5 has a causal class for its text alone.
    assert any("vis" in name for name in tensors_of(report.output)) == (family == "gemma3")
