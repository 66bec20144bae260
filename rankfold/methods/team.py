"""Work on a matrix whose rows are independent, split over a team of workers that all hold the operands."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor


class Team(Protocol):
    id: int
    size: int

    def broadcast(self, tensor: Tensor, owner: int) -> None: ...

    def gather(self, parts: Tensor) -> None:
        """Each worker has filled its own one of `parts`, [size, ...]. Afterwards it has them all."""


class _Alone:
    id, size = 0, 1

    def broadcast(self, tensor: Tensor, owner: int) -> None:
        pass

    def gather(self, parts: Tensor) -> None:
        pass


ALONE: Team = _Alone()


def rows_of(team: Team, count: int) -> slice:
    """This worker's share of `count` rows. The shares are equal until the rows run out."""
    each = -(-count // team.size)
    return slice(min(count, each * team.id), min(count, each * (team.id + 1)))


def gather_rows(team: Team, own: Tensor, count: int) -> Tensor:
    """All `count` rows, from each worker's share."""
    if team.size == 1:
        return own
    parts = own.new_empty(team.size, -(-count // team.size), *own.shape[1:])
    parts[team.id, : len(own)] = own
    team.gather(parts)
    return parts.flatten(0, 1)[:count]


def by_rows(team: Team, function: Callable[..., Tensor], *matrices: Tensor) -> Tensor:
    """`function(*matrices)`, where each row of the result needs only that row of each matrix."""
    if team.size == 1:
        return function(*matrices)
    count = len(matrices[0])
    return gather_rows(team, function(*(matrix[rows_of(team, count)] for matrix in matrices)), count)


def agreed(team: Team, tensor: Tensor) -> Tensor:
    """The first worker's value of what all have computed, as unlike processors round differently."""
    tensor = tensor.contiguous()
    team.broadcast(tensor, 0)
    return tensor
