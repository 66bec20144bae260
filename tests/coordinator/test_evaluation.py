"""What a job measures of its own output, against whole models."""

import pytest
import torch
from support.tiny import make_tokenizer, save_model
from support.whole_model import finish
from torch.nn.functional import cross_entropy

import rankfold
from rankfold.reporting.samples import clipped, repeats_itself


@torch.no_grad()
def test_drift_and_samples_are_those_of_the_whole_models(job, monkeypatch):
    monkeypatch.setattr("rankfold.coordinator.evaluate._SAMPLE_TOKENS", 128)
    run = finish(job(method="svd-llm", evaluation={"samples": 3}))
    tokens, states, logits = run.context.windows.evaluation["held-out"].tokens.long(), [], []
    for side, model in zip(("dense", "compressed"), run.models(), strict=True):
        for sample in run.report.samples:
            prompt = make_tokenizer()(sample.prompt, return_tensors="pt").input_ids
            written = model.generate(prompt, max_new_tokens=128, do_sample=False)[0, prompt.shape[1] :]
            end = next((n for n in range(128) if repeats_itself(written[:n].tolist())), None)
            text = make_tokenizer().decode(written[:end], skip_special_tokens=True)
            assert (getattr(sample, side), getattr(sample, f"{side}_repeats")) == (clipped(text), bool(end))
        for layer in model.model.layers:
            layer.register_forward_hook(lambda module, args, output: states.append(output))
        logits.append(model(tokens).logits)
    dense, compressed = torch.stack(states).chunk(2)
    expected = ((compressed - dense).norm(dim=-1) / dense.norm(dim=-1)).mean((1, 2))
    assert run.report.perplexity["held-out"].drift == pytest.approx(expected.tolist(), abs=1e-4)
    assert len(run.report.samples) == 3

    quality = run.report.perplexity["held-out"]
    dense, compressed = (
        cross_entropy(own[:, :-1].mT, tokens[:, 1:], reduction="none").mean(1) for own in logits
    )
    found = quality.dense_stderr / quality.dense, quality.compressed_stderr / quality.compressed
    expected = [float(losses.std()) / 3**0.5 for losses in (dense, compressed, compressed - dense)]
    assert [*found, quality.ratio_stderr / quality.ratio] == pytest.approx(expected, rel=0.01)
    assert 0 < quality.kl_stderr < quality.kl


def test_a_model_that_cannot_write_samples_is_still_scored(job, tmp_path, monkeypatch):
    monkeypatch.setattr("rankfold.coordinator.evaluate._SAMPLE_TOKENS", 128)
    monkeypatch.setattr("rankfold.coordinator.evaluate._FEWEST_SAMPLE_TOKENS", 32)
    model = save_model(tmp_path / "model", max_position_embeddings=32)
    fields = job(model=model, method="svd", evaluation={"samples": 2})
    (report,) = rankfold.run(fields | {"calibration": fields["calibration"] | {"length": 32}})
    assert report.samples == [] and report.perplexity["held-out"].kl > 0
