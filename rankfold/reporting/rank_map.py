"""The matrices arranged by layer and projection. A hybrid model's layers need not have the same ones."""

import re
from dataclasses import dataclass

from rankfold.reporting.report import Matrix


@dataclass(frozen=True)
class RankMap:
    layers: dict[int, dict[str, Matrix]]
    projections: dict[str, list[Matrix]]

    @classmethod
    def of(cls, matrices: dict[str, Matrix]) -> "RankMap":
        result = cls({}, {})
        for name, matrix in matrices.items():
            _, layer, projection = re.split(r"(?:^|\.)(\d+)\.", name, maxsplit=1)
            result.layers.setdefault(int(layer), {})[projection] = matrix
            result.projections.setdefault(projection, []).append(matrix)
        return result


def share_kept(matrices: list[Matrix]) -> float:
    return sum(matrix.bytes_after for matrix in matrices) / sum(matrix.bytes_before for matrix in matrices)
