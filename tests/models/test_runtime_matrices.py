import pytest
import torch
from support.random_forms import INT4, int8, mixed, randomize, relative_error

from rankfold.models.runtime import rankfold_bytes, rankfold_matrices
from rankfold.models.runtime.rankfold_matrices import build_matrix, integer_spec
from rankfold.models.runtime.rankfold_packing import (
    pack_bits,
    unpack_bits,
)

KINDS = {
    "float": {"type": "float"},
    "int8-rows": int8(0),
    "int8-columns": int8(1),
    "mixed-rows": mixed(0, 13),
    "mixed-columns": mixed(1, 32),
    **{f"{bits}-bit": integer_spec(bits) for bits in range(2, 9)},
    "sparse": {"type": "sparse", "count": 999},
}
every_kind = pytest.mark.parametrize("spec", KINDS.values(), ids=KINDS)


def make(spec, rows=80, columns=128, dtype=torch.bfloat16, seed=0):
    torch.manual_seed(seed)
    return randomize(build_matrix(spec, rows, columns, dtype)).requires_grad_(False)


def snapshot(matrix):
    return {name: tensor.clone() for name, tensor in matrix.state_dict().items()}


def assert_state(matrix, expected):
    torch.testing.assert_close(dict(matrix.state_dict()), expected, atol=0, rtol=0)


@every_kind
@pytest.mark.parametrize("shape", [(80, 128), (36, 75)], ids=["kernel", "ragged"])
def test_product_equals_the_dense_one(spec, shape):
    matrix = make(spec, *shape)
    dense = matrix.dense().float()
    matrix.prepare()
    assert torch.equal(matrix.dense().float(), dense)
    for tokens in (1, 5, 300):
        x = torch.randn(2, tokens, shape[1] + 1).bfloat16()[..., 1:]  # strided and unaligned
        assert relative_error(matrix(x), x.float() @ dense.T) < 0.01
    assert matrix(x[:0]).shape == (0, 300, shape[0])
    x = torch.randn(3, 4, shape[1]).bfloat16()
    expected = torch.cat([x[:, head].float() @ rows.T for head, rows in enumerate(dense.chunk(4))], -1)
    assert relative_error(matrix.by_head(x), expected) < 0.01


@pytest.mark.parametrize(
    ("spec", "kernel"),
    [
        (int8(0), "_weight_int8pack_mm"),
        (int8(1), "_weight_int8pack_mm"),
        *((integer_spec(bits), "_weight_int4pack_mm_for_cpu") for bits in (2, 4, 7)),
    ],
)
def test_decoding_runs_the_kernel(spec, kernel, monkeypatch):
    matrix, calls, real = make(spec), [], getattr(torch, kernel)
    monkeypatch.setattr(torch, kernel, lambda *args: calls.append(1) or real(*args))
    matrix.prepare()
    matrix(torch.ones(1, 128).bfloat16())
    assert calls == [1]


@every_kind
def test_gradient_reaches_the_input(spec):
    matrix, x = make(spec), torch.ones(2, 128, dtype=torch.bfloat16, requires_grad=True)
    matrix.prepare()
    matrix(x).sum().backward()
    assert relative_error(x.grad[0], matrix.dense().float().sum(0)) < 0.01


@every_kind
def test_state_is_that_on_disk(spec):
    matrix, other = make(spec), make(spec, seed=1)
    stored = snapshot(matrix)
    matrix.prepare()
    assert_state(matrix, stored)
    assert_state(matrix.float().bfloat16().to("cpu"), stored)
    matrix.load_state_dict(other.state_dict())
    assert_state(matrix, snapshot(other))
    assert torch.equal(matrix.dense(), other.dense())
    shapes = {name: tensor.shape for name, tensor in matrix.to("meta").state_dict().items()}
    assert shapes == {name: tensor.shape for name, tensor in stored.items()}


def test_int4_takes_up_the_kernel_with_the_type():
    matrix = make(INT4, dtype=torch.float32)
    matrix.prepare()
    assert matrix.ready is None
    ready = matrix.bfloat16().ready
    assert ready is not None
    assert matrix.to("cpu").ready is ready


def test_unaligned_int8_codes_do_not_reach_the_kernel():
    matrix, x = make(int8(0)), torch.ones(1, 128).bfloat16()
    expected = matrix(x)
    matrix.codes = torch.cat([matrix.codes[0, :1], matrix.codes.flatten()])[1:].view(80, 128)
    assert relative_error(matrix(x), expected) < 0.01
    matrix.prepare()
    assert torch.equal(matrix(x), expected)


@pytest.mark.parametrize("spec", [int8(0), INT4], ids=["int8", "int4"])
def test_autocast(spec):
    matrix, x = make(spec, dtype=torch.float32), torch.randn(1, 128)
    matrix.prepare()
    with torch.autocast("cpu", torch.bfloat16):
        y = matrix(x.bfloat16())
    assert relative_error(y, matrix(x)) < 0.01


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("shape", [(16, 192), (144, 75), (208, 75)])
def test_the_kernel_holds_the_stored_weights_up_to_rounding(bits, shape, monkeypatch):
    monkeypatch.setitem(rankfold_matrices._RUN_ENTRIES, "cpu", 1)
    monkeypatch.setattr(rankfold_bytes, "LEAST_ROWS", 200)
    matrix = make(integer_spec(bits), *shape)
    matrix.zeros.random_(2**bits)
    stored, exact = snapshot(matrix), matrix.float().dense()
    matrix.bfloat16().prepare()
    assert matrix.codes is None
    assert (matrix.ready.dtype == torch.int8) == (bits > 4 and shape[0] > 200)
    found = matrix(torch.eye(shape[1]).bfloat16()).T
    # The offset is rounded to bfloat16, and then the product.
    assert ((found - exact).abs() <= 2**-7 * exact.abs().amax(1, keepdim=True)).all()
    assert_state(matrix, stored)
    rows = torch.tensor([shape[0] - 1, 0, 7, 7])
    assert torch.equal(matrix.decode(rows), exact[rows].bfloat16())


def test_bits_are_packed_lowest_first():
    assert pack_bits(torch.tensor([1, 2, 3]), 4).tolist() == [0x21, 0x03]
    assert unpack_bits(torch.tensor([5], dtype=torch.uint8), 1).tolist() == [1, 0, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("columns", [1, 13, 64])
def test_each_row_is_one_little_endian_number(bits, columns):
    values = torch.randint(2**bits, (columns, 3), generator=torch.Generator().manual_seed(0)).T
    packed, size = pack_bits(values, bits), -(-columns * bits // 8)
    for row, stream in zip(values.tolist(), packed.tolist(), strict=True):
        assert bytes(stream) == sum(value << bits * at for at, value in enumerate(row)).to_bytes(
            size, "little"
        )
    assert unpack_bits(packed, bits)[:, :columns].tolist() == values.tolist()


@pytest.mark.parametrize("bits", range(2, 9))
def test_an_integer_weight_is_its_code_less_the_zero_times_the_scale(bits):
    matrix, group = make(integer_spec(bits), 5, 75, torch.float32), torch.arange(75) // 64
    codes = torch.randint(2**bits, (5, 75))
    matrix.codes.copy_(pack_bits(codes, bits))
    assert torch.equal(matrix.dense(), (codes - matrix.zeros[:, group]) * matrix.scales[:, group])
