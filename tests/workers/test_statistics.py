"""What the sweeps stream equals autograd on the whole model, however the work is cut up."""

from dataclasses import replace

import pytest
import torch
from support.tiny import save_model, shard_bytes
from support.whole_model import PaperSvd, Trace, damped, distance, finish, matrix_of, moment

from rankfold.cluster import engine
from rankfold.methods.products import unpack_gram
from rankfold.workers.activations import Activations

K = 4


@pytest.fixture(scope="module", params=["llama", "gpt2", "gpt_neox"])
def exact(request, tmp_path_factory, corpus):
    """An `io-svd` job with the paper's K sweeps, and each target's W, R, C and G from the whole model."""
    folder = tmp_path_factory.mktemp(request.param)
    run = finish(
        {
            "model": str(save_model(folder / "model", request.param)),
            "output": str(folder / "out"),
            "keep": 0.5,
            "method": "io-svd",
            "options": {"probes": "exact", "top_k": K},
            "calibration": {"data": str(corpus), "samples": 7, "length": 48},
            "evaluation": None,
        }
    )
    dense, _ = run.models()
    trace = Trace(dense, run.tokens, run.report.matrices)
    sweeps, label = trace.sweeps(K), trace.gradients(trace.loss())
    return run, {
        name: (
            matrix_of(dense, name),
            moment(trace.x(name)),
            sum(moment(sweep[name]) for sweep in sweeps),
            moment(label[name], trace.x(name)),
        )
        for name in run.report.matrices
    }


def test_streamed_sums_equal_whole_model_autograd(exact):
    run, references = exact
    for name, index, group, member in run.members():
        (W, R, C, G), statistics = references[name], run.statistics(index, group)
        if member.m < member.n:
            grams, cross = {f"{member.name}.C": C, f"{member.name}.M": W @ R @ W.T}, W @ G.T
        else:
            grams, cross = {"R": R, f"{member.name}.M": W.T @ C @ W}, W.T @ G
        for stored, expected in grams.items():
            mean = unpack_gram(statistics.read(stored), len(expected)) / run.tokens.numel()
            assert distance(mean, expected) < 1e-5, (name, stored)
        assert distance(statistics.output_diagonal(member), C.diagonal()) < 1e-5, name
        assert distance(statistics.cross(member), cross) < 1e-4, name


def test_spectra_scores_and_exported_matrices_equal_the_papers(exact):
    run, references = exact
    _, compressed = run.models()
    truncated_sides = set()
    for name, index, _, member in run.members():
        W, R, C, G = references[name]
        paper, stored = PaperSvd(W, damped(R, 1e-4), damped(C, 0.1)), run.spectrum(index)
        rank = run.report.matrices[name].rank
        assert distance(stored[f"{member.name}.sigma"], paper.sigma) < 1e-4, name
        assert distance(stored[f"{member.name}.scores"], paper.scores(G)) < 1e-3, name
        assert distance(matrix_of(compressed, name), paper.truncated(rank)) < 1e-3, name
        if rank:
            truncated_sides.add(member.m < member.n)
    assert truncated_sides == {True, False}


@pytest.mark.parametrize("method", ["svd", "svd-llm", "obd-llm"])
def test_baselines_use_their_own_metrics(job, method):
    run = finish(job(method=method))
    dense, compressed = run.models()
    trace = Trace(dense, run.tokens, run.report.matrices)
    label = trace.gradients(trace.loss())
    for name, matrix in run.report.matrices.items():
        R = moment(trace.x(name))
        metrics = {
            "svd": [torch.eye(len(R), dtype=R.dtype)],
            "svd-llm": [damped(R, 1e-6)],
            "obd-llm": [damped(R, 1e-4), damped(moment(label[name]), 0.1)],
        }
        expected = PaperSvd(matrix_of(dense, name), *metrics[method]).truncated(matrix.rank)
        assert distance(matrix_of(compressed, name), expected) < 2e-3, name
        assert matrix.bytes_after / matrix.bytes_before == pytest.approx(0.6, abs=0.05)


def test_random_probes_average_to_the_sweeps(job, tmp_path, corpus):
    """In the last layer's MLP no token reaches another, so the two have the same expectation."""
    few = {"data": str(corpus), "samples": 2, "length": 48}
    found = []
    for probes in ("exact", 1, 48):
        options = {"probes": probes, "top_k": K}
        fields = {"method": "io-svd", "targets": ["layers.1.mlp.down_proj"], "calibration": few}
        run = finish(job(output=tmp_path / str(probes), options=options, **fields))
        ((_, index, group, member),) = run.members()
        found.append(run.statistics(index, group).output_gram(member))
    sweeps, one, many = found
    assert distance(many, sweeps) < min(0.15, distance(one, sweeps) / 4)


def limit(monkeypatch, **limits):
    choose = engine.choose_limits
    monkeypatch.setattr(engine, "choose_limits", lambda *a, **k: replace(choose(*a, **k), **limits))


@pytest.mark.parametrize("method", ["io-svd", "auto"])
def test_micro_batches_and_logit_slices_change_nothing(job, tmp_path, monkeypatch, method):
    whole = finish(job(method=method))
    limit(monkeypatch, micro_batch_tokens=3 * 48, logit_rows=13)
    sliced = finish(job(method=method, output=tmp_path / "sliced"))
    for _, index, group, _ in whole.members():
        key = whole.context.keys.statistics(index, group)
        first, second = (run.context.store.read(key).tensors for run in (whole, sliced))
        assert all(distance(second[name], first[name]) < 1e-5 for name in first)
    first, second = whole.models()[1], sliced.models()[1]
    for name in whole.report.matrices:
        assert distance(matrix_of(second, name), matrix_of(first, name)) < 2e-3, name


def test_spilling_to_disk_changes_nothing(job, tmp_path, monkeypatch):
    limit(monkeypatch, micro_batch_tokens=4 * 48)
    held = finish(job())
    spilled, spill = [], Activations._spill
    monkeypatch.setattr(Activations, "_spill", lambda *args: spilled.append(1) or spill(*args))
    limit(monkeypatch, host_cache=0)
    on_disk = finish(job(output=tmp_path / "spilled"))
    assert spilled
    assert shard_bytes(on_disk.report.output) == shard_bytes(held.report.output)


@pytest.mark.parametrize("layers", ["*", "[13].self_attn"])
def test_recomputing_between_kept_inputs_changes_nothing(job, tmp_path, monkeypatch, layers):
    model = save_model(tmp_path / "deep", num_hidden_layers=5)
    outputs = []
    for stride in (1, 3):
        monkeypatch.setattr(engine, "choose_stride", lambda *args, stride=stride: stride)
        fields = {"method": "io-svd", "precision": "remap", "targets": [f"{layers}.o_proj"]}
        run = finish(job(model=model, output=tmp_path / str(stride), **fields))
        outputs.append(shard_bytes(run.report.output))
    assert outputs[0] == outputs[1]
