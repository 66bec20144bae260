"""Prefill speed, decode speed and peak memory of a compressed model against the dense one.

Both have LLaMA-2-7B's widths and random bfloat16 weights, and go through transformers' `generate`: "stock"
with its dynamic cache, "compiled" with its static cache and `torch.compile`. The vocabulary shrinks with the
model, so that the embeddings keep the share of the work and the memory that they have at full size. The
prefill's activations do not shrink with the depth, so few layers understate the saving in peak memory.
"""

import argparse
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Cache, CompileConfig, LlamaConfig, StaticCache

from rankfold.methods.allocation import matmul_multiple
from rankfold.methods.sizes import Encoding
from rankfold.models.runtime.rankfold_forms import install_forms, prepare_forms, projection_shape
from rankfold.models.runtime.rankfold_probe import install_latent_cache

FORMS, CACHES, ENGINES = ("low-rank", "pivot"), ("ordinary", "v", "kv"), ("stock", "compiled")
GROUPS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
# (layers, prompt tokens, new tokens). On a GPU the lengths are those of the IO-SVD paper.
DEFAULTS = {"cuda": (16, 1024, 1024), "cpu": (1, 64, 16)}


@dataclass(frozen=True)
class Row:
    engine: str
    batch: int
    form: str
    cache: str
    decode_tokens_per_s: float
    prefill_tokens_per_s: float | None  # `generate` never compiles the prefill
    weight_bytes: int
    cache_bytes: int
    peak_bytes: int | None


def rank_for(m: int, n: int, form: str, keep: float) -> int:
    """Of the ranks that a job could choose, the one whose size is nearest to `keep`."""
    encoding, step = Encoding(2, pivot=form == "pivot"), matmul_multiple(m, n)
    wanted = keep * encoding.dense(m, n)
    return min(range(step, min(m, n), step), key=lambda rank: abs(encoding.factored(m, n, rank) - wanted))


def build(options: argparse.Namespace, form: str, cache: str) -> Any:
    config = LlamaConfig(
        hidden_size=options.width,
        intermediate_size=options.width * 11008 // 4096,
        num_attention_heads=options.width // 128,
        num_hidden_layers=options.layers,
        vocab_size=1000 * options.layers * options.width // 4096,
        max_position_embeddings=options.prompt + options.new,
        eos_token_id=None,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    specs = {}
    for name, module in model.model.layers.named_modules():
        if form != "dense" and (shape := projection_shape(module)):
            leaf = name.rpartition(".")[2]
            rank = rank_for(*shape, form, options.keep)
            specs[name] = {"form": form, "rank": rank, "group": GROUPS.get(leaf, leaf)}
    install_forms(model.model.layers, specs)
    # Parameters stay trainable, as after `from_pretrained`: torch multiplies by a frozen head more slowly.
    model.to_empty(device=options.device).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(options.device)
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("order"):
            tensor.copy_(torch.randperm(len(tensor)))
        elif tensor.ndim == 2:
            tensor.uniform_(-1, 1).mul_(tensor.shape[1] ** -0.5)
        else:
            tensor.fill_(1)
    prepare_forms(model)
    if cache != "ordinary":
        install_latent_cache(model, cache)
    return model


class Stopwatch:
    """A logits processor that notes when the first and the last token's logits are there."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.steps = options, 0
        self.times = [self._now()]

    def _now(self) -> float:
        if self.options.device.type == "cuda":
            torch.cuda.synchronize(self.options.device)
        return time.process_time() if self.options.cpu_time else time.perf_counter()

    def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
        self.steps += 1
        if self.steps in (1, self.options.new):
            self.times.append(self._now())
        return logits


def added_peak(device: torch.device, work: Callable[[], object]) -> int:
    """The most bytes that `work` holds in tensors at one time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def generate(
    model: Any, options: argparse.Namespace, batch: int, **settings: Any
) -> tuple[float, float, int]:
    """Seconds of prefill, seconds of decoding, and the cache's bytes."""
    for value in settings.values():
        if isinstance(value, Cache):
            value.reset()
    tokens = torch.randint(model.config.vocab_size, (batch, options.prompt), device=options.device)
    stopwatch = Stopwatch(options)
    output = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=options.new,
        do_sample=False,
        logits_processor=[stopwatch],
        return_dict_in_generate=True,
        **settings,
    )
    cache = next(value for value in output.values() if isinstance(value, Cache))
    start, first, last = stopwatch.times
    return first - start, last - first, sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def compiled_settings(model: Any, options: argparse.Namespace) -> dict[str, Any]:
    torch.compiler.reset()
    mode = "reduce-overhead" if options.device.type == "cuda" and options.backend == "inductor" else None
    config = CompileConfig(fullgraph=True, dynamic=False, backend=options.backend, mode=mode)
    config._compile_all_devices = True
    # One cache for all runs, or each would record its CUDA graph again.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {"compile_config": config, keyword: StaticCache(model.config, options.prompt + options.new)}


def costliest_operations(work: Callable[[], object]) -> str:
    with torch.profiler.profile() as profile:
        work()
    times = {
        event.key: event.self_device_time_total or event.self_cpu_time_total
        for event in profile.key_averages()
    }
    return ", ".join(f"{name} {times[name] / 1e3:.0f} ms" for name in sorted(times, key=times.get)[:-7:-1])


def measure(options: argparse.Namespace, form: str, cache: str) -> Iterator[Row]:
    model = build(options, form, cache)
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    for engine, batch in product(options.engines, options.batches):
        stock = engine == "stock"
        if (
            not stock
            and form != "dense"
            and f"{form}:{cache}" not in (options.compile or [f"{form}:{cache}"])
        ):
            continue
        print(f"{form}, {cache} cache, {engine}, batch {batch}", file=sys.stderr, flush=True)
        once = partial(
            generate, model, options, batch, **({} if stock else compiled_settings(model, options))
        )
        # The first run warms up, so it may as well bear the profiler or the compiler.
        peak = None
        if stock:
            peak = weights + added_peak(options.device, once)
        else:
            once()
        prefill, decode, cached = map(min, zip(*(once() for _ in range(options.repeats)), strict=True))
        if options.profile:
            print(costliest_operations(once), file=sys.stderr)
        prefill_rate = batch * options.prompt / prefill if stock else None
        yield Row(
            engine,
            batch,
            form,
            cache,
            batch * (options.new - 1) / decode,
            prefill_rate,
            weights,
            cached,
            peak,
        )


def measure_model(settings: dict[str, Any], form: str, cache: str) -> dict[str, Any]:
    options = argparse.Namespace(**settings | {"device": torch.device(settings["device"])})
    return {"rows": [asdict(row) for row in measure(options, form, cache)]}


def table(rows: list[Row]) -> list[dict[str, Any]]:
    dense = {(row.engine, row.batch): row for row in rows if row.form == "dense"}
    columns = {
        "Prefill, tokens/s": ("prefill_tokens_per_s", 1),
        "Decode, tokens/s": ("decode_tokens_per_s", 1),
        "Weights, MB": ("weight_bytes", 1e6),
        "Cache, MB": ("cache_bytes", 1e6),
        "Peak, MB": ("peak_bytes", 1e6),
    }
    lines = []
    for row in sorted(rows, key=lambda row: (ENGINES.index(row.engine), row.batch)):
        cells = {"Engine": row.engine, "Batch": row.batch, "Form": row.form, "Cache": row.cache}
        reference = None if row.form == "dense" else dense.get((row.engine, row.batch))
        for title, (name, unit) in columns.items():
            if (value := getattr(row, name)) is not None:
                ratio = f" ({value / getattr(reference, name):.2f}×)" if reference else ""
                cells[title] = f"{value / unit:,.1f}{ratio}"
        lines.append(cells)
    return lines


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--layers", type=int, help="default: 16 on a GPU, 1 on a CPU")
    add("--prompt", type=int, help="tokens; default: 1024 on a GPU, 64 on a CPU")
    add("--new", type=int, help="tokens; default: 1024 on a GPU, 16 on a CPU")
    add("--width", type=int, default=4096, help="hidden size, a multiple of 128")
    add("--keep", type=float, default=0.4)
    add("--batches", type=int, nargs="+", default=[1, 64])
    add("--forms", nargs="+", choices=FORMS, default=FORMS)
    add("--caches", nargs="+", choices=CACHES, default=CACHES)
    add("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    pairs = [f"{form}:{cache}" for form, cache in product(FORMS, CACHES)]
    add("--compile", nargs="+", choices=pairs, metavar="FORM:CACHE", help="compile only these, and dense")
    add("--backend", default="inductor", help="of torch.compile")
    add("--repeats", type=int, default=2, help="timed runs, of which the fastest counts")
    add("--cpu-time", action="store_true", help="count CPU seconds, for one thread on a busy machine")
    add("--profile", action="store_true", help="write each run's costliest operations to the case's log")


def settings_of(options: argparse.Namespace) -> dict[str, Any]:
    """What shapes one model's figures."""
    defaults = DEFAULTS.get(torch.device(options.device).type, DEFAULTS["cpu"])
    settings = {
        name: default if getattr(options, name) is None else getattr(options, name)
        for name, default in zip(("layers", "prompt", "new"), defaults, strict=True)
    }
    if settings["new"] < 2 or options.width % 128 or min(*settings.values(), options.repeats) < 1:
        raise SystemExit("--new must be at least 2, --width a multiple of 128, and every count positive")
    others = ("width", "keep", "device", "batches", "engines", "compile", "backend", "repeats")
    return settings | {name: getattr(options, name) for name in (*others, "cpu_time", "profile")}


def run(bench: Any, options: argparse.Namespace) -> None:
    settings, rows = settings_of(options), list[Row]()
    for form, cache in [("dense", "ordinary"), *product(options.forms, options.caches)]:
        if result := bench.call(f"{form}, {cache}", measure_model, settings=settings, form=form, cache=cache):
            rows += [Row(**row) for row in result["rows"]]
    shown = ("layers", "width", "keep", "prompt", "new", "device")
    bench.table("; ".join(f"{name} {settings[name]}" for name in shown), table(rows))
