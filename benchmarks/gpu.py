"""Every figure that has a target on one H100, then every method and precision in process and on a Ray actor.

The weights are random, and only a few layers are run; see `scale`. It needs no network, and about 40 GB of
disk. --essentials keeps to what should fit into ten minutes. --toy runs the same cases on a small model, on
any device, where the figures mean nothing.
"""

from dataclasses import dataclass

import torch

from benchmarks.harness import gigabytes
from benchmarks.jobs import EVERY_VARIANT, stage_rows, usage_cells
from benchmarks.scale import at_depths, run_synthetic, slope, stage_slopes, summary
from benchmarks.synthetic import Synthetic

DEVICE_CAP, HOST_CAP = 22 * 10**9, 32 * 10**9


def further_share(results):
    further = slope(results, lambda result: result["further_seconds"])
    return further and further / slope(results)


FIGURES = {
    "seconds a layer": slope,
    "a further keep, as a share of the first": further_share,
    "statistics, GB a layer": lambda results: gigabytes(results[-1]["statistics"] / results[-1]["layers"]),
    "device peak, GB": lambda results: gigabytes(results[-1]["device_peak"]),
    "host peak, GB": lambda results: gigabytes(results[-1]["host_peak"]),
}
SECONDS, FURTHER, STATISTICS, DEVICE, HOST = FIGURES


@dataclass(frozen=True)
class Goal:
    shape: str
    variant: str
    most: dict  # of each figure
    device_cap: int | None = None
    host_cap: int | None = None
    essential: bool = False
    deep: bool = False  # with the recomputing and the moves to the host of the whole model

    @property
    def label(self):
        caps = ", device cap" * bool(self.device_cap) + ", host cap" * bool(self.host_cap)
        return f"{self.shape}, {self.variant}{caps}" + ", as if deep" * self.deep


GOALS = [
    Goal("qwen3-32b", "auto", {SECONDS: 9.5, STATISTICS: 1.5}, essential=True, deep=True),
    Goal("llama-7b", "auto", {SECONDS: 6}, essential=True),
    Goal("llama-7b", "auto+int4@0.22", {SECONDS: 7}, essential=True),
    Goal("llama-7b", "io-svd", {SECONDS: 4.9, FURTHER: 0.25}, essential=True),
    Goal("llama-7b", "svd-llm", {SECONDS: 3.2}),
    Goal("llama-7b", "ftc", {SECONDS: 16}),
    Goal("qwen3-32b", "auto+int4@0.22", {DEVICE: DEVICE_CAP / 1e9}, DEVICE_CAP),
    Goal("qwen3-32b", "auto", {DEVICE: DEVICE_CAP / 1e9, HOST: HOST_CAP / 1e9}, DEVICE_CAP, HOST_CAP),
]
# One and two segments of the stride that the whole Qwen3-32B gets on an H100.
DEEP_LAYERS = (3, 6)


def add_options(parser):
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--essentials", action="store_true")
    parser.add_argument("--layers", nargs=2, type=int, default=[2, 4], help="the two depths")


def _verdicts(goal, results):
    for name, most in goal.most.items():
        value = FIGURES[name](results) if results else None
        met = "not measured" if value is None else "yes" if value <= most else "NO"
        yield {"Job": goal.label, "Figure": name, "Measured": value, "At most": f"{most:g}", "Met": met}


def _run_goals(bench, options):
    verdicts, rows, slopes = [], [], []
    for goal in (goal for goal in GOALS if goal.essential or not options.essentials):
        shape, *sizes = ("small", 4, 32) if options.toy else (goal.shape, 256, 2048)
        results = at_depths(
            bench,
            goal.label,
            [
                Synthetic(bench.work, shape, layers, *sizes)
                for layers in (DEEP_LAYERS if goal.deep else options.layers)
            ],
            goal.variant,
            further=FURTHER in goal.most,
            device_cap=goal.device_cap if torch.cuda.is_available() else None,
            host_cap=goal.host_cap,
            stride=DEEP_LAYERS[0] if goal.deep else None,
        )
        verdicts += _verdicts(goal, results)
        rows += [summary(goal.label, goal.shape, results)] if results else []
        slopes += stage_slopes(goal.label, results)
    size = "A TOY MODEL in place of the widths named" if options.toy else "256 × 2048 tokens"
    bench.table(f"Random weights, {size}", rows)
    bench.table("Seconds in each stage", stage_rows(bench.cases))
    bench.table("Seconds in each stage, for one more layer", slopes)
    bench.table(f"Targets for one H100; {size}", verdicts)


def _run_every_variant(bench, options):
    shape, *sizes = ("small", 4, 32) if options.toy else ("qwen3-32b-quarter", 16, 512)
    subject, rows = Synthetic(bench.work, shape, 2, *sizes), []
    for variant in EVERY_VARIANT:
        for place, one_actor in (("in process", False), ("Ray actor", True)):
            if result := run_synthetic(bench, f"{variant}, {place}", subject, variant, one_actor=one_actor):
                rows.append(
                    {"Job": variant, "Worker": place, "Seconds": result["seconds"]} | usage_cells(result)
                )
    bench.table(f"Every method and precision: 2 layers of {shape}, {sizes[0]} × {sizes[1]} tokens", rows)


def run(bench, options):
    if not (options.toy or torch.cuda.is_available()):
        raise SystemExit("this machine has no GPU; --toy runs the same cases at a size that a CPU can take")
    _run_goals(bench, options)
    if not options.essentials:
        _run_every_variant(bench, options)
