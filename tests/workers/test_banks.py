"""Banks of routed experts, against each expert alone in the whole model."""

import os

import pytest
import torch
from support.forked import forked
from support.processes import markers
from support.tiny import edit_weights, logits_of, shard_bytes
from support.tiny_experts import save_mixture
from support.whole_model import PaperSvd, Trace, damped, damped_by_channel, distance, finish, moment

import rankfold
from rankfold.coordinator import fit
from rankfold.methods.products import unpack_gram
from rankfold.models import structure
from rankfold.planning.plan import Plan
from rankfold.reporting.warnings import starved
from rankfold.storage.store import Store
from rankfold.workers.experts import fit as fit_banks
from rankfold.workers.experts.routed import borrowed_tokens

ALONE = {"borrowed_per_width": 0}


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    """Of three experts and of one, in this process."""
    monkeypatch.setattr(structure, "_LEAST_SLICE_VALUES", 3 * 64**2)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_mixture(tmp_path_factory.mktemp("qwen"), "qwen3_moe")


def slices_of(run, index, group):
    """Each expert's stored means."""
    for part in run.context.task(index).parts(group):
        stored = run.context.store.read(part.statistics_keys[group.name]).tensors
        for place in range(part.experts.stop - part.experts.start):
            yield {name: stack[place] for name, stack in stored.items()}


class Products(torch.overrides.TorchFunctionMode):
    """Watches the stock, eager experts multiply by a view of a bank."""

    def __init__(self, model):
        self.banks = {name: bank for name, bank in model.named_parameters() if bank.ndim == 3}
        self.x, self.y = {}, {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        y = func(*args, **(kwargs or {}))
        for name, bank in self.banks.items() if func.__name__ in ("linear", "matmul", "bmm") else ():
            if args[1] is bank or args[1]._base is bank:
                expert = None if args[1] is bank else (args[1].data_ptr() - bank.data_ptr()) // bank[0].nbytes
                self.x[name, expert], self.y[name, expert] = args[0], y
        return y


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_streamed_statistics_and_truncations_equal_whole_model_autograd(job, tmp_path, family):
    model, options = save_mixture(tmp_path / "model", family), ALONE | {"probes": "exact", "top_k": 2}
    run = finish(job(model=model, method="io-svd", targets="experts", keep=0.4, options=options))
    dense, compressed = rankfold.load(model, experts_implementation="eager"), run.models()[1]
    with Products(dense) as products:
        trace = Trace(dense, run.tokens, [])
    trace._outputs = products.y
    sweeps, label, tokens = trace.sweeps(2), trace.gradients(trace.loss()), run.tokens.numel()
    for name, index, group, member in run.members():
        calls = []
        block = dense.get_submodule(name.rpartition(".")[0])
        with block.register_forward_pre_hook(lambda _, args, calls=calls: calls.append(args)):
            logits_of(dense, run.tokens)
        for expert, stored in enumerate(slices_of(run, index, group)):
            W = dense.get_parameter(name)[expert].detach().double()
            W = W.T if member.transposed else W
            if family == "llama4_text":  # all experts at once, with zeros for the tokens of others
                key, rows = (name, None), slice(expert * tokens, (expert + 1) * tokens)
                x = products.x[key][expert].detach().double()
                weights = x.any(1).double()
            else:
                key, rows, (_, chosen, shares) = (name, expert), slice(None), calls[0]
                x, weights = products.x[key].detach().double(), shares.T[expert == chosen.T].double()
            R, G = moment(x, weights=weights), label[key][rows].T @ x / tokens
            own = [sweep[key][rows][weights > 0] for sweep in sweeps]
            C = sum(g.T @ g for g in own) / tokens
            if member.m < member.n:
                grams, cross = {f"{member.name}.C": C, f"{member.name}.M": W @ R @ W.T}, W @ G.T
            else:
                grams, cross = {"R": R, f"{member.name}.M": W.T @ C @ W}, W.T @ G
            for part, expected in grams.items():
                assert distance(unpack_gram(stored[part], len(expected)), expected) < 1e-4, (name, part)
            assert distance(stored[f"{member.name}.C_diagonal"], C.diagonal()) < 1e-4
            assert distance(stored[f"{member.name}.G"], cross) < 1e-4
            if rank := run.report.matrices[name].rank:
                expected = PaperSvd(W, damped(R, 1e-4), damped(C, 0.1)).truncated(rank)
                assert distance(compressed.get_submodule(name).dense()[expert].detach(), expected) < 5e-3
    assert any(matrix.rank for matrix in run.report.matrices.values())


def test_each_expert_is_corrected_on_the_students_routing_and_on_borrowed_tokens(job, qwen, monkeypatch):
    ladder = Plan.ladder  # gate and up stay whole, so that they are the corrected target itself
    monkeypatch.setattr(
        Plan, "ladder", lambda plan, m, *rest: ladder(plan, m, *rest)[: 1 if m == 48 else None]
    )
    options = {"token_weights": False, "drop_channels": False, "rank_floor": 1.0}
    run = finish(
        job(model=qwen, targets=["attention", "1.mlp.experts.gate_up_proj"], keep=0.95, options=options)
    )
    name, calls = "model.layers.1.mlp.experts", []
    for model in run.models():
        model.get_submodule(name).register_forward_pre_hook(lambda _, args: calls.append(args))
        logits_of(model, run.tokens)
        calls[-1] += (model.get_parameter(f"{name}.gate_up_proj").detach().double(),)
    (teacher, _, _, source), (student, chosen, shares, fitted) = calls
    lent = borrowed_tokens(0, *run.tokens.shape, 64).flatten()
    for expert, W in enumerate(source):
        own = (shares * (chosen == expert)).sum(1)
        weights = own.where(own > 0, shares.mean(1) * lent).double()
        R = damped_by_channel(
            moment(student.double(), weights=weights), min(1, 2 * 64 / ((own > 0).sum() + 64))
        )
        change = 0.5 * moment((teacher - student).double() @ W.T, student.double(), weights) @ R.inverse()
        assert distance(fitted[expert] - W, change) < 1e-2


@pytest.mark.parametrize("method", ["auto", "io-svd"])
def test_an_expert_that_no_token_chose_is_fitted_and_counted(job, tmp_path, method):
    model = save_mixture(tmp_path / "model", "gpt_oss", num_hidden_layers=1)
    edit_weights(model, lambda tensors: tensors["model.layers.0.mlp.router.bias"][2].fill_(-1e4))
    fields = {"model": model, "method": method, "targets": "experts", "keep": 0.7}
    errors = []
    for number, options in enumerate([{}, ALONE]):
        run = finish(job(output=tmp_path / str(number), options=options, **fields))
        assert "1 of 4 routed experts" in starved(run.report)[0] and "1 by none" in starved(run.report)[0]
        x = torch.randn(200, 64, generator=torch.Generator().manual_seed(0))
        dense, fitted = (own.model.layers[0].mlp.experts for own in run.models())
        with torch.no_grad():
            calls = [(x, torch.full((200, 1), expert), torch.ones(200, 1)) for expert in range(4)]
            errors.append([distance(fitted(*call), dense(*call)) for call in calls])
    borrowing, alone = errors
    assert borrowing[2] < 1.1 * max(borrowing[expert] for expert in (0, 1, 3)) and alone[2] < 1


@pytest.mark.parametrize(("fields", "workers"), [({}, 3), ({"method": "io-svd", "precision": "remap"}, 2)])
def test_worker_counts_agree(job, tmp_path, monkeypatch, fields, workers):
    monkeypatch.undo()  # other processes cut the slices too
    fields = job(model=save_mixture(tmp_path / "model", "mixtral"), **fields)
    (one,) = rankfold.run(fields)
    with forked(workers):
        (many,) = rankfold.run(fields | {"output": str(tmp_path / "many")})
    assert many.bytes.model_after == pytest.approx(one.bytes.model_after, rel=1e-3)  # a near tie of two rows
    assert distance(*(logits_of(rankfold.load(report.output)) for report in (many, one))) < 5e-3


def test_a_job_whose_worker_is_killed_inside_a_bank_gives_the_same_bytes(job, tmp_path, monkeypatch):
    monkeypatch.undo()
    fields = job(model=save_mixture(tmp_path / "model", "mixtral"), precision="auto", keep=0.12)
    marker, fit_layer = tmp_path / "killed", fit.fit_layer

    def kill(*_):
        marker.touch()
        os.kill(os.getpid(), 9)

    def doomed(worker, task, *others):
        if (worker.group.id, task.index) == (1, 1) and not marker.exists():
            fit_banks._solve = kill
        fit_layer(worker, task, *others)

    with forked(2):
        (whole,) = rankfold.run(fields)
        monkeypatch.setattr(fit, "fit_layer", doomed)
        (broken,) = rankfold.run(fields | {"output": str(tmp_path / "broken")})
    assert marker.exists()
    assert shard_bytes(broken.output) == shard_bytes(whole.output)


def test_a_job_resumes_to_the_same_bytes_whichever_artifacts_were_not_yet_published(job, qwen, tmp_path):
    fields = job(model=qwen, store=tmp_path / "store", options={"drop_channels": False}, keep=0.4)
    run = finish(fields)
    store, task = Store(fields["store"]), run.context.task(1)
    part = task.parts(task.groups[-1])[1]
    for key in (
        *part.statistics_keys.values(),
        part.basis_key,
        run.context.keys.fitted(run.context.plan.budgets[0])[1],
    ):
        store.folder.remove(f"artifacts/{key}.json")
    published = markers(fields["store"])
    (again,) = rankfold.run(fields | {"output": str(tmp_path / "again")})
    assert published.items() < markers(fields["store"]).items()
    assert shard_bytes(again.output) == shard_bytes(run.report.output)


@pytest.mark.parametrize(
    "fields",
    [
        {"precision": "int8", "keep": 0.2},
        {"precision": "int4", "keep": 0.11, "options": {"drop_channels": False}},
        {"precision": "int4", "keep": 0.11, "method": "obd-llm"},
        {"method": "svd"},
        {"refine": True, "options": {"refine_steps": 2}},
    ],
    ids=str,
)
def test_a_budget_is_spent_and_kept(job, qwen, fields):
    (report,) = rankfold.run(job(model=qwen, **fields))
    banks = [matrix for matrix in report.matrices.values() if matrix.experts]
    assert len(banks) == 4 and all(bank.bytes_after < bank.bytes_before for bank in banks)
    assert 0.95 < report.bytes.targets_after / report.bytes.targets_budget <= 1
    assert distance(logits_of(rankfold.load(report.output)), logits_of(rankfold.load(qwen))) < 1
