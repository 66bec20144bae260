"""Rounding to 2 to 8 bits, with error feedback."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from support.tiny import forms_of
from support.whole_model import (
    PaperSvd,
    Trace,
    correlated,
    damped,
    distance,
    finish,
    matrix_of,
    moment,
    power,
    random_matrix,
)

from rankfold.methods import costs, rounding
from rankfold.methods.least_squares import fit_left
from rankfold.methods.metric import Damping, Gram, Metric
from rankfold.methods.team import ALONE


def metric_of(gram):
    return Metric.of(Gram.dense(gram) if torch.is_tensor(gram) else gram, Damping(0.01), weakest_first=True)


def nearest(W, rounded, columns, top=15):
    scales, zeros = (part[:, columns // 64].double() for part in (rounded.scales, rounded.zeros))
    return ((W / scales).round() + zeros).clamp_min(0).clamp_max(top).sub(zeros) * scales


def plain_gptq(W, H, rounded, top):
    """One column at a time, strongest input first, with the inverse Hessian downdated after each."""
    W, inverse = W.clone(), H.inverse()
    for j in H.diagonal().argsort(descending=True):
        error = (W[:, j] - nearest(W[:, j], rounded, j, top)) / inverse[j, j]
        W -= torch.outer(error, inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return W


@pytest.mark.parametrize("block", [5, 32, 128])
def test_blocked_rounding_is_plain_gptq(monkeypatch, block):
    monkeypatch.setitem(rounding._BLOCK, "cpu", block)
    W, R = random_matrix(48, 203), moment(correlated(400, 203))
    bits = 2 + torch.arange(48) % 7
    rounded = rounding.round_groups(W, bits, metric_of(R), torch.bfloat16)
    assert (rounded.codes.amax(1) == 2**bits - 1).all()
    same_rows = (rounded.dense() - plain_gptq(W, damped(R, 0.01), rounded, 2**bits - 1)).abs().amax(1) < 1e-6
    # A tie that float32 breaks the other way changes the rest of its row.
    assert same_rows.sum() >= 46


def test_error_feedback_beats_rounding_to_nearest():
    W, R = random_matrix(32, 128), moment(correlated(400, 128))
    rounded, root = rounding.round_groups(W, 4, metric_of(R), torch.float16), power(R, 0.5)
    plain = nearest(W, rounded, torch.arange(128))
    assert distance(rounded.dense().double() @ root, W @ root) < 0.7 * distance(plain @ root, W @ root)


@pytest.mark.parametrize("bits", range(3, 9))
def test_the_predicted_loss_is_near_the_real_one(bits):
    W, metric = random_matrix(64, 192), metric_of(moment(correlated(800, 192)))
    error = W - rounding.round_groups(W, bits, metric, torch.float32).dense()
    price = costs.rounding_price(costs.squared_ranges(W).sum(0), costs.pivots_of(metric))
    assert 0.7 < metric.whiten(error).square().sum() / 2 / (price / (2**bits - 1) ** 2) < 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rows_that_are_zero_constant_or_of_one_sign_are_kept(dtype):
    W = random_matrix(4, 70).abs()
    W[0], W[1], W[2] = 0, 0.3, -W[2]
    rounded = rounding.round_groups(W, 4, metric_of(torch.eye(70, dtype=W.dtype)), dtype)
    assert max(rounded.codes.max(), rounded.zeros.max()) <= 15
    assert not rounded.dense()[0].any()
    assert all(distance(rounded.dense()[row], W[row]) < 0.08 for row in (1, 2, 3))


def test_rounded_factors_add_little_to_the_truncation_error():
    W, R = random_matrix(80, 96), moment(correlated(400, 96))
    paper, root = PaperSvd(W, damped(R, 0.01)), power(R, 0.5)
    right = paper.sigma[:24, None].sqrt() * paper.Vt[:24] @ power(damped(R, 0.01), -0.5)
    turned = rounding.even_out(right, seed=0)
    assert distance(turned.T @ turned, right.T @ right) < 1e-12
    right = rounding.round_groups(turned, 4, metric_of(R), torch.bfloat16)
    left, latent = fit_left(W, right.dense().double(), metric_of(R), ALONE)
    left = rounding.round_groups(left, 4, metric_of(latent), torch.bfloat16)
    truncation = distance(paper.truncated(24) @ root, W @ root)
    assert (
        truncation
        < distance(left.dense().double() @ right.dense().double() @ root, W @ root)
        < 1.15 * truncation
    )


def test_with_room_for_full_rank_each_matrix_is_rounded_on_the_students_inputs(job):
    run = finish(job(method="svd-llm", precision="int4", options={"input_damping": 0.01}))
    assert {spec["form"] for spec in forms_of(run.report.output).values()} == {"dense"}
    assert run.report.bytes.targets_after < 0.16 * run.report.bytes.targets_before
    dense, compressed = run.models()
    student = Trace(compressed, run.tokens, run.report.matrices)
    for name in run.report.matrices:
        expected = rounding.round_groups(
            matrix_of(dense, name), 4, metric_of(moment(student.x(name))), torch.float32
        )
        same = (matrix_of(compressed, name) - expected.dense()).abs() < 1e-5
        assert same.double().mean() > 0.97, name


TRITON = """
import os
import torch, triton
from rankfold.methods import round_block, round_block_triton as ours

if os.environ["TRITON_INTERPRET"] == "1":
    for columns, rows in [(1, 1), (20, 45), (128, 33)]:
        assert round_block.agrees_with_plain_loop(ours.triton_loop, torch.device("cpu"), columns, rows)
else:
    types = ["*fp32"] * 6 + ["i32"] * 4 + ["constexpr"] * 2
    signature = dict(zip(ours.kernel.arg_names, types))
    source = triton.compiler.ASTSource(ours.kernel, signature, {"COLUMNS": 128, "ROWS": 32})
    assert triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("interpret", ["1", "0"], ids=["rounds as the plain loop", "compiles for an H100"])
def test_the_triton_kernel(tmp_path, interpret):
    """Triton reads its mode when it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", TRITON], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
