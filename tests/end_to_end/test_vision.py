"""Vision-language models, from rows with images to a checkpoint that still sees."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from support.forked import forked
from support.tiny import COMMON, SHAPE, logits_of, shard_bytes, tensors_of
from support.tiny_vision import read_rows, save_vision_model, write_questions
from support.whole_model import distance, finish
from torch.nn.functional import cross_entropy, kl_div
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    Qwen2Tokenizer,
)
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.methods.products import unpack_gram
from rankfold.models.streaming import StreamedModel


@pytest.fixture(scope="module", params=["llava", "idefics3"])
def model(request, tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("half"), "llava", torch.float16)


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    return write_questions(tmp_path_factory.mktemp("questions"))


def on(questions, samples=5):
    return {"data": str(questions), "samples": samples, "length": 128}


def processed(folder, questions, rows, **options):
    """The rows as a user of transformers would write them out."""
    processor, texts = AutoProcessor.from_pretrained(folder), []
    for row in rows:
        choices = " ".join(
            f"{letter}. {choice}" for letter, choice in zip("ABCD", row["choices"], strict=False)
        )
        prompt = f"{row['question']} {choices} Answer with the letter."
        texts.append(f"<s> w0 <image> {prompt} </s> w1 Answer: {'ABCD'[row['answer']]} </s> ")
    images = [[Image.open(questions.parent / row["image"])] for row in rows]
    return processor(text=texts, images=images, add_special_tokens=False, return_tensors="pt", **options)


@pytest.mark.parametrize("method", ["io-svd", "ftc", "auto"])
@torch.no_grad()
def test_the_output_sees_and_its_tower_is_the_sources(job, model, questions, method):
    fields = {"method": method, "targets": "qkv", "keep": 0.8, "options": {"prune_rate": 0.5}}
    (report,) = rankfold.run(job(model=model, calibration=on(questions), **fields))
    assert len(report.matrices) == 6 and report.untouched["vision tower"] > 0
    inputs, dense = processed(model, questions, read_rows(questions)[:1]), rankfold.load(model)
    compressed = AutoModelForImageTextToText.from_pretrained(report.output, trust_remote_code=True)
    logits = compressed(**processed(report.output, questions, read_rows(questions)[:1])).logits
    assert 0 < distance(logits, dense(**inputs).logits) < 0.5
    assert torch.equal(rankfold.load(report.output)(**inputs).logits, logits)
    written = tensors_of(report.output)
    for name, tensor in dense.state_dict().items():
        assert name.removesuffix(".weight") in report.matrices or torch.equal(written[name], tensor)


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_sums_equal_those_of_a_padded_batch_without_its_padding(job, model, questions, side):
    run = finish(job(model=model, method="svd-llm", targets="q_proj", calibration=on(questions, 12)))
    name, index, group, _ = list(run.members())[-1]
    inputs = processed(model, questions, read_rows(questions), padding=True, padding_side=side)
    whole, real, seen = rankfold.load(model), inputs["attention_mask"].bool(), []
    whole.get_submodule(name).register_forward_pre_hook(lambda module, args: seen.append(args[0][real]))
    whole(**inputs)
    statistics = run.statistics(index, group)
    assert not real.all() and statistics.read("tokens") == real.sum()
    assert distance(unpack_gram(statistics.read("R"), 64), seen[0].T @ seen[0]) < 1e-5


def test_gradients_come_from_the_text_after_the_images(job, llava, questions):
    run = finish(job(model=llava, method="obd-llm", targets="v_proj", calibration=on(questions, 12)))
    name, index, group, member = next(run.members())
    whole, outputs, expected = rankfold.load(llava, dtype=torch.float32), [], 0
    whole.get_submodule(name).register_forward_hook(lambda module, args, output: outputs.append(output))
    for row in read_rows(questions):
        inputs = processed(llava, questions, [row])
        loss = cross_entropy(whole(**inputs).logits[0, 18:-1], inputs["input_ids"][0, 19:], reduction="sum")
        g = torch.autograd.grad(loss, outputs.pop())[0][0]
        expected = expected + g.T @ g
    assert distance(unpack_gram(run.statistics(index, group).read(f"{member.name}.C"), 32), expected) < 1e-4


@torch.no_grad()
def test_accuracy_and_kl_equal_a_direct_computation(job, model, questions):
    fields = job(
        model=model, method="svd", keep=0.3, calibration=on(questions), evaluation={"data": str(questions)}
    )
    (report,) = rankfold.run(fields)
    models, right, kls = (rankfold.load(report.output), rankfold.load(model)), torch.zeros(2), []
    letters = AutoProcessor.from_pretrained(model).tokenizer.convert_tokens_to_ids(list("ABCD"))
    for row in read_rows(questions):
        inputs = processed(model, questions, [row])
        start = (inputs["input_ids"][0] == models[1].config.image_token_id).nonzero().max() + 1
        logs = torch.stack([m(**inputs).logits[0, start:-1].log_softmax(-1) for m in models])
        right += logs[:, -2, letters[: len(row["choices"])]].argmax(-1) == row["answer"]
        kls.append(kl_div(*logs, log_target=True, reduction="none").sum(-1))
    expected = pytest.approx([*(right / 12).tolist(), float(torch.cat(kls).mean())], rel=1e-4)

    quality = report.perplexity[str(questions)]
    assert [quality.accuracy, quality.dense_accuracy, quality.kl] == expected
    assert quality.calibration_overlap == pytest.approx(5 / 12) and len(report.samples) == 3
    command = ["eval", report.output, "--data", str(questions), "--reference", str(model), "--json"]
    result = json.loads(CliRunner().invoke(app, command).stdout)
    assert [result[key][str(questions)] for key in ("accuracy", "reference_accuracy", "kl")] == expected


def test_a_mix_with_text_is_held_out_refined_and_agrees_on_two_workers(
    job, llava, questions, corpus, tmp_path
):
    calibration = on(questions, 6) | {"data": [str(questions), str(corpus)]}
    fields = {"refine": True, "options": {"refine_steps": 3}, "evaluation": {"samples": 6, "length": 100}}
    found = []
    for workers in (1, 2):
        with forked(workers):
            (report,) = rankfold.run(
                job(model=llava, calibration=calibration, output=tmp_path / str(workers), **fields)
            )
        found.append(report.perplexity["held-out"])
        assert found[-1].calibration_overlap == 0 and found[-1].accuracy is not None
    assert found[0].dense == pytest.approx(found[1].dense, rel=1e-4)
    assert found[0].compressed == pytest.approx(found[1].compressed, rel=0.01)


def test_held_out_rows_are_counted_as_rows_and_an_unchanged_model_still_sees(job, llava, questions):
    shorter = {"samples": 6, "length": 64}
    (report,) = rankfold.run(
        job(model=llava, method="svd", keep=1, calibration=on(questions), evaluation=shorter)
    )
    card = Path(report.output, "README.md").read_text()
    assert "held-out: 6 rows with images." in card and "AutoModelForImageTextToText" in card


def test_processor_settings_that_do_not_fit_the_tower_are_refused(job, llava, questions):
    source = {"path": str(questions), "processor": {"crop_size": {"height": 16, "width": 16}}}
    with pytest.raises(rankfold.InputError, match="check the `processor` settings"):
        rankfold.run(job(model=llava, calibration=on(questions) | {"data": source}))


def test_each_image_is_seen_once_and_a_changed_one_again(job, llava, questions, tmp_path, monkeypatch):
    copy = shutil.copytree(questions.parent, tmp_path / "données") / questions.name
    fields, seen, embed = job(model=llava, calibration=on(copy, 12)), [], StreamedModel.embed_images
    monkeypatch.setattr(StreamedModel, "embed_images", lambda *args: seen.append(1) or embed(*args))
    rankfold.run(fields)
    before = shard_bytes(fields["output"])
    assert len(seen) == 12
    Image.new("RGB", (40, 40), "red").save(copy.parent / "images/3.png")
    rankfold.run(fields)
    assert len(seen) == 13 and shard_bytes(fields["output"]) != before


def test_images_that_change_the_masks_are_refused_and_text_works(job, questions, tmp_path):
    model = save_vision_model(tmp_path / "model", "gemma3")
    with pytest.raises(rankfold.InputError, match="cannot give images to `gemma3`"):
        rankfold.run(job(model=model, calibration=on(questions)))
    text = {"data": {"path": str(questions), "column": "question"}, "samples": 2, "length": 32}
    (report,) = rankfold.run(job(model=model, calibration=text, method="svd-llm"))
    assert any("vision" in name for name in tensors_of(report.output))


def test_qwen3_5_is_calibrated_on_text_and_keeps_its_tower(job, tmp_path, monkeypatch):
    monkeypatch.setattr("rankfold.coordinator.evaluate._SAMPLE_TOKENS", 32)
    torch.manual_seed(0)
    text = SHAPE | COMMON | {"layer_types": ["linear_attention", "full_attention"]}
    tower = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=text, vision_config=tower | {"num_position_embeddings": 4}
    )
    source = AutoModelForImageTextToText.from_config(config).eval()
    source.save_pretrained(tmp_path / "model")
    # transformers gives Qwen its own tokenizer, whatever the files say.
    letters = {letter: 4 + index for index, letter in enumerate("w0123456789Ġ")}
    Qwen2Tokenizer(letters, merges=[]).save_pretrained(tmp_path / "model")

    fields = {
        "keep": 0.95,
        "method": "svd-llm",
        "targets": "model.layers.*.o_proj",
        "evaluation": {"samples": 2},
    }
    (report,) = rankfold.run(job(model=tmp_path / "model", **fields))
    logits = logits_of(rankfold.load(report.output))
    assert 0 < distance(logits, logits_of(source)) < 0.5
    remote = AutoModelForCausalLM.from_pretrained(report.output, trust_remote_code=True)
    assert torch.equal(logits_of(remote), logits)
    assert any("visual" in name for name in tensors_of(report.output))
    prompt = torch.tensor([Qwen2Tokenizer(letters, merges=[])(report.samples[0].prompt).input_ids])
    written = source.generate(prompt, max_new_tokens=32, do_sample=False)[0, prompt.shape[1] :]
    assert report.samples[0].dense == Qwen2Tokenizer(letters, merges=[]).decode(
        written, skip_special_tokens=True
    )
