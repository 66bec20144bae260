"""Time and peak memory at ten times the sequences, the layers and the corpus, on a small random model."""

from dataclasses import replace

from benchmarks.jobs import VARIANT_HELP, stage_rows
from benchmarks.scale import run_synthetic
from benchmarks.synthetic import SHAPES, Synthetic

GROWN = {"sequences": "samples", "layers": "layers", "corpus": "text_tokens"}


def add_options(parser):
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="small")
    add("--jobs", nargs="+", default=["auto", "io-svd"], help=VARIANT_HELP)
    add("--layers", type=int, default=4)
    add("--samples", type=int, default=64)
    add("--length", type=int, default=256)
    add("--text-tokens", type=int, default=2_000_000, help="the corpus, at about 4 bytes a token")


def run(bench, options):
    usual = Synthetic(bench.work, options.shape, options.layers, options.samples, options.length)
    usual = replace(usual, text_tokens=options.text_tokens)
    subjects = {"usual": usual} | {
        f"10 × {name}": replace(usual, **{field: 10 * getattr(usual, field)}) for name, field in GROWN.items()
    }
    rows = []
    for variant in options.jobs:
        results = {
            size: run_synthetic(bench, f"{variant}, {size}", subject, variant)
            for size, subject in subjects.items()
        }
        base = results["usual"]
        rows += [
            {
                "Job": variant,
                "Size": size,
                "Seconds": result["seconds"],
                "Time, ×": base and result["seconds"] / base["seconds"],
                "Host, MB": result["host_peak"] / 1e6,
                "Host, ×": base and result["host_peak"] / base["host_peak"],
                "Device, MB": result["device_peak"] and result["device_peak"] / 1e6,
                "Store, MB": result["store"] / 1e6,
            }
            for size, result in results.items()
            if result
        ]
    bench.table(
        f"Random weights of width {SHAPES[usual.shape].width}. Usual: {usual.layers} layers, "
        f"{usual.samples} × {usual.length} tokens, a corpus of {usual.tokens:,} tokens",
        rows,
    )
    bench.table("Seconds in each stage", stage_rows(bench.cases))
