"""4-bit rounding with error feedback."""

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

from rankfold.methods import int4
from rankfold.methods.whitening import Damping

DAMPING = Damping(0.01)


def nearest(W, rounded, columns):
    scales, zeros = (part[:, columns // 64].double() for part in (rounded.scales, rounded.zeros))
    return ((W / scales).round() + zeros).clamp(0, 15).sub(zeros) * scales


def plain_gptq(W, H, rounded):
    """One column at a time, strongest input first, with the inverse Hessian downdated after each."""
    W, inverse = W.clone(), H.inverse()
    for j in H.diagonal().argsort(descending=True):
        error = (W[:, j] - nearest(W[:, j], rounded, j)) / inverse[j, j]
        W -= torch.outer(error, inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return W


@pytest.mark.parametrize("blocks", [int4._BLOCKS, (96, 32, 5)])
def test_blocked_rounding_is_plain_gptq(monkeypatch, blocks):
    monkeypatch.setattr(int4, "_BLOCKS", blocks)
    W, R = random_matrix(48, 203), moment(correlated(400, 203))
    rounded = int4.round_int4(W, R, DAMPING, torch.bfloat16)
    same_rows = (rounded.dense() - plain_gptq(W, damped(R, 0.01), rounded)).abs().amax(1) < 1e-6
    # A tie that float32 breaks the other way changes the rest of its row.
    assert same_rows.sum() >= 47


def test_error_feedback_beats_rounding_to_nearest():
    W, R = random_matrix(32, 128), moment(correlated(400, 128))
    rounded, root = int4.round_int4(W, R, DAMPING, torch.float16), power(R, 0.5)
    plain = nearest(W, rounded, torch.arange(128))
    assert distance(rounded.dense() @ root, W @ root) < 0.7 * distance(plain @ root, W @ root)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rows_that_are_zero_constant_or_of_one_sign_are_kept(dtype):
    W = random_matrix(4, 70).abs()
    W[0], W[1], W[2] = 0, 0.3, -W[2]
    rounded = int4.round_int4(W, torch.eye(70, dtype=W.dtype), DAMPING, dtype)
    assert max(rounded.codes.max(), rounded.zeros.max()) <= 15
    assert not rounded.dense()[0].any()
    assert all(distance(rounded.dense()[row], W[row]) < 0.08 for row in (1, 2, 3))


def test_rounded_factors_add_little_to_the_truncation_error():
    W, R = random_matrix(80, 96), moment(correlated(400, 96))
    paper, root = PaperSvd(W, damped(R, 0.01)), power(R, 0.5)
    right = paper.sigma[:24, None].sqrt() * paper.Vt[:24] @ power(damped(R, 0.01), -0.5)
    left, right = int4.round_factors(W, right, R, DAMPING, torch.bfloat16, seed=0)
    truncation = distance(paper.truncated(24) @ root, W @ root)
    assert truncation < distance(left.dense() @ right.dense() @ root, W @ root) < 1.15 * truncation


def test_with_room_for_full_rank_each_matrix_is_rounded_on_the_students_inputs(job):
    run = finish(job(method="svd-llm", precision="int4", options={"input_damping": 0.01}))
    assert {spec["form"] for spec in forms_of(run.report.output).values()} == {"dense"}
    assert run.report.bytes.targets_after < 0.16 * run.report.bytes.targets_before
    dense, compressed = run.models()
    student = Trace(compressed, run.tokens, run.report.matrices)
    for name in run.report.matrices:
        expected = int4.round_int4(matrix_of(dense, name), moment(student.x(name)), DAMPING, torch.float32)
        same = (matrix_of(compressed, name) - expected.dense()).abs() < 1e-5
        assert same.double().mean() > 0.97, name
