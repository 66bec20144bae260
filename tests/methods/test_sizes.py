"""The sizes that the allocator plans with are the bytes that are stored, and `size` bounds the folder."""

import re
from pathlib import Path

import pytest
import torch
from support.tiny import save_model, tensors_of
from support.whole_model import moment, random_matrix

import rankfold
from rankfold.methods.metric import Damping, Gram, Metric
from rankfold.methods.rounding import round_groups
from rankfold.methods.sizes import Encoding
from rankfold.models.structure import Group, Projection
from rankfold.workers.encoding import Encoder, integer_part


def stored_bytes(fitted):
    return sum(tensor.nbytes for tensor in fitted.weights.tensors.values())


def folder_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("m", "n", "rank"), [(128, 64, 16), (67, 131, 65), (9, 7, 1)])
@pytest.mark.parametrize("kind", ["source", "pivot", "int8", *range(2, 9)])
def test_planned_bytes_are_stored_bytes(kind, m, n, rank, dtype):
    bits = kind if isinstance(kind, int) else 0
    encoding = Encoding(dtype.itemsize, "auto" if bits else kind.replace("pivot", "source"), kind == "pivot")
    member = Projection("mlp.up", m, n, False, False)
    encoder = Encoder(
        Group("mlp.up", (member,), "mlp", False, False, None), dtype, encoding, torch.device("cpu")
    )
    left, right = random_matrix(m, rank), random_matrix(rank, n, 1)

    def rounded(W):
        gram = Gram.dense(moment(random_matrix(9, W.shape[1])))
        return integer_part(
            round_groups(W, bits, Metric.of(gram, Damping(0.01), weakest_first=True), dtype), bits
        )

    if bits:
        dense = encoder.form(member, {"form": "dense"}, {"matrix": rounded(left @ right)})
        factored = encoder.low_rank(member, rounded(left), rounded(right), rank)
    else:
        dense, factored = encoder.dense(member, left @ right, True), encoder.factored(member, left, right)
    assert stored_bytes(dense) == encoding.dense(m, n, bits)
    assert stored_bytes(factored) == encoding.factored(m, n, rank, bits)


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("half"), dtype=torch.bfloat16, attention_bias=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"method": "auto"},
        {"method": "io-ftc", "options": {"prune_rate": 0.5}},
        {"method": "ftc", "options": {"prune_rate": 0.5}},
        {"method": "io-svd", "precision": "remap"},
        {"method": "auto", "precision": "remap", "keep": 0.4},
        {"method": "svd-llm", "precision": "int8", "keep": 0.4},
        {"method": "auto", "precision": "int4", "keep": 0.2},
        {"method": "auto", "precision": "auto", "keep": 0.15, "targets": ["all", "embedding", "head"]},
    ],
    ids=lambda fields: f"{fields['method']}-{fields.get('precision', 'source')}",
)
def test_the_report_gives_the_bytes_on_disk_and_in_memory(job, half, fields):
    (report,) = rankfold.run(job(model=half, **fields))
    tensors = tensors_of(report.output)
    prefixes = tuple(f"{name}." for name in report.matrices)
    targets = [t for name, t in tensors.items() if name.startswith(prefixes) and not name.endswith(".bias")]
    assert sum(tensor.nbytes for tensor in targets) == report.bytes.targets_after
    assert 0.98 < report.bytes.targets_after / report.bytes.targets_budget <= 1
    assert sum(tensor.nbytes for tensor in tensors.values()) == report.bytes.model_after
    model = rankfold.load(report.output)
    resident = sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])
    places = sum(tensor.nbytes for name, tensor in model.named_buffers() if name.endswith(".places"))
    assert resident - places == pytest.approx(report.bytes.resident, rel=0.01)


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    """Large enough that its tensors outweigh the folder's text."""
    shape = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32}
    return save_model(tmp_path_factory.mktemp("larger"), **shape)


@pytest.mark.parametrize(
    ("size", "fields"),
    [
        (1_200_000, {"method": "io-ftc", "options": {"prune_rate": 1}}),
        (900_000, {"method": "svd", "precision": "remap"}),
        (450_000, {"precision": "int4"}),
        (500_000, {}),
    ],
)
def test_size_bounds_the_whole_folder_closely(job, larger, size, fields):
    (report,) = rankfold.run(job(model=larger, keep=None, size=f"{size // 1000}kB", evaluation={}, **fields))
    assert size - 70_000 < folder_bytes(report.output) <= size


def test_a_size_out_of_reach_is_refused_with_one_that_works(job):
    with pytest.raises(rankfold.InputError, match=r"size: .* below the smallest") as refusal:
        rankfold.run(job(keep=None, size="50kB"))
    least = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    (report,) = rankfold.run(job(keep=None, size=least))
    assert folder_bytes(report.output) <= least
