import pytest
from transformers import AutoConfig

import rankfold
from rankfold.models import self_check
from rankfold.models.blueprint import Blueprint


def full_size(family, **settings):
    return Blueprint(AutoConfig.for_model(family, **settings).to_dict(), {}, {})


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen3", "qwen3_5_text", "opt", "gptj", "gpt2", "phi3", "gemma2", "mixtral", "granite"],
)
def test_a_full_size_config_shrinks_and_passes(family, monkeypatch):
    warnings = []
    monkeypatch.setattr(self_check.log, "warning", lambda *args: warnings.append(args))
    self_check.check_streaming(full_size(family, num_hidden_layers=4))
    assert not warnings


def test_layers_that_share_keys_are_refused_by_name():
    with pytest.raises(rankfold.InputError, match="cannot run `gemma4_text` one layer at a time"):
        self_check.check_streaming(full_size("gemma4_text", num_hidden_layers=12, num_kv_shared_layers=6))


def test_a_job_makes_the_check_before_any_work(job, tmp_path):
    AutoConfig.for_model("gemma3n_text", num_hidden_layers=10, num_kv_shared_layers=5).save_pretrained(
        tmp_path / "model"
    )
    with pytest.raises(rankfold.InputError, match="cannot run `gemma3n_text`"):
        rankfold.run(job(model=tmp_path / "model"))
    assert not (tmp_path / "out.store").exists()
