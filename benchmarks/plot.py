"""Draws perplexity against bytes from the rows that `quality` has measured."""

import json
from itertools import groupby
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullFormatter, ScalarFormatter

from benchmarks.quality import SMOL

MARKERS = {"source": "o", "remap": "D", "int8": "s", "int4": "^"}


def add_options(parser):
    parser.add_argument("--to", type=Path, default=Path("docs/quality.png"))


def run(bench, options):
    cases = json.loads((bench.work / "quality.json").read_text())["cases"]
    rows = [row for row in cases.values() if row["report"]["job"]["model"] == SMOL]
    figure, panels = plt.subplots(1, 2, figsize=(12, 5), layout="constrained")
    for panel, (corpus, dense) in zip(panels, rows[0]["report"]["perplexity"].items(), strict=True):
        panel.set_prop_cycle(color=[*plt.cm.tab20.colors[::2], *plt.cm.tab20.colors[1::2]])
        for name, series in groupby(rows, lambda row: row["series"]):
            reports = [row["report"] for row in series]
            sizes = [report["bytes"]["model_after"] / 1e6 for report in reports]
            scores = [report["perplexity"][corpus]["compressed"] for report in reports]
            panel.plot(
                sizes,
                scores,
                marker=MARKERS[reports[0]["job"]["precision"]],
                label=name + " (off the scale)" * (min(scores) > 25 * dense["dense"]),
            )
        panel.axhline(dense["dense"], color="black", linestyle=":", linewidth=1)
        panel.plot(rows[0]["report"]["bytes"]["model_before"] / 1e6, dense["dense"], "k*", label="dense")
        panel.set(title=Path(corpus).name, xlabel="whole model, MB", ylabel="perplexity", yscale="log")
        panel.set_ylim(0.9 * dense["dense"], 25 * dense["dense"])
        panel.set_yticks([tick for tick in (20, 30, 50, 100, 200, 400) if tick > panel.get_ylim()[0]])
        panel.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        panel.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(options.to, dpi=100)
