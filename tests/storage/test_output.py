"""The output folder is a checkpoint that transformers loads, in every form."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.tiny import logits_of, make_tokenizer, random_tokens, save_model, tensors_of, write_corpus
from support.whole_model import distance
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import rankfold

FORMS = {
    "low-rank": {"method": "svd"},
    "pivot": {},
    "tucker": {"method": "io-ftc", "options": {"prune_rate": 1}},
    "int8": {"method": "svd-llm", "precision": "int8", "keep": 0.4},
    "mixed": {"method": "io-svd", "precision": "remap"},
    "int4": {"precision": "int4", "keep": 0.25},
}
TEMPLATE = "{% for message in messages %}{{ message.content }} </s> {% endfor %}"

WITHOUT_RANKFOLD = """
import sys
sys.modules["rankfold"] = None

import torch
from transformers import AutoModel, AutoModelForCausalLM

results, *folders = sys.argv[1:]
tokens, found = torch.load(results), {}
torch.set_grad_enabled(False)
for folder in folders:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    model.save_pretrained(folder + "-saved")
    again = AutoModelForCausalLM.from_pretrained(folder + "-saved", trust_remote_code=True)
    base = AutoModel.from_pretrained(folder, trust_remote_code=True)
    found[folder] = [model(tokens).logits, again(tokens).logits, model.lm_head(base(tokens)[0])]
torch.save(found, results)
"""

OWN_CODE = """
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

Path({witness!r}).touch()


class HomemadeConfig(LlamaConfig):
    model_type = "homemade"


class HomemadeForCausalLM(LlamaForCausalLM):
    config_class = HomemadeConfig
"""


def small_job(model, output, **fields):
    corpus = write_corpus(Path(model).parent / "corpus.txt")
    calibration = {"data": str(corpus), "samples": 4, "length": 48}
    return {"model": str(model), "output": str(output), "keep": 0.6, "calibration": calibration} | fields


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms") / "model"
    save_model(folder, dtype=torch.bfloat16, tie_word_embeddings=True, attention_bias=True)
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=[2, 5], pad_token_id=3, repetition_penalty=1.1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def outputs(source):
    jobs = {form: small_job(source, source.parent / form, evaluation=None, **FORMS[form]) for form in FORMS}
    return {form: Path(rankfold.run(job)[0].output) for form, job in jobs.items()}


@pytest.fixture(scope="module")
def homemade(tmp_path_factory):
    """A model that needs its own code, which leaves a trace when it runs."""
    folder = save_model(tmp_path_factory.mktemp("own") / "model")
    (folder / "homemade.py").write_text(OWN_CODE.format(witness=str(folder.parent / "ran")))
    config = json.loads((folder / "config.json").read_text())
    auto_map = {
        "AutoConfig": "homemade.HomemadeConfig",
        "AutoModelForCausalLM": "homemade.HomemadeForCausalLM",
    }
    config |= {"model_type": "homemade", "architectures": ["HomemadeForCausalLM"], "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tensor_sizes(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors_of(folder).items()}


def test_every_form_loads_and_saves_in_a_process_without_rankfold(outputs, tmp_path):
    results, folders = tmp_path / "results.pt", [str(folder) for folder in outputs.values()]
    torch.save(random_tokens(3, 24), results)
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    command = [sys.executable, "-c", WITHOUT_RANKFOLD, results, *folders]
    subprocess.run(command, check=True, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL)
    found = torch.load(results)
    for folder in folders:
        expected = logits_of(rankfold.load(folder))
        assert all(torch.equal(logits.float(), expected) for logits in found[folder]), folder
        assert tensor_sizes(f"{folder}-saved") == tensor_sizes(folder)


@pytest.mark.parametrize("form", FORMS)
def test_saving_a_loaded_model_keeps_every_tensor(outputs, tmp_path, form):
    model = rankfold.load(outputs[form])
    model.save_pretrained(tmp_path)
    saved, first = tensors_of(tmp_path), tensors_of(outputs[form])
    assert saved.keys() == first.keys()
    assert all(torch.equal(saved[name], first[name]) for name in first)
    assert torch.equal(logits_of(rankfold.load(tmp_path)), logits_of(model))


@pytest.mark.parametrize("form", FORMS)
def test_cached_decoding_with_left_padding_and_beams_equals_uncached(outputs, form):
    model = rankfold.load(outputs[form]).float()
    tokens = random_tokens(2, 7)
    tokens[0, :3] = 3
    settings = {"attention_mask": tokens != 3, "num_beams": 2, "min_new_tokens": 5, "max_new_tokens": 5}
    cached, uncached = (model.generate(tokens, use_cache=cache, **settings) for cache in (True, False))
    assert cached.shape == (2, 12)
    assert torch.equal(cached, uncached)


@pytest.mark.parametrize("form", ["int8", "mixed", "int4"])
def test_packed_kernels_agree_with_unpacked_weights(outputs, form):
    model, tokens = rankfold.load(outputs[form]), random_tokens(1, 8)
    assert distance(logits_of(model, tokens), logits_of(model.float(), tokens)) < 0.05


def test_tied_embeddings_are_stored_once_and_stay_tied(outputs):
    assert "lm_head.weight" not in tensors_of(outputs["pivot"])
    model = rankfold.load(outputs["pivot"])
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_tokenizer_and_the_generation_settings_are_unchanged(source, outputs):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (outputs["pivot"] / name).read_bytes() == (source / name).read_bytes()
    tokenizer = AutoTokenizer.from_pretrained(outputs["pivot"], trust_remote_code=False)
    assert tokenizer.chat_template == TEMPLATE
    assert tokenizer.model_max_length > 48
    assert rankfold.load(outputs["pivot"]).generation_config.eos_token_id == [2, 5]


@pytest.mark.parametrize("form", FORMS)
def test_the_stock_class_fails_loudly(outputs, form):
    with pytest.raises((RuntimeError, ValueError), match=r"mismatch|trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(outputs[form], trust_remote_code=False)


def test_a_missing_factor_fails_loudly(outputs, tmp_path):
    folder, name = (
        shutil.copytree(outputs["low-rank"], tmp_path / "cut"),
        "model.layers.1.mlp.up_proj.left.values",
    )
    shard = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    save_file({key: t.clone() for key, t in load_file(shard).items() if key != name}, shard, {"format": "pt"})
    with pytest.raises(ValueError, match=name):
        rankfold.load(folder)


def test_a_newer_format_is_refused(outputs, tmp_path):
    folder = shutil.copytree(outputs["low-rank"], tmp_path / "newer")
    config = json.loads((folder / "config.json").read_text())
    config["rankfold"]["format_version"] = 99
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(rankfold.InputError, match="upgrade rankfold"):
        rankfold.load(folder)


def test_rankfold_runs_no_code_from_the_folder(outputs, tmp_path):
    folder = shutil.copytree(outputs["pivot"], tmp_path / "edited")
    for path in folder.glob("*.py"):
        path.write_text("raise SystemExit")
    assert torch.equal(logits_of(rankfold.load(folder)), logits_of(rankfold.load(outputs["pivot"])))


def test_keeping_everything_gives_a_stock_checkpoint(job, llama):
    (report,) = rankfold.run(job(method="svd", keep=1))
    model = AutoModelForCausalLM.from_pretrained(report.output, trust_remote_code=False)
    assert torch.equal(logits_of(model), logits_of(rankfold.load(llama)))


def test_a_models_own_code_runs_only_when_trusted(homemade, llama, tmp_path):
    job = small_job(homemade, tmp_path / "out", evaluation=None)
    with pytest.raises(rankfold.InputError, match="trust_remote_code: true"):
        rankfold.run(job)
    assert not (homemade.parent / "ran").exists()

    (report,) = rankfold.run(job | {"trust_remote_code": True})
    with pytest.raises(rankfold.InputError, match="trust_remote_code"):
        rankfold.load(report.output)
    model = rankfold.load(report.output, trust_remote_code=True)
    assert type(model).__name__ == "RankfoldHomemadeForCausalLM"
    (stock,) = rankfold.run(job | {"model": str(llama), "output": str(tmp_path / "stock")})
    assert torch.equal(logits_of(model), logits_of(rankfold.load(stock.output)))

    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits_of(rankfold.load(tmp_path / "saved", trust_remote_code=True)), logits_of(model))
