"""Mixing sources, and holding text out."""

import pytest
import torch
from support.tiny import VOCABULARY, write_corpus

from rankfold.config.job_file import load_job
from rankfold.data.windows import HELD_OUT, load_windows, overlap
from rankfold.errors import InputError
from rankfold.planning.plan import Plan


@pytest.fixture
def load(job):
    def own_samples(tokenizer, parts):
        """Sequence n repeats token 100 + n."""
        return [(100 + torch.tensor(part, dtype=torch.int32))[:, None].expand(-1, 48) for part in parts]

    def windows(data, evaluation=None, samples=8):
        fields = job(calibration={"data": data, "samples": samples, "length": 48}, evaluation=evaluation)
        plan = Plan(load_job(fields))
        return load_windows(plan.job, plan.checkpoint, plan.structure, own_samples)

    return windows


@pytest.fixture
def only(tmp_path):
    def write(word):
        (tmp_path / f"{word}.txt").write_text(f"{word} " * 2000)
        return str(tmp_path / f"{word}.txt")

    return write


def test_a_mix_follows_its_weights_and_may_hold_self(load, only):
    windows = load(["self", {"path": only("w1"), "weight": 2.1}, only("w2")], {"samples": 4})
    first, second = VOCABULARY.index("w1"), VOCABULARY.index("w2")
    assert sorted(windows.calibration.tokens[:, -1].tolist()) == [first] * 4 + [second] * 2 + [100, 101]
    assert sorted(windows.evaluation[HELD_OUT].tokens[:, -1].tolist()) == [first, first, second, 102]


@pytest.mark.parametrize("evaluation", [{}, {"samples": 3}, {"samples": 5, "length": 100}])
def test_held_out_text_is_apart_and_leaves_calibration_as_it_is(load, corpus, tmp_path, evaluation):
    mix = [str(corpus), str(write_corpus(tmp_path / "other.txt", seed=1))]
    windows = load(mix, evaluation)
    assert torch.equal(windows.calibration.tokens, load(mix).calibration.tokens)
    assert windows.evaluation[HELD_OUT].tokens.shape == (
        evaluation.get("samples", 32),
        evaluation.get("length", 48),
    )
    assert overlap(windows.evaluation[HELD_OUT], windows.calibration) == 0


def test_named_evaluation_text_keeps_its_spelling_and_shows_its_overlap(load, corpus, only):
    spelling = f"{corpus.parent}/./{corpus.name}"
    windows = load(str(corpus), {"data": [spelling, {"path": only("w1"), "label": "ones"}]})
    assert list(windows.evaluation) == [spelling, "ones"]
    assert overlap(windows.evaluation[spelling], windows.calibration) == pytest.approx(8 / 85)


def test_mixes_that_cannot_be_kept_are_refused(load, corpus, only):
    with pytest.raises(InputError, match="gets none of the 8 windows"):
        load([str(corpus), {"path": only("w1"), "weight": 0.01}])
    with pytest.raises(InputError, match="both hold"):
        load([str(corpus), str(corpus.parent)])
    with pytest.raises(InputError, match="too few to hold out"):
        load(str(corpus), {}, samples=85)
