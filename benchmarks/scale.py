"""Jobs on random weights with the widths of a large model, and only a few of its layers.

With two depths, the time of a layer is the slope between them, which leaves out the embedding, the head and
the start. The whole model's time is extrapolated along that slope.
"""

from pydantic import ByteSize, TypeAdapter

from benchmarks.harness import gigabytes
from benchmarks.jobs import VARIANT_HELP, run_job, stage_rows, usage_cells, variant_fields
from benchmarks.synthetic import SHAPES, Synthetic


def byte_size(text):
    return int(TypeAdapter(ByteSize).validate_python(text))


def add_options(parser):
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="qwen3-32b")
    add("--layers", nargs="+", type=int, default=[2, 4], help="one depth, or two")
    add("--jobs", nargs="+", default=["auto"], help=VARIANT_HELP)
    add("--samples", type=int, default=256)
    add("--length", type=int, default=2048)
    add("--workers", type=int, default=1)
    add("--host-cap", type=byte_size, help="the job's cluster.memory, such as 32GB")
    add("--device-cap", type=byte_size, help="the job's cluster.device_memory")


def run_synthetic(bench, name, subject, variant, workers=1, host_cap=None, device_cap=None, **settings):
    cluster = {
        "workers": workers,
        "memory": host_cap,
        "device_memory": device_cap,
        "scratch": str(bench.scratch),
    }
    job = subject.job | variant_fields(variant) | {"cluster": cluster}
    return run_job(bench, name, job, subject.make, **settings)


def at_depths(bench, label, subjects, variant, **settings):
    """The results of those that finished, shallowest first."""
    results = [
        run_synthetic(bench, f"{label}, {subject.layers} layers", subject, variant, **settings)
        for subject in sorted(subjects, key=lambda subject: subject.layers)
    ]
    return list(filter(None, results))


def slope(results, measure=lambda result: result["seconds"]):
    if len({result["layers"] for result in results}) < 2:
        return None
    first, last = results[0], results[-1]
    return (measure(last) - measure(first)) / (last["layers"] - first["layers"])


def summary(label, shape, results):
    deepest, per_layer, depth = results[-1], slope(results), SHAPES[shape].depth
    whole = per_layer and (deepest["seconds"] + per_layer * (depth - deepest["layers"])) / 60
    return {
        "Job": label,
        "Layers run": " and ".join(str(result["layers"]) for result in results),
        "Seconds": " and ".join(f"{result['seconds']:.1f}" for result in results),
        "Seconds a layer (slope)": per_layer,
        "Whole model, minutes (extrapolated)": whole,
        **usage_cells(deepest),
        "Host, GB, by `plan`": gigabytes(deepest["forecast"]["host_memory"]),
        "Statistics, GB a layer": gigabytes(deepest["statistics"] / deepest["layers"]),
    }


def stage_slopes(label, results):
    stages = results[-1]["stages"] if slope(results) else ()
    slopes = {name: slope(results, lambda result, name=name: result["stages"][name]) for name in stages}
    return [{"Job": label} | slopes] if slopes else []


def run(bench, options):
    shape, sizes = options.shape, (options.samples, options.length)
    subjects = [Synthetic(bench.work, shape, layers, *sizes) for layers in options.layers]
    settings = {name: getattr(options, name) for name in ("workers", "host_cap", "device_cap")}
    rows, slopes = [], []
    for variant in options.jobs:
        if results := at_depths(bench, f"{shape}, {variant}", subjects, variant, **settings):
            rows.append(summary(variant, shape, results))
            slopes += stage_slopes(variant, results)
    caps = "".join(
        f", {name} {value / 1e9:g} GB" for name, value in settings.items() if value and "cap" in name
    )
    bench.table(f"Random weights of {shape} widths, {sizes[0]} × {sizes[1]} tokens{caps}", rows)
    bench.table("Seconds in each stage", stage_rows(bench.cases))
    bench.table("Seconds in each stage, for one more layer", slopes)
