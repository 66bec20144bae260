"""Line charts as inline SVG. They hold no text of the user's: the page sets each legend in HTML."""

import io
import re
from functools import lru_cache
from typing import NamedTuple

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c564b")
_STYLES = ("solid", "dashed", "dotted")
# The page's style sheet supplies the font, and turns `_INK` into the text's colour.
_INK = "#010101"
_SETTINGS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rankfold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.15,
    "axes.formatter.useoffset": False,
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "grid.color", "xtick.color", "ytick.color"), _INK),
}
_MOST_MARKERS = 12


class Point(NamedTuple):
    x: float
    y: float
    error: float = 0  # of y


class Line(NamedTuple):
    label: str
    points: tuple[Point, ...]
    colour: str
    style: str

    @classmethod
    def numbered(cls, number: int, label: str, points: list[Point]) -> "Line":
        """Lines of the same number look alike in every chart."""
        turn, place = divmod(number, len(_COLOURS))
        return cls(label, tuple(sorted(points)), _COLOURS[place], _STYLES[turn % len(_STYLES)])


class Chart(NamedTuple):
    x_label: str
    y_label: str
    lines: tuple[Line, ...]
    y_format: str = "{x:g}"
    y_floor: float | None = 0
    logarithmic: bool = False
    whole_x: bool = False


def _compact(svg: str) -> str:
    """A `size:` budget counts the page's bytes. Ids go too, as they would repeat between charts."""
    svg = re.sub(r"(?s)^.*?(?=<svg)|<style.*?</style>|(?<=<g) id=\"[^\"]*\"| xmlns\S*=\"[^\"]*\"", "", svg)
    svg = re.sub(r"font: [^;\"]*;? ?| transform=\"rotate\(-0 [^)]*\)\"", "", svg)
    svg = re.sub(r"(?<=\d\.\d\d)\d+(?=[^<>]*>)", "", svg)
    return re.sub(r"\s+", " ", svg).replace("> <", "><").replace(_INK, "currentColor")


@lru_cache(maxsize=32)  # the pages of several budgets share their charts
def draw(chart: Chart) -> str:
    # Imported here, as it takes most of a second and a job without evaluation draws nothing.
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

    with style.context(["default", _SETTINGS]):
        figure = Figure(figsize=(4.6, 2.9))
        axes = figure.add_axes((0.17, 0.16, 0.79, 0.8))
        for line in chart.lines:
            marker = "o" if len(line.points) <= _MOST_MARKERS else ""
            x, y, _ = zip(*line.points, strict=True)
            axes.plot(x, y, color=line.colour, linestyle=line.style, marker=marker, markersize=4)
            if uncertain := [point for point in line.points if point.error]:
                x, y, errors = zip(*uncertain, strict=True)
                axes.errorbar(x, y, errors, fmt="none", color=line.colour, elinewidth=1, capsize=3)
        if chart.logarithmic:
            axes.set_yscale("log")
            axes.minorticks_off()
        else:
            axes.locator_params(axis="y", nbins=5)
            axes.set_ylim(chart.y_floor, 1.04 * axes.get_ylim()[1])
        axes.yaxis.set_major_formatter(chart.y_format)
        axes.xaxis.set_major_locator(
            ticker.MaxNLocator(6, integer=chart.whole_x, steps=[1, 2, 5, 10], min_n_ticks=1)
        )
        axes.tick_params(length=0, pad=5)
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        text = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    return _compact(text.getvalue())
