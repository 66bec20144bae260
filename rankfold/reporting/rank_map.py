"""What each matrix kept, by layer and projection. A hybrid model's layers need not have the same ones."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankfold.reporting.report import Matrix

_IN_A_LAYER = re.compile(r"(?:^|\.)(\d+)\.(.+)")
_FULL_COLOUR_BITS = 8


class Cell(NamedTuple):
    text: str
    shade: float  # from 0 to 1
    title: str = ""


class Panel(NamedTuple):
    """One measure of the map: a cell for each layer and column that has one."""

    title: str
    columns: list[str]
    cells: dict[tuple[int, str], Cell]


def _share_kept(matrices: Sequence[Matrix]) -> float:
    return sum(matrix.bytes_after for matrix in matrices) / sum(matrix.bytes_before for matrix in matrices)


def _bits(matrix: Matrix) -> int:
    return matrix.bits or 8 * matrix.bytes_before // (
        (matrix.experts or 1) * matrix.shape[0] * matrix.shape[1]
    )


def _stored_values(matrix: Matrix) -> int:
    m, n = matrix.kept_shape or matrix.shape
    return (matrix.experts or 1) * (matrix.rank * (m + n) if matrix.rank else m * n)


def _full_rank(matrix: Matrix) -> int:
    return min(matrix.kept_shape or matrix.shape)


def _span(values: Sequence[int]) -> str:
    return f"{min(values)}–{max(values)}" if len(set(values)) > 1 else str(values[0])


def _bits_text(matrices: Sequence[Matrix]) -> str:
    """The mean is over the values that are stored."""
    widths = [_bits(matrix) for matrix in matrices]
    mean = sum(_bits(m) * _stored_values(m) for m in matrices) / sum(map(_stored_values, matrices))
    return _span(widths) + (f", mean {mean:.1f}" if len(set(widths)) > 1 else "")


def _ranks_text(matrices: Sequence[Matrix]) -> str:
    if not any(matrix.rank for matrix in matrices):
        return "full"
    ranks = [matrix.rank or _full_rank(matrix) for matrix in matrices]
    return f"{_span(ranks)} of {_span([min(matrix.shape) for matrix in matrices])}"


def _channels_text(matrices: Sequence[Matrix]) -> str:
    if not (pairs := [matrix.channels for matrix in matrices if matrix.channels]):
        return ""
    kept, full = zip(*pairs, strict=True)
    whole = full if len(pairs) < len(matrices) else ()  # the MLPs that kept all
    return f"{_span(kept + whole)} of {_span(full)}"


def _bytes_cell(matrix: Matrix) -> Cell:
    share, (m, n) = _share_kept([matrix]), matrix.kept_shape or matrix.shape
    return Cell(f"{100 * share:.0f}", share, f"{matrix.form}, {m}×{n}")


def _bits_cell(matrix: Matrix) -> Cell:
    return Cell(str(_bits(matrix)), min(1, _bits(matrix) / _FULL_COLOUR_BITS))


def _rank_cell(matrix: Matrix) -> Cell:
    return (
        Cell(str(matrix.rank), min(1, matrix.rank / _full_rank(matrix))) if matrix.rank else Cell("full", 1)
    )


@dataclass(frozen=True)
class RankMap:
    placed: dict[tuple[int, str], Matrix]  # by layer and projection
    outside: dict[str, Matrix]  # the embedding and the head, by role

    @classmethod
    def of(cls, matrices: dict[str, Matrix]) -> "RankMap":
        result = cls({}, {})
        for name, matrix in matrices.items():
            if not matrix.role and (found := _IN_A_LAYER.search(name)):
                result.placed[int(found[1]), found[2]] = matrix
            else:
                role = matrix.role or name
                result.outside[name if role in result.outside else role] = matrix
        return result

    @property
    def layers(self) -> list[int]:
        return sorted({layer for layer, _ in self.placed})

    def summary(self) -> list[list[str]]:
        """A header, then a row for each projection and each table."""
        kinds: dict[str, list[Matrix]] = {}
        for (_, projection), matrix in self.placed.items():
            kinds.setdefault(projection, []).append(matrix)
        kinds |= {name: [matrix] for name, matrix in self.outside.items()}
        matrices = [*self.placed.values(), *self.outside.values()]
        columns: dict[str, Callable[[Sequence[Matrix]], str]] = {
            "bytes": lambda own: f"{_share_kept(own):.0%}"
        }
        # An earlier release's report gives no widths, even where it rounded.
        if any(matrix.bits for matrix in matrices):
            columns["bits"] = _bits_text
        columns["rank"] = _ranks_text
        if any(matrix.channels for matrix in matrices):
            columns["channels"] = _channels_text
        rows = [[name, *(text(own) for text in columns.values())] for name, own in kinds.items()]
        return [["matrix", *columns], *rows]

    def panels(self) -> list[Panel]:
        """A measure that no layer lost anything by is left out."""
        matrices, projections = self.placed.values(), list(dict.fromkeys(name for _, name in self.placed))
        measures = [
            ("bytes kept, %", _bytes_cell, bool(matrices)),
            ("bits", _bits_cell, any(matrix.bits for matrix in matrices)),
            ("rank", _rank_cell, any(matrix.rank for matrix in matrices)),
        ]
        panels = [
            Panel(title, projections, {place: cell(matrix) for place, matrix in self.placed.items()})
            for title, cell, shown in measures
            if shown
        ]
        return panels + [self._channels()] * any(matrix.channels for matrix in matrices)

    def _channels(self) -> Panel:
        """A column for each MLP of a layer, which is named by the module that holds its projections."""
        cells: dict[tuple[int, str], Cell] = {}
        columns: dict[str, None] = {}
        for (layer, projection), matrix in self.placed.items():
            mlp = projection.rpartition(".")[0] or "mlp"
            cells.setdefault((layer, mlp), Cell("all", 1))
            if matrix.channels:
                kept, full = matrix.channels
                cells[layer, mlp], columns[mlp] = Cell(str(kept), kept / full), None
        return Panel("channels", list(columns), cells)
