"""Tiny compressed checkpoints with random tensors, in any form and without running a job."""

import itertools

import torch
from safetensors.torch import save_file

from rankfold.models.blueprint import Blueprint
from rankfold.models.checkpoint import Checkpoint, Weights
from rankfold.models.runtime.rankfold_forms import install_forms, projection_shape
from rankfold.models.runtime.rankfold_matrices import IntegerMatrix, SparseMatrix, integer_spec
from rankfold.models.runtime.rankfold_packing import pack_bits
from rankfold.models.tables import find_tables, packed_table
from rankfold.models.writing import ShardWriter, describing_files
from support.tiny import make_model, random_tokens

GROUPS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
INT4 = {"type": "int4"}
# Wide enough for the int8 and int4 kernels, and for a latent of 64 to be smaller.
WIDE = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "num_key_value_heads": 4}


def low_rank(rank=12, **matrices):
    return lambda name, rows: {"form": "low-rank", "rank": rank} | matrices


def pivot(rank=12):
    return lambda name, rows: {"form": "pivot", "rank": rank}


def dense(matrix):
    return lambda name, rows: {"form": "dense", "matrix": matrix}


def tucker(rank=20, head_rank=12):
    def spec(name, rows):
        if name not in ("q_proj", "k_proj", "v_proj"):
            return None
        core = {"type": "sparse", "count": rows // 16 * head_rank * rank // 2}
        shape = {"rank": rank, "head_rank": head_rank, "head_width": 16}
        return {"form": "tucker", "holds_factors": name == "q_proj", "scaled": True, "core": core} | shape

    return spec


def int8(axis):
    return {"type": "int8", "axis": axis}


def mixed(axis, count):
    return {"type": "mixed", "axis": axis, "count": count}


@torch.no_grad()
def randomize(module):
    for name, tensor in module.state_dict().items():
        leaf = name.rpartition(".")[2]
        if leaf == "order":
            tensor.copy_(torch.randperm(len(tensor)))
        elif tensor.dtype == torch.int8:
            tensor.random_(-127, 128)
        elif tensor.dtype == torch.uint8:
            tensor.random_(*((6, 10) if leaf == "zeros" else (0, 256)))
        elif leaf == "scales":
            size = 1 if hasattr(module, "core") else 0.02 if tensor.ndim == 2 else 0.0015
            tensor.uniform_(0.5 * size, 1.5 * size)
        elif leaf == "bias" and "outputs" in getattr(module, "spec", ()):
            tensor.normal_(std=0.1)
        elif leaf == "values":
            tensor.normal_(std=tensor.shape[1] ** -0.5 if tensor.ndim == 2 else 0.3)
    for matrix in module.modules():
        if isinstance(matrix, IntegerMatrix):
            middle = 2 ** (matrix.bits - 1)
            matrix.zeros.random_(middle - 1, middle + 1)
            matrix.scales.mul_(8 / middle)
            matrix.codes.copy_(
                pack_bits(torch.randint(2 * middle, (matrix.rows, matrix.columns)), matrix.bits)
            )
        if isinstance(matrix, SparseMatrix):
            matrix.mask.copy_(pack_bits(torch.randperm(matrix.rows * matrix.columns) < matrix.count, 1))
    return module


def any_widths(kept=72):
    """Whole integer matrices whose widths differ from each to the next, and MLPs of `kept` channels."""
    widths = itertools.cycle([3, 2, 5, 7, 4, 6, 8, 2, 3])
    narrowed = {"gate_proj": {"outputs": kept}, "up_proj": {"outputs": kept}, "down_proj": {"inputs": kept}}
    narrowed["gate_up_proj"] = {"outputs": 2 * kept, "chunks": 2}
    return lambda name, rows: {"form": "dense", "matrix": integer_spec(next(widths))} | narrowed.get(name, {})


def save_compressed(folder, spec_of, family="llama", dtype=torch.float32, **config):
    """`spec_of(name, rows)` gives the spec of each projection in the layers, or None to leave it."""
    model = make_model(family, **{"tie_word_embeddings": False} | config).to(dtype).requires_grad_(False)
    specs = {}
    for name, module in model.named_modules():
        leaf, shape = name.rpartition(".")[2], projection_shape(module)
        if shape and any(map(str.isdigit, name.split("."))) and (spec := spec_of(leaf, shape[0])):
            specs[name] = spec | {"group": GROUPS.get(leaf, leaf)}
        elif "norm" in leaf and getattr(module, "weight", None) is not None:
            module.weight.uniform_(0.5, 1.5)
    install_forms(model, specs)
    for name in specs:
        randomize(model.get_submodule(name))
    folder.mkdir(exist_ok=True)
    tensors = {name: t for name, t in model.state_dict().items() if name not in model.all_tied_weights_keys}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    stock = model.config.to_diff_dict() | {"dtype": str(dtype).removeprefix("torch.")}
    for name, content in describing_files(Blueprint(stock, {}, {}), specs).items():
        (folder / name).write_bytes(content)
    return folder


def save_packed_tables(source, folder, widths):
    """Gives each table random codes of its width, unless that is None. Returns their weights."""
    torch.manual_seed(0)
    checkpoint, packed, weights = Checkpoint(str(source)), Weights({}, {}), {}
    for table, bits in zip(find_tables(checkpoint), widths, strict=True):
        if bits:
            matrix = IntegerMatrix(table.rows, table.columns, checkpoint.dtype, bits).randomize()
            packed |= packed_table(table, integer_spec(bits), matrix.state_dict())
            weights[f"{table.name}.weight"] = matrix.dense()
    folder.mkdir()
    writer = ShardWriter(folder, checkpoint)
    shards = [writer.write_outer(number, packed) for number in range(writer.outer_count)]
    shards += [
        writer.write_layer(index, own.tensors) for index, own in checkpoint.layers(range(checkpoint.depth))
    ]
    writer.finish(shards, describing_files(checkpoint.blueprint, checkpoint.blueprint.forms | packed.forms))
    return weights


def padded_prompts():
    tokens = random_tokens(3, 9)
    mask = (torch.arange(9) >= torch.tensor([[0], [3], [7]])).long()
    return {"input_ids": tokens.masked_fill(mask == 0, 3), "attention_mask": mask}


def generate(model, prompts=None, steps=6, **options):
    return model.generate(
        **prompts or padded_prompts(),
        min_new_tokens=steps,
        max_new_tokens=steps,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )


def assert_same_generation(found, expected):
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=2e-4, rtol=0)


def relative_error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())
