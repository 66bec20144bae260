"""Every setting invalidates exactly the artifacts that it shapes."""

import shutil
from unittest import mock

import pytest
from support.tiny import edit_weights, save_model, shard_bytes, write_corpus

import rankfold
from rankfold.config.job_file import load_job
from rankfold.config.recipe import Recipe
from rankfold.coordinator import pipeline
from rankfold.coordinator.keys import Keys
from rankfold.planning.plan import Plan
from rankfold.storage.store import Store
from rankfold.workers.worker import Worker

STAGES = ["statistics", "spectrum", "allocation", "fitted"]

# Each option's other value, and the first stage that it shapes.
OPTIONS = {
    "input_metric": (False, "statistics"),
    "output_metric": ("kl", "statistics"),
    "borrowed_per_width": (2, "statistics"),
    "top_k": (8, "statistics"),
    "probes": (2, "statistics"),
    "token_weights": (True, "statistics"),
    "allocation": ("first-order", "statistics"),
    "residual_gap": (True, "statistics"),
    "damping": ("channel", "spectrum"),
    "input_damping": (0.5, "spectrum"),
    "output_damping": (0.5, "spectrum"),
    "sequential": (False, "spectrum"),
    "rank_floor": (0.2, "allocation"),
    "round_ranks": (True, "allocation"),
    "form": ("pivot", "allocation"),
    "drop_channels": (True, "allocation"),
    "channel_price": (0.3, None),
    "gated_markup": (2, None),
    "ridge_per_width": (1, "fitted"),
    "student_inputs": (False, "fitted"),
    "correction": ("all", "fitted"),
    "correction_strength": (0.3, "fitted"),
    "correction_ridge": (2, "fitted"),
    "anchor": (0.3, "fitted"),
    "qkv": ("tucker", "fitted"),
    "qkv_whitening": (False, "fitted"),
    "balance": ("none", "fitted"),
    "repeat_kv": (True, "fitted"),
    "core": ("dense", "fitted"),
    "sparsity_discount": (1, "fitted"),
    "prune_rate": (0.5, "fitted"),
    "refits": (1, "fitted"),
    "rotation_gain": (0.5, "fitted"),
    "refine_steps": (3, "fitted"),
    "refine_rate": (0.5, "fitted"),
    "remap_rows": ("standard", None),
    "remap_keep": (0.7, None),
}


def from_stage(first):
    return STAGES[STAGES.index(first) :] if first else []


def keys_of(job):
    plan = Plan(load_job(job))
    keys, budget = Keys(plan, lambda: "model", "tokens"), plan.budgets[0]
    found = [keys.statistics(0, plan.targets[0][0]), keys.spectrum(0), keys.allocation(budget)]
    return dict(zip([*STAGES, "final"], [*found, keys.fitted(budget)[0], keys.final(budget)[0]], strict=True))


def changed(first, second):
    return [stage for stage in first if first[stage] != second[stage]]


def test_each_option_changes_the_keys_from_its_stage_on(job):
    assert OPTIONS.keys() == Recipe.model_fields.keys()
    options = {"sequential": True, "allocation": "kl"}
    base = keys_of(job(method="io-svd", options=options))
    for option, (value, stage) in OPTIONS.items():
        other = keys_of(job(method="io-svd", options=options | {option: value}))
        assert changed(base, other) == ([*from_stage(stage), "final"] if stage else []), option


@pytest.mark.parametrize("option", ["channel_price", "gated_markup"])
def test_the_price_of_channels_counts_where_they_are_dropped(job, option):
    base, cheaper = keys_of(job()), keys_of(job(options={option: 0.3}))
    assert changed(base, cheaper) == [*from_stage("allocation"), "final"]


def test_remapping_options_leave_the_calibration(job):
    base, rows, split = (
        keys_of(job(precision="remap", options=options))
        for options in ({}, {"remap_rows": "standard"}, {"remap_keep": 0.7})
    )
    assert changed(base, rows) == ["final"]
    assert changed(base, split) == ["allocation", "fitted", "final"]


@pytest.mark.parametrize(
    ("fields", "stage"),
    [
        ({"method": "io-svd"}, "statistics"),
        ({"exclude": "k_proj"}, "statistics"),
        ({"keep": 0.5}, "allocation"),
        ({"keep": None, "size": "350kB"}, "allocation"),
        ({"kv_keep": 0.5}, "allocation"),
        ({"precision": "int8"}, "allocation"),
        ({"precision": "remap"}, "allocation"),
        ({"method": "io-ftc"}, "fitted"),
        ({"refine": True}, "fitted"),
        ({"output": "elsewhere", "store": "apart", "evaluation": {"samples": 2}}, None),
        ({"cluster": {"workers": 3, "memory": "4GB", "device": "cpu"}, "trust_remote_code": True}, None),
        ({"keep": "60%", "targets": ["attention", "mlp"], "options": {"anchor": 0}}, None),
    ],
    ids=str,
)
def test_each_job_field_changes_the_keys_from_its_stage_on(job, fields, stage):
    assert changed(keys_of(job()), keys_of(job(**fields))) == ([*from_stage(stage), "final"] if stage else [])


def written(job):
    """Runs a job, and returns the stage of every artifact that it computed."""
    with mock.patch.object(Store, "write", autospec=True, side_effect=Store.write) as write:
        rankfold.run(job)
    return [kind for call in write.call_args_list if (kind := call.args[1].split("/")[0]) in STAGES]


@pytest.fixture
def quick(job):
    return lambda **fields: job(**{"method": "svd-llm", "targets": "o_proj"} | fields)


def test_keys_follow_the_content_of_the_model_and_the_data_and_not_their_paths(quick, llama, tmp_path):
    model, text = shutil.copytree(llama, tmp_path / "model"), write_corpus(tmp_path / "text.txt")
    calibration = {"data": str(text), "samples": 7, "length": 48}
    everything = written(quick())
    assert set(everything) == set(STAGES)
    assert written(quick(model=model, calibration=calibration)) == []
    for change in ({"seed": 1}, {"samples": 6}, {"length": 40}):
        assert written(quick(calibration=calibration | change)) == everything, change
    write_corpus(text, seed=1)
    assert written(quick(calibration=calibration)) == everything
    edit_weights(model, lambda tensors: tensors["model.embed_tokens.weight"].mul_(2))
    assert written(quick(model=model)) == everything
    assert written(quick(model=save_model(tmp_path / "configured", rms_norm_eps=1e-3))) == everything


def test_plain_svd_depends_on_no_data(quick, corpus):
    written(quick(method="svd"))
    assert written(quick(method="svd", calibration={"data": str(corpus), "samples": 2, "length": 9})) == []


def test_more_targets_calibrate_only_what_is_new(quick):
    written(quick())
    assert written(quick(targets=["o_proj", "layers.1.mlp.down_proj"])).count("statistics") == 1


def test_a_list_of_budgets_calibrates_once_and_equals_single_runs(job, tmp_path):
    stages = written(job(keep=[0.8, 0.6]))
    assert [stages.count(stage) for stage in STAGES] == [8, 2, 2, 4]
    rankfold.run(job(output=tmp_path / "alone"))
    assert shard_bytes(tmp_path / "out" / "keep-0.6") == shard_bytes(tmp_path / "alone")
    assert shard_bytes(tmp_path / "out" / "keep-0.8") != shard_bytes(tmp_path / "alone")


def test_a_finished_job_computes_nothing_again(job, monkeypatch):
    (first,) = rankfold.run(job(evaluation={"samples": 2}))
    monkeypatch.setattr(Worker, "begin", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(pipeline, "export", mock.Mock(side_effect=AssertionError))
    (again,) = rankfold.run(job(evaluation={"samples": 2}))
    assert (again.perplexity, again.matrices) == (first.perplexity, first.matrices)
