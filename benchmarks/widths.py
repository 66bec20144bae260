"""Decoding speed and memory at every bit width, against the dense bfloat16 model.

Every projection is a whole integer matrix, and so are the embedding and the head. The weights are random.
Each width takes turns with the dense model in one process, through transformers' `generate`.
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.inference import GROUPS, generate
from rankfold.models.runtime.rankfold_forms import install_forms, prepare_forms, projection_shape
from rankfold.models.runtime.rankfold_matrices import IntegerMatrix, integer_spec

# Hidden size, MLP width, heads, KV heads, vocabulary, and the layers that are run.
SHAPES = {
    "llama-7b": (4096, 11008, 32, 32, 1000, 1),  # one layer, with its share of the vocabulary
    "smollm2-135m": (576, 1536, 9, 3, 49152, 30),
    "small": (128, 384, 4, 2, 256, 1),
}
FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "num_hidden_layers",
)


def specs_for(model: Any, bits: int) -> dict[str, Any]:
    matrix = {"matrix": integer_spec(bits)}
    specs = {
        "model.embed_tokens": {"form": "embedding"} | matrix,
        "lm_head": {"form": "head"} | ({} if model.config.tie_word_embeddings else matrix),
    }
    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        if projection_shape(module):
            leaf = name.rpartition(".")[2]
            specs[name] = {"form": "dense", "group": GROUPS.get(leaf, leaf)} | matrix
    return specs


def held_bytes(model: Any) -> int:
    storages = (tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def build(options: argparse.Namespace, bits: int | None) -> tuple[Any, int]:
    """The model as `from_pretrained` leaves it, and its bytes on disk."""
    shape = dict(zip(FIELDS, SHAPES[options.shape], strict=True))
    config = LlamaConfig(**shape, tie_word_embeddings=options.shape == "smollm2-135m", eos_token_id=None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    install_forms(model, specs_for(model, bits) if bits else {})
    model.to_empty(device=options.device).eval().tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(options.device)
    torch.manual_seed(0)
    for parameter in (parameter.detach() for parameter in model.parameters() if parameter.numel()):
        bound = parameter.shape[-1] ** -0.5
        parameter.uniform_(*((-bound, bound) if parameter.ndim == 2 else (0.5, 1)))
    for module in model.modules():
        if isinstance(module, IntegerMatrix):
            module.randomize()
    stored = held_bytes(model)
    prepare_forms(model)
    return model, stored


def measure_width(options: argparse.Namespace, dense: Any, bits: int) -> dict[str, Any]:
    (packed, stored), batches = build(options, bits), []
    for batch in options.batches:
        runs = [
            [generate(model, options, batch)[1] for model in (dense, packed)] for _ in range(options.repeats)
        ]
        rates = batch * (options.new - 1) / torch.tensor(runs).amin(0)
        batches.append({"batch": batch} | dict(zip(("dense", "packed"), rates.tolist(), strict=True)))
    sizes = {"dense_bytes": held_bytes(dense), "stored": stored, "held": held_bytes(packed)}
    return {"bits": bits, "batches": batches} | sizes


def measure(settings: dict[str, Any]) -> dict[str, Any]:
    options = argparse.Namespace(**settings | {"device": torch.device(settings["device"])})
    dense = build(options, None)[0]
    return {"widths": [measure_width(options, dense, bits) for bits in options.bits]}


def table_row(result: dict[str, Any]) -> dict[str, Any]:
    row = {
        "Bits": result["bits"],
        "On disk, × dense": result["stored"] / result["dense_bytes"],
        "In memory, × dense": result["held"] / result["dense_bytes"],
    }
    for run in result["batches"]:
        row[f"Batch {run['batch']}: dense, tokens/s"] = run["dense"]
        row[f"Batch {run['batch']}: decode, × dense"] = run["packed"] / run["dense"]
    return row


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--shape", choices=SHAPES, default="llama-7b")
    add("--bits", type=int, nargs="+", choices=range(2, 9), default=list(range(2, 9)))
    add("--batches", type=int, nargs="+", default=[1, 8])
    add("--prompt", type=int, default=1, help="tokens")
    add("--new", type=int, default=4, help="tokens")
    add("--repeats", type=int, default=2, help="timed runs, of which the fastest counts")
    add("--cpu-time", action="store_true", help="count CPU seconds, for one thread on a busy machine")


def settings_of(options: argparse.Namespace) -> dict[str, Any]:
    if options.new < 2 or min(options.prompt, options.repeats, *options.batches) < 1:
        raise SystemExit("--new must be at least 2, and every count positive")
    names = ("shape", "device", "bits", "batches", "prompt", "new", "repeats", "cpu_time")
    return {name: getattr(options, name) for name in names}


def run(bench: Any, options: argparse.Namespace) -> None:
    settings = settings_of(options)
    result = bench.call(options.shape, measure, settings=settings)
    rows = [table_row(width) for width in result["widths"]] if result else []
    bench.table("; ".join(f"{name} {settings[name]}" for name in ("shape", "prompt", "new", "device")), rows)
