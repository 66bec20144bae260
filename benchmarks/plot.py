"""Draws perplexity against bytes from the first table of docs/benchmarks.md."""

import re
from itertools import groupby
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullFormatter, ScalarFormatter

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
ROW = re.compile(r"(?m)^\| ([^|]+) \|[^|]*\| ([\d.]+) \| ([\d.]+) / ([\d.]+) \|")
TEXTS = ("WikiText-2", "web text")
MARKERS = {"dense": "*", "llama.cpp": "X", "size": "P", "remap": "D", "int8": "s", "int4": "^"}
HIGHEST = 12  # times the dense model's perplexity


def add_options(parser):
    parser.add_argument("--to", type=Path, default=PAGE.with_name("quality.png"))


def read_series():
    """Each job's points: MB of tensors, and the perplexity on each text."""
    table = next(block for block in PAGE.read_text().split("\n\n") if ROW.search(block))
    rows = [(re.sub(r"[`*†]", "", job).strip(), *map(float, cells)) for job, *cells in ROW.findall(table)]
    return {job: [row[1:] for row in own] for job, own in groupby(rows, lambda row: row[0])}


def run(bench, options):
    series = read_series()
    figure, panels = plt.subplots(1, 2, figsize=(12, 5), layout="constrained")
    for column, (panel, text) in enumerate(zip(panels, TEXTS, strict=True), 1):
        dense = series["dense"][0][column]
        panel.set_prop_cycle(color=[*plt.cm.tab20.colors[::2], *plt.cm.tab20.colors[1::2]])
        for job, points in series.items():
            marker = next((marker for word, marker in MARKERS.items() if word in job), "o")
            panel.plot(
                [point[0] for point in points], [point[column] for point in points], marker=marker, label=job
            )
        panel.axhline(dense, color="black", linestyle=":", linewidth=1)
        panel.set(title=text, xlabel="whole model, MB", ylabel="perplexity", yscale="log")
        panel.set_ylim(0.95 * dense, HIGHEST * dense)
        panel.set_yticks([tick for tick in (20, 25, 30, 40, 50, 100, 200) if tick > 0.95 * dense])
        panel.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        panel.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(options.to, dpi=100)
