"""Channels, bit widths and tables under one budget, from the job to the loaded model."""

from pathlib import Path

import pytest
import torch
from support.processes import markers
from support.tiny import edit_weights, forms_of, logits_of, random_tokens, save_model, shard_bytes, tensors_of
from support.whole_model import Trace, distance, finish, moment

import rankfold
from rankfold.config.job_file import load_job
from rankfold.methods.products import unpack_gram
from rankfold.planning.plan import Plan

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
TABLES = ["all", "embedding", "head"]


def kl(source, output):
    dense, compressed = (
        logits_of(rankfold.load(path, dtype=torch.float32), random_tokens(8, 48)).log_softmax(-1)
        for path in (source, output)
    )
    return float((dense.exp() * (dense - compressed)).sum(-1).mean())


def size_for(job, keep):
    plan = Plan(load_job(job | {"keep": None, "size": "1GB"}))
    return plan.other_bytes + int(keep * plan.target_bytes)


@pytest.mark.parametrize(
    ("family", "config", "last"),
    [("llama", {"mlp_bias": True}, "down_proj"), ("phi3", {}, "down_proj"), ("gpt2", {}, "mlp.c_proj")],
)
def test_the_channels_that_go_are_those_that_nothing_reads(job, tmp_path, family, config, last):
    model = save_model(tmp_path / "model", family, **config)

    def silence(tensors):
        for name in (name for name in tensors if name.endswith(f"{last}.weight")):
            (tensors[name].T if family == "gpt2" else tensors[name])[:, ::2] *= 1e-4

    edit_weights(model, silence)
    (report,) = rankfold.run(job(model=model, keep=0.75))
    kept = [matrix.channels for name, matrix in report.matrices.items() if ".mlp." in name]
    assert all(whole // 2 <= count < whole for count, whole in kept)
    assert {matrix.rank for matrix in report.matrices.values()} == {None}
    assert kl(model, report.output) < 1e-5


@pytest.mark.parametrize(("family", "is_gated"), [("llama", True), ("phi3", True), ("gpt2", False)])
def test_the_markup_keeps_the_channels_of_gated_mlps_alone(job, tmp_path, family, is_gated):
    options = {"channel_price": 0.01, "gated_markup": 1e4}
    (report,) = rankfold.run(job(model=save_model(tmp_path / "model", family), options=options))
    assert any(matrix.channels for matrix in report.matrices.values()) != is_gated


@pytest.mark.parametrize(
    "fields",
    [
        {"options": {"drop_channels": False}},
        {"exclude": "up_proj"},
        {"precision": "remap"},
        {"method": "io-svd"},
    ],
    ids=str,
)
def test_an_mlp_keeps_its_channels_unless_the_job_can_narrow_all_of_it(job, fields):
    assert Plan(load_job(job())).mlps
    assert not Plan(load_job(job(**fields))).mlps


def test_each_size_of_a_list_is_spent_and_more_bytes_give_a_closer_model(job, llama):
    sizes = [size_for(job(), keep) // 1000 * 1000 for keep in (0.24, 0.16, 0.08)]
    reports = rankfold.run(job(keep=None, size=sizes))
    assert [Path(report.output).name for report in reports] == [f"size-{size // 1000}KB" for size in sizes]
    for report, size in zip(reports, sizes, strict=True):
        assert sum(path.stat().st_size for path in Path(report.output).rglob("*") if path.is_file()) <= size
        assert 0.98 < report.bytes.targets_after / report.bytes.targets_budget <= 1
        assert len({matrix.bits for matrix in report.matrices.values()}) > 1
        assert {report.matrices[name].role for name in (EMBEDDING, HEAD)} == {"embedding", "head"}
        assert 0.3 < report.predicted_kl / kl(llama, report.output) < 3
    losses = [kl(llama, report.output) for report in reports]
    assert losses == sorted(losses)
    published = markers(f"{job()['output']}.store")
    assert rankfold.run(job(keep=None, size=sizes[1:]))[0].bytes == reports[1].bytes
    assert markers(f"{job()['output']}.store") == published


def test_a_choice_of_widths_beats_int4_at_its_bytes(job, llama, tmp_path):
    common = {"keep": 0.145, "store": tmp_path / "store", "options": {"drop_channels": False}}
    (plain,), (mixed,) = (
        rankfold.run(job(precision=p, output=tmp_path / p, **common)) for p in ("int4", "auto")
    )
    assert kl(llama, mixed.output) < kl(llama, plain.output)


def test_int4_has_its_cost_where_nothing_is_truncated(job, llama):
    (report,) = rankfold.run(job(precision="int4", keep=0.3))
    assert 0.3 < report.predicted_kl / kl(llama, report.output) < 3


def test_a_size_with_room_for_the_source_rounds_nothing(job, llama):
    (report,) = rankfold.run(job(keep=None, size="1GB"))
    assert {(matrix.bits, matrix.rank) for matrix in report.matrices.values()} == {(None, None)}
    assert kl(llama, report.output) < 1e-8


@pytest.mark.parametrize(
    ("fields", "precision", "tables"),
    [
        ({}, "auto", [EMBEDDING, HEAD]),
        ({"exclude": "head"}, "auto", [EMBEDDING]),
        ({"exclude": "embed_tokens"}, "auto", [HEAD]),
        ({"targets": "mlp"}, "auto", []),
        ({"targets": ["*", "lm_head"]}, "auto", [HEAD]),
        ({"precision": "int4"}, "int4", []),
        ({"precision": "int4", "targets": TABLES}, "int4", [EMBEDDING, HEAD]),
        ({"method": "io-svd"}, "source", []),
        ({"refine": True}, "source", []),
        ({"options": {"allocation": "uniform"}}, "source", []),
        ({"size": None, "keep": 0.5}, "source", []),
        ({"size": None, "keep": 0.5, "precision": "auto"}, "auto", []),
    ],
    ids=str,
)
def test_the_default_precision_and_tables(job, fields, precision, tables):
    plan = Plan(load_job(job(keep=None, size="1GB") | fields))
    assert (plan.job.precision, [table.name for table in plan.tables]) == (precision, tables)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"targets": TABLES}, "can only be rounded"),
        ({"targets": "head", "precision": "auto"}, "name some projections"),
        ({"method": "io-svd", "precision": "auto"}, "needs the metrics"),
        ({"refine": True, "precision": "auto"}, "cannot move weights"),
        ({"keep": None, "size": ["1GB", "1000MB"]}, "none twice"),
        ({"keep": None, "size": ["1GB", "1kB"]}, "1 kB is below the smallest"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused(job, fields, message):
    with pytest.raises(rankfold.InputError, match=message):
        rankfold.plan(job(**fields))


def test_a_tied_table_is_stored_once_under_both_roles_metrics(job, tmp_path):
    """Gemma scales what it looks up, and caps its logits."""
    model = save_model(tmp_path / "model", "gemma2", tie_word_embeddings=True, final_logit_softcapping=2.0)
    run = finish(job(model=model, keep=0.2, precision="auto", targets=["all", "head"]))
    assert run.report.matrices[EMBEDDING].role == "embedding and head"
    assert {EMBEDDING, HEAD} <= forms_of(run.report.output).keys()
    stored = [
        t for name, t in tensors_of(run.report.output).items() if "layers" not in name and "norm" not in name
    ]
    assert sum(tensor.nbytes for tensor in stored) == run.report.matrices[EMBEDDING].bytes_after

    trace = Trace(run.models()[0], run.tokens, [EMBEDDING, HEAD])
    g = trace.probe()
    weights = g[HEAD].square().sum(1)
    expected = {
        "embedding": moment(8 * g[EMBEDDING]),
        "head": moment(trace.x(HEAD), weights=weights) * weights.mean(),
    }
    for role, N in expected.items():
        sums = run.context.store.read(run.context.keys.table_statistics(role)).tensors
        assert distance(unpack_gram(sums["N"], 64) / sums["tokens"], N) < 1e-4, role


def test_tables_are_added_to_a_store_that_has_the_layers_statistics(job, tmp_path):
    fields = job(keep=0.2, precision="auto", targets=TABLES)
    (fresh,) = rankfold.run(fields)
    store = str(tmp_path / "shared")
    rankfold.run(job(store=store, output=tmp_path / "first"))
    before = markers(store)
    (report,) = rankfold.run(fields | {"store": store, "output": str(tmp_path / "second")})
    assert shard_bytes(report.output) == shard_bytes(fresh.output)
    new = [key.split("/")[0] for key, _ in markers(store).items() - before.items()]
    assert new.count("statistics") == 2 and "spectrum" not in new
