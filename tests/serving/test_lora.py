"""LoRA through peft, on a model that the folder's own code loaded."""

import itertools

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from support.random_forms import (
    INT4,
    any_widths,
    assert_same_generation,
    dense,
    generate,
    int8,
    low_rank,
    pivot,
    relative_error,
    save_compressed,
    save_packed_tables,
    tucker,
)
from support.tiny import logits_of, make_tokenizer, random_tokens
from transformers import AutoModelForCausalLM

import rankfold
from rankfold.coordinator.convert import convert
from rankfold.models.convert import DenseFormat

USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def every_form():
    """Each projection has another form than the last, and some have none."""
    forms = itertools.cycle([pivot(), dense(INT4), low_rank(left=int8(0)), lambda name, rows: None])
    return lambda name, rows: next(forms)(name, rows)


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def adapted(model, targets):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM"))


def train(model, steps=6):
    tokens, losses = random_tokens(3, 24), []
    optimizer = torch.optim.Adam([p for p in model.train().parameters() if p.requires_grad], 1e-2)
    for _ in range(steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.eval()
    return losses


@pytest.mark.parametrize(
    ("specs", "family", "dtype", "targets", "count"),
    [
        (every_form, "llama", torch.float32, "all-linear", 14),
        (any_widths, "llama", torch.bfloat16, USUAL, 14),
        (tucker, "llama", torch.float32, ["q_proj", "v_proj"], 4),
        (low_rank, "gpt2", torch.float32, None, 2),
    ],
)
def test_train_save_reload_and_compare(specs, family, dtype, targets, count, tmp_path):
    folder = save_compressed(tmp_path / "out", specs(), family, dtype)
    if specs is any_widths:
        save_packed_tables(folder, folder := tmp_path / "tables", [5, 6])
    before, model = logits_of(load(folder)), adapted(load(folder), targets)
    assert sum(isinstance(module, LoraLayer) for module in model.modules()) == count
    assert all("lora_" in name for name, p in model.named_parameters() if p.requires_grad)
    model.gradient_checkpointing_enable()
    losses = train(model)
    assert losses[-1] < 0.95 * losses[0]
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)

    model.save_pretrained(tmp_path / "adapter")
    after = logits_of(model)
    assert torch.equal(
        logits_of(PeftModel.from_pretrained(rankfold.load(folder), tmp_path / "adapter")), after
    )
    assert relative_error(logits_of(load(tmp_path / "adapter")), after) < (
        0.03 if specs is any_widths else 1e-5
    )
    with model.disable_adapter():
        assert torch.equal(logits_of(model), before)


def test_training_is_that_of_the_dense_export_which_can_merge_the_adapter(tmp_path):
    folder = save_compressed(tmp_path / "out", every_form())
    make_tokenizer().save_pretrained(folder)
    convert(str(folder), str(tmp_path / "dense"), DenseFormat, trust_remote_code=False)
    model, stock = (adapted(load(place), USUAL) for place in (folder, tmp_path / "dense"))
    assert train(model) == pytest.approx(train(stock), rel=1e-3)

    model.save_pretrained(tmp_path / "adapter")
    merged = PeftModel.from_pretrained(load(tmp_path / "dense"), tmp_path / "adapter").merge_and_unload()
    assert relative_error(logits_of(merged), logits_of(model)) < 1e-4
    with pytest.raises(RuntimeError, match="size"):
        model.merge_and_unload()


def test_the_latent_cache_refuses_an_adapter_that_it_would_skip(tmp_path):
    folder = save_compressed(tmp_path, low_rank())
    with pytest.raises(ValueError, match="would skip the adapter"):
        generate(adapted(load(folder, latent_cache="v"), ["v_proj"]))
    models = [adapted(load(folder, latent_cache=mode), ["q_proj", "k_proj"]) for mode in ("v", None)]
    for model in models:
        train(model, steps=1)
    assert_same_generation(*map(generate, models))
