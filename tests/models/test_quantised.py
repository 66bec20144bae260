"""Quantised sources give the weights that their own libraries give, and serve every command."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support.random_forms import any_widths, save_compressed, save_packed_tables
from support.simulated_device import SimulatedDevice
from support.tiny import edit_weights, logits_of, save_model, tensors_of
from transformers import AutoModelForCausalLM, Mxfp4Config
from typer.testing import CliRunner

import rankfold
from rankfold.cli import app
from rankfold.errors import InputError
from rankfold.models import checkpoint as checkpoint_module
from rankfold.models import dequantise, hub
from rankfold.models.checkpoint import Checkpoint, Part
from rankfold.models.convert import CompressedTensorsFormat, write_converted
from rankfold.models.tensor_files import read_headers
from rankfold.reporting.verdict import verdict_of

UP = "model.layers.0.mlp.up_proj.weight"


def state_quantisation(folder, quantisation):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantisation}))
    return folder


def spread(scales, block, shape):
    return scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def to_fp8(folder, block):
    """Every projection, in the layout of Qwen's and DeepSeek's releases. Returns the weights' new values."""
    values, draw = {}, torch.Generator().manual_seed(0)

    def edit(tensors):
        for key in [key for key in tensors if key.endswith("proj.weight")]:
            shape = tensors[key].shape
            own = block or shape
            grid = [math.ceil(size / step) for size, step in zip(shape, own, strict=True)]
            scales = (1 + torch.rand(grid, generator=draw)) / 400
            codes = (tensors[key] / spread(scales, own, shape)).to(torch.float8_e4m3fn)
            values[key] = (codes.float() * spread(scales, own, shape)).bfloat16()
            tensors |= {key: codes, f"{key}_scale_inv": scales if block else scales.squeeze()}
            tensors |= {} if block else {key.replace("weight", "activation_scale"): torch.tensor(1.0)}

    edit_weights(folder, edit)
    scheme = {"activation_scheme": "dynamic" if block else "static", "weight_block_size": block}
    state_quantisation(folder, {"quant_method": "fp8"} | scheme)
    return values


def assert_same_on_a_gpu(checkpoint):
    layer = checkpoint.layer(0)
    with SimulatedDevice(gpus=1):
        stored = {key: header.read().to("cuda") for key, header in checkpoint.stored(layer).items()}
        made = checkpoint.assemble(layer, stored).tensors
        assert all(tensor.is_cuda for tensor in made.values())
        made = {name: tensor.cpu() for name, tensor in made.items()}
    torch.testing.assert_close(made, checkpoint.load(layer).tensors, rtol=0, atol=0)


def assert_same_weights(folder, model):
    checkpoint = Checkpoint(str(folder))
    torch.testing.assert_close(checkpoint.read(checkpoint.sizes), dict(model.state_dict()), rtol=0, atol=0)
    assert not checkpoint.carried
    assert_same_on_a_gpu(checkpoint)


@pytest.fixture(autouse=True)
def several_steps(monkeypatch):
    monkeypatch.setattr(dequantise, "_VALUES_AT_ONCE", 1500)


@pytest.mark.parametrize(
    ("family", "config", "block"),
    [
        ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, [16, 32]),
        ("llama", {}, None),
    ],
)
def test_fp8_is_what_transformers_reads(tmp_path, family, config, block):
    to_fp8(save_model(tmp_path, family, torch.bfloat16, **config), block)
    assert_same_weights(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16))


def save_mxfp4(folder):
    draw = torch.Generator().manual_seed(0)

    def edit(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, n, m = tensors.pop(key).shape
            grid, options = (experts, m, n // 32), {"generator": draw, "dtype": torch.uint8}
            tensors[f"{key}_blocks"] = torch.randint(256, (*grid, 16), **options)
            tensors[f"{key}_scales"] = torch.randint(118, 124, grid, **options)

    save_model(folder, "gpt_oss", torch.bfloat16, num_local_experts=3, num_experts_per_tok=2)
    edit_weights(folder, edit)
    state_quantisation(folder, {"quant_method": "mxfp4"})
    return folder


def test_an_mxfp4_mixture_is_compressed_further(job, tmp_path):
    source = save_mxfp4(tmp_path / "model")
    (report,) = rankfold.run(job(model=source, precision="auto", keep=0.25))
    assert report.bytes.model_after < report.bytes.quantised_source
    assert sum(bool(matrix.experts) for matrix in report.matrices.values()) == 4
    assert logits_of(rankfold.load(report.output)).isfinite().all()
    with pytest.raises(rankfold.InputError, match="its quantised source takes"):
        rankfold.run(job(model=source, keep=0.6))


def test_mxfp4_is_what_transformers_reads(tmp_path):
    folder = save_mxfp4(tmp_path)
    options = {"dtype": torch.bfloat16, "quantization_config": Mxfp4Config(dequantize=True)}
    assert_same_weights(folder, AutoModelForCausalLM.from_pretrained(folder, **options))


def to_compressed_tensors(folder, layout, schemes):
    """`schemes` has each weight's settings. Returns the values that the library reads back."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    compressor, values, groups = BaseCompressor.get_value_from_registry(layout), {}, {}
    draw = torch.Generator().manual_seed(0)

    def edit(tensors):
        for key, settings in schemes.items():
            module, (m, n) = key.removesuffix(".weight"), tensors[key].shape
            groups[module] = {"targets": [module], "weights": settings}
            scheme = QuantizationScheme(**groups[module])
            height, width = settings.get("block_structure") or (1, settings.get("group_size", n))
            grid = (1,) if settings["strategy"] == "tensor" else (math.ceil(m / height), math.ceil(n / width))
            scales = (1 + torch.rand(grid, generator=draw)) / 2 ** (settings["num_bits"] + 1)
            parts = {"weight": tensors.pop(key), "weight_scale": scales.bfloat16()}
            if not scheme.weights.symmetric:
                parts["weight_zero_point"] = torch.randint(-2, 2, grid, generator=draw, dtype=torch.int8)
            parts = compressor.compress(parts, scheme)
            values[key] = compressor.decompress(parts, scheme)["weight"]
            tensors |= {f"{module}.{name}": part.contiguous() for name, part in parts.items()}

    edit_weights(folder, edit)
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    state_quantisation(folder, config)
    return values


def grouped(bits, size, symmetric=True):
    return {"num_bits": bits, "strategy": "group", "group_size": size, "symmetric": symmetric}


@pytest.mark.parametrize(
    ("layout", "schemes"),
    [
        (
            "pack-quantized",
            [
                *(grouped(bits, 32, symmetric=False) for bits in (2, 3, 4, 5, 8)),
                *(grouped(4, 32), grouped(8, 16), {"num_bits": 6, "strategy": "channel"}),
            ],
        ),
        ("int-quantized", [{"num_bits": 8, "strategy": "channel"}, grouped(8, 16, symmetric=False)]),
        (
            "float-quantized",
            [
                {"num_bits": 8, "type": "float"} | settings
                for settings in (
                    {"strategy": "tensor"},
                    {"strategy": "channel"},
                    {"strategy": "block", "block_structure": [24, 48]},
                )
            ],
        ),
    ],
)
def test_compressed_tensors_is_what_its_library_reads(tmp_path, layout, schemes):
    folder = save_model(tmp_path, dtype=torch.bfloat16)
    keys = ["lm_head.weight", *(key for key in tensors_of(folder) if key.endswith("proj.weight"))]
    values = to_compressed_tensors(folder, layout, dict(zip(keys, schemes, strict=False)))
    checkpoint = Checkpoint(str(folder))
    torch.testing.assert_close(checkpoint.read(values), values, rtol=0, atol=0)
    assert not checkpoint.carried
    assert_same_on_a_gpu(checkpoint)
    (rows,) = checkpoint.load(Part(checkpoint.id, (keys[0],), rows=range(37, 90))).tensors.values()
    assert torch.equal(rows, values[keys[0]][37:90])


def test_our_own_export_is_read_as_transformers_reads_it(tmp_path):
    layers = save_compressed(tmp_path / "layers", any_widths(), "llama", intermediate_size=192)
    save_packed_tables(layers, tmp_path / "out", [3, 5])
    own, folder = Checkpoint(str(tmp_path / "out")), tmp_path / "packed"
    folder.mkdir()
    write_converted(own, CompressedTensorsFormat(own), folder, lambda _: None)
    exported, whole = Checkpoint(str(folder)), AutoModelForCausalLM.from_pretrained(folder)
    logits_of(whole)  # which unpacks it
    expected = {name: whole.get_parameter(name) for name in exported.sizes}
    torch.testing.assert_close(exported.read(exported.sizes), expected, rtol=0, atol=0)


@pytest.mark.parametrize("packed", [False, True])
def test_a_hub_model_is_described_before_it_is_fetched(tmp_path, monkeypatch, packed):
    folder = save_model(tmp_path, dtype=torch.float16)
    if packed:
        to_compressed_tensors(folder, "pack-quantized", {UP: grouped(4, 16)})
    else:
        to_fp8(folder, [16, 16])
    fetched, headers = Checkpoint(str(folder)), read_headers(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(hub, "download", lambda *args: folder)
    on_hub = {key: replace(header, file=None) for key, header in headers.items()}
    monkeypatch.setattr(checkpoint_module, "headers_on_hub", lambda *args: on_hub)
    described = Checkpoint("someone/model", fetch=False)
    assert (described.dtypes, described.sizes) == (fetched.dtypes, fetched.sizes)
    assert described.quantised_bytes == fetched.quantised_bytes > 0


def test_groups_in_the_order_of_gptq(tmp_path):
    folder = save_model(tmp_path, dtype=torch.bfloat16)
    W = to_compressed_tensors(folder, "pack-quantized", {UP: grouped(4, 16)})[UP]
    scales = load_file(folder / "model.safetensors")[f"{UP}_scale"].float()
    codes, groups = (W / scales.repeat_interleave(16, 1)).round(), torch.arange(64, dtype=torch.int32) % 4
    edit_weights(folder, lambda tensors: tensors.update({f"{UP}_g_idx": groups}))
    assert torch.equal(Checkpoint(str(folder)).read([UP])[UP], (codes * scales[:, groups]).bfloat16())


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    """A source whose last blocks are partial, with a tensor that no model loads; and its twin in floats."""
    folder, twin = (
        save_model(tmp_path_factory.mktemp(name), dtype=torch.bfloat16) for name in ("fp8", "twin")
    )
    edit_weights(folder, lambda tensors: tensors.update({"mtp.proj.weight": tensors[UP].clone()}))
    values = to_fp8(folder, [48, 48])
    edit_weights(twin, lambda tensors: tensors.update(values))
    return folder, twin


def test_a_job_gives_what_it_gives_for_the_same_weights_in_floats(job, fp8, tmp_path):
    fields = {"method": "svd-llm", "keep": 0.25, "exclude": ["*k_proj"]}
    ours, twins = (rankfold.run(job(model=model, output=tmp_path / model.name, **fields))[0] for model in fp8)
    torch.testing.assert_close(tensors_of(ours.output), tensors_of(twins.output), rtol=0, atol=0)
    whole = AutoModelForCausalLM.from_pretrained(ours.output, trust_remote_code=True)
    assert torch.equal(logits_of(whole), logits_of(rankfold.load(twins.output)))
    stored = sum(tensor.nbytes for tensor in tensors_of(fp8[0]).values())
    assert (ours.bytes.quantised_source, ours.bytes.model_before) == (stored, twins.bytes.model_before)
    assert f"at {ours.bytes.model_after / stored:.0%} of the size" in verdict_of(ours).headline


def test_eval_and_generate_read_it(fp8, corpus):
    def output(*args):
        return json.loads(CliRunner().invoke(app, [*map(str, args), "--json"], catch_exceptions=False).stdout)

    for model, reference in (fp8, fp8[::-1]):
        scores = output(
            "eval", model, "--reference", reference, "--data", corpus, "--samples", 1, "--length", 16
        )
        assert list(scores["kl"].values()) == [0]
    ours, twins = (output("generate", model, "--prompt", "w1", "--max-new-tokens", 3) for model in fp8)
    assert ours == twins


def test_an_output_no_smaller_than_its_source_is_refused(job, fp8):
    with pytest.raises(InputError, match="its quantised source takes") as refusal:
        rankfold.run(job(model=fp8[0], keep=[0.3, 0.6]))
    plan = rankfold.plan(job(model=fp8[0], keep=re.search(r"ask for (\S+) or less", str(refusal.value))[1]))
    assert 0.995 < plan.outputs[0].tensors / plan.quantised_bytes < 1
    with pytest.raises(InputError, match="no budget helps"):
        rankfold.run(job(model=fp8[0], keep=0.3, targets="attention"))


@pytest.mark.parametrize(
    ("quantisation", "words"),
    [
        ({"quant_method": "awq"}, "quantised with `awq`"),
        ({"load_in_8bit": True}, "`bitsandbytes`"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "`nvfp4-pack-quantized`"),
        (
            {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"u": {}}}},
            "transforms",
        ),
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, "which config.json does not give"),
        ({"quant_method": "fp8", "weight_block_size": 48}, "is damaged"),
        ("fp8", "is damaged"),
        (None, r"is quantised \(F8_E4M3\), and no `quantization_config`"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(fp8, tmp_path, quantisation, words):
    for path in fp8[0].iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    with pytest.raises(InputError, match=words):
        Checkpoint(str(state_quantisation(tmp_path, quantisation)))
