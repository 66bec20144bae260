"""An output in transformers' own tools. Those that need further packages are in tests/serving."""

import logging

import pytest
import torch
from support.random_forms import INT4, any_widths, dense, relative_error, save_compressed
from support.tiny import logits_of, make_tokenizer
from transformers import AutoConfig, LlamaConfig, pipeline

import rankfold
from rankfold.models.blueprint import Blueprint


def test_a_pipeline_has_no_complaint(tmp_path, caplog, monkeypatch):
    make_tokenizer().save_pretrained(folder := save_compressed(tmp_path, any_widths()))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    writers = [
        pipeline("text-generation", str(folder), trust_remote_code=True, device="cpu"),
        pipeline("text-generation", rankfold.load(folder), tokenizer=make_tokenizer(), device="cpu"),
    ]
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    first, second = (write("w1 w2", max_new_tokens=3, do_sample=False) for write in writers)
    assert first == second


def test_the_config_is_the_stock_one(tmp_path):
    folder = save_compressed(tmp_path, any_widths())
    assert type(AutoConfig.from_pretrained(folder, trust_remote_code=True)) is LlamaConfig
    assert not {"auto_map", "experts_implementation"} & Blueprint.read(folder, True).config.keys()


@pytest.mark.parametrize("options", [{}, {"offload_buffers": True}, {"dtype": torch.float32}], ids=str)
def test_int4_is_offloaded_to_disk_by_an_automatic_map(tmp_path, options):
    folder = save_compressed(tmp_path / "out", dense(INT4), dtype=torch.bfloat16, num_hidden_layers=4)
    places = {"device_map": "auto", "max_memory": {"cpu": "80KB"}, "offload_folder": tmp_path / "disk"}
    model = rankfold.load(folder, **places, **options)
    assert {"cpu", "disk"} == set(model.hf_device_map.values())
    expected = logits_of(rankfold.load(folder))
    for _ in range(2):
        assert relative_error(logits_of(model), expected) < 0.05
