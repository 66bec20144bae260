import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support.tiny import save_model
from transformers import AutoConfig, modeling_utils

import rankfold
from rankfold.models import random_reference, self_check
from rankfold.models.blueprint import Blueprint
from rankfold.models.writing import describing_files
from rankfold.planning.memory import Workload


def full_size(family, **settings):
    return Blueprint(AutoConfig.for_model(family, **settings).to_dict(), {}, {})


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen3", "qwen3_5_text", "opt", "gptj", "gpt2", "phi3", "gemma2", "mixtral", "granite"],
)
def test_a_full_size_config_shrinks_and_passes(family, monkeypatch):
    monkeypatch.setattr(random_reference, "_MOST_PARAMETERS", 5e6)
    monkeypatch.setattr(random_reference, "_MOST_IN_FIRST_LAYERS", 0)
    self_check.check_streaming(full_size(family, num_hidden_layers=4), export=True)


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


# What the default configs lack of DeepSeek-V3, gpt-oss-20b, Nemotron-H-8B and Qwen3.5-27B.
REAL = {
    "deepseek_v3": {},
    "gpt_oss": {"num_hidden_layers": 24, "num_local_experts": 32},
    "nemotron_h": {"hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"},
    "qwen3_5": {
        "text_config": {
            "num_hidden_layers": 64,
            "hidden_size": 5120,
            "intermediate_size": 17408,
            "num_attention_heads": 24,
            "linear_num_value_heads": 48,
        }
    },
}


@pytest.mark.parametrize("family", REAL)
def test_plan_checks_a_real_config_with_all_its_layers_and_allocates_none(family, job, tmp_path, monkeypatch):
    config = AutoConfig.for_model(family, dtype="bfloat16", **REAL[family])
    config.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(np, "zeros", mock.Mock(wraps=np.zeros))
    monkeypatch.setattr(self_check, "_check_export", mock.Mock(wraps=self_check._check_export))
    with mock.patch.object(Workload, "sums", autospec=True, side_effect=Workload.sums) as sums:
        forecast = rankfold.plan(job(model=tmp_path / "model"))
    workload = sums.call_args.args[0]
    assert workload.sums() + workload.moments() < 5e9  # DeepSeek's 256 experts would take over 100 GB at once
    reference, streamed = self_check._check_export.call_args.args
    assert forecast.layers == len(streamed.templates) == config.get_text_config().num_hidden_layers
    assert reference.model.num_parameters() < 1e7 < 1e10 < forecast.model_bytes
    assert max(np.prod(call.args[0]) for call in np.zeros.call_args_list) < 1e9  # one matrix


def test_a_config_that_does_not_shrink_is_checked_on_its_first_layers(monkeypatch):
    monkeypatch.setattr(random_reference, "shrunken_configs", lambda config: [config | {"hidden_size": 7}])
    monkeypatch.setattr(self_check, "_check_export", mock.Mock(wraps=self_check._check_export))
    self_check.check_streaming(full_size("llama", hidden_size=96, num_attention_heads=3), export=True)
    checked = self_check._check_export.call_args.args[0].model.config
    assert (checked.hidden_size, checked.num_hidden_layers) == (96, 4)
    monkeypatch.setattr(random_reference, "_MOST_IN_FIRST_LAYERS", 1000)
    with pytest.raises(rankfold.InputError, match="it cannot be checked"):
        self_check.check_streaming(full_size("llama", hidden_size=192, num_attention_heads=3))


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(rankfold.InputError, match="it is not causal"):
        self_check.check_streaming(full_size("bert", is_decoder=False))


def test_an_export_that_loads_wrongly_is_refused(monkeypatch):
    def without_the_fix(*args):
        files = describing_files(*args)
        code = files["rankfold_model.py"].replace(b"def initialize_weights", b"def unused")
        return files | {"rankfold_model.py": code}

    monkeypatch.setattr(random_reference, "describing_files", without_the_fix)
    with pytest.raises(
        rankfold.InputError, match="cannot compress `falcon_h1`: its export gives other logits"
    ):
        self_check.check_streaming(full_size("falcon_h1", num_hidden_layers=3), export=True)


def test_the_check_leaves_no_trace(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    cache = Path(os.environ["HF_MODULES_CACHE"])
    before, state = set(cache.rglob("*")), torch.get_rng_state()
    self_check.check_streaming(full_size("llama", num_hidden_layers=3), export=True)
    assert (set(cache.rglob("*")), list(tmp_path.iterdir())) == (before, [])
    assert torch.equal(torch.get_rng_state(), state)
    assert capfd.readouterr() == ("", "")


def test_a_window_that_starts_with_the_padding_id_draws_no_warning(job, tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "gpt2", pad_token_id=0)
    monkeypatch.setattr(modeling_utils.logger, "warning_once", warn := mock.Mock())
    rankfold.plan(job(model=model))
    assert not [call for call in warn.call_args_list if "attention_mask" in call.args[0]]
