"""A model of `auto` on many H100s, at 256 × 2048 tokens of Qwen3-32B. docs/scaling.md explains it."""

from dataclasses import asdict, dataclass

from rankfold.planning.cost import H100, solve_flops, spectrum_flops

GPUS, GPUS_PER_NODE = (1, 8, 64), 8
# Plain PyTorch kernels on one H100, in seconds. The first three are for 16k tokens.
FORWARD, FORWARD_AND_BACKWARD, SUM_PER_VALUE = 0.0312, 0.0705, 0.0007 / 4096**2
EIGH_5120 = 0.215
MICRO_BATCHES = 256 * 2048 // 16_384
# Forward passes that the teacher and the student make between them in the sequential pass.
FIT_FORWARDS = 2.5
RATES = {
    "copy": (8.3, "between host and GPU, from pageable memory"),
    "put": (3.0, "into Ray's object store"),
    "network": (3.0, "into or out of a node"),
    "read": (3.0, "from the coordinator's disk"),
    "write": (1.15, "to the coordinator's disk, synced"),
}


@dataclass(frozen=True)
class LayerBytes:
    weights: float
    statistics: float
    largest_statistics: float  # of one group
    moments: float
    fitted: float


def add_options(parser):
    for name, (rate, meaning) in RATES.items():
        parser.add_argument(f"--{name}", type=float, default=rate, help=f"assumed GB/s {meaning}: {rate}")


def _reduce(size, gpus, rates):
    """As in `Pool.reduce`, each part goes through the host to one worker: in a node, then among nodes."""
    if gpus == 1:
        return 0.0
    nodes, leave = -(-gpus // GPUS_PER_NODE), size / rates["copy"] + size / rates["put"]
    within = leave + min(gpus, GPUS_PER_NODE) * size / rates["copy"]
    among = leave + (nodes - 1) * size / rates["network"] + nodes * size / rates["copy"]
    return within + among * (nodes > 1) + leave + size / rates["copy"]


def _reduce_in_slices(size, gpus, rates):
    """As in `Pool.reduce_in_slices`: a worker reads a slice of every part, and a solver all the sums."""
    if gpus == 1:
        return 0.0
    nodes, slices = -(-gpus // GPUS_PER_NODE), min(gpus, GPUS_PER_NODE)
    read, leave = size / rates["copy"], size / rates["copy"] + size / rates["put"]
    fetch = size / rates["network"] * (nodes - 1) / nodes
    among = fetch + read * nodes / slices + leave / slices + fetch
    return leave + read + leave / slices + among * (nodes > 1) + read


def _solving(matrices, flops):
    return sum(EIGH_5120 + flops(m, n) / H100.float64_flops for m, n in matrices)


def layer_seconds(shape, sizes, gpus, rates):
    """By cause. They add up, except that weights are read while the layer before is computed."""
    spread, other_nodes = gpus > 1, -(-gpus // GPUS_PER_NODE) - 1
    passes = [
        MICRO_BATCHES * seconds / gpus
        for seconds in (
            FORWARD,
            FORWARD_AND_BACKWARD + SUM_PER_VALUE * sizes.statistics / 4,
            FIT_FORWARDS * FORWARD + SUM_PER_VALUE * sizes.moments / 4,
        )
    ]
    reductions = [
        0,
        _reduce(sizes.largest_statistics, gpus, rates),
        _reduce_in_slices(sizes.moments, gpus, rates),
    ]
    # K and V are small, and solved beside Q. Gate and up are solved side by side where there are two GPUs.
    width, queries = shape.width, shape.heads * shape.head_width
    turns = [(queries, width), (width, queries), (shape.mlp, width), (width, shape.mlp)]
    matrices = [*turns, turns[2]]
    decompose = _solving(matrices, spectrum_flops) / min(gpus, shape.depth)
    solve = _solving(turns if spread else matrices, solve_flops)

    def handing_out(size, nodes=other_nodes):
        return spread * size / rates["put"] + nodes * size / rates["network"]

    read = sizes.weights / rates["read"]
    supply = max(read, handing_out(sizes.weights))
    busy = [passes[0], passes[1] + reductions[1], passes[2] + reductions[2] + solve]
    waiting = sum(max(0, supply - seconds) for seconds in busy)
    waiting += max(0, max(read, handing_out(sizes.weights, min(other_nodes, 1))) - decompose)
    return {
        "passes over the tokens": sum(passes),
        "decomposing": decompose,
        "solving": solve,
        "reducing statistics": reductions[1],
        "reducing moments": reductions[2],
        "supplying weights": waiting + len(passes) * sizes.weights / rates["copy"],
        "handing out fitted weights": handing_out(sizes.fitted) + spread * 2 * sizes.fitted / rates["copy"],
        "checksum and export": 2 * read + sizes.fitted / rates["read"] + sizes.fitted / rates["write"],
    }


def show(bench, shape, sizes, options):
    rates = {name: 1e9 * getattr(options, name) for name in RATES}
    copies = {name.replace("_", " "): size / 1e9 for name, size in asdict(sizes).items()}
    bench.table("GB of one copy, for one layer at full width (extrapolated)", [copies])
    columns = {}
    for gpus in GPUS:
        seconds = layer_seconds(shape, sizes, gpus, rates)
        total = sum(seconds.values())
        columns[f"{gpus} × H100"] = seconds | {
            "in all": total,
            f"minutes for {shape.depth} layers": total * shape.depth / 60,
            "largest part": max(seconds, key=seconds.get),
        }
    causes = next(iter(columns.values()))
    rows = [
        {"Seconds a layer": cause} | {name: found[cause] for name, found in columns.items()}
        for cause in causes
    ]
    assumed = ", ".join(f"{name} {rate / 1e9:g}" for name, rate in rates.items())
    bench.table(f"PROJECTION, not a measurement. GB/s assumed: {assumed}", rows)
