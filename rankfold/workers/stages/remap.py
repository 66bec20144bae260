"""Loss-aware remapping: what rounding each factor row to int8 would cost, and the rounding itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from rankfold.methods.int8 import rounding_error
from rankfold.models.checkpoint import Tensors, Weights
from rankfold.models.structure import Projection
from rankfold.workers.encoding import Fitted
from rankfold.workers.publishing import load_fitted, publish_layer
from rankfold.workers.stages import sweep
from rankfold.workers.statistics import GradientKind
from rankfold.workers.sums import Shapes, Sums
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Batch, Worker


@dataclass(frozen=True)
class FactorRows:
    """A stored tensor whose rows compete for int8: output channels of A or W, or input channels of D."""

    tensor: str
    axis: int
    count: int
    width: int
    experts: int  # of a bank, each with such rows

    def by_row(self, values: Tensor) -> Tensor:
        return values.mT if self.axis else values


def factor_rows(member: Projection, rank: int | None) -> list[FactorRows]:
    if rank is None:
        return [FactorRows(member.key, int(member.transposed), member.m, member.n, member.experts)]
    return [
        FactorRows(f"{member.name}.left.values", 0, member.m, rank, member.experts),
        FactorRows(f"{member.name}.right.values", 1, member.n, rank, member.experts),
    ]


def row_shapes(candidates: Sequence[FactorRows]) -> Shapes:
    return {rows.tensor: (rows.experts, rows.count) if rows.experts else (rows.count,) for rows in candidates}


class RowObserver:
    """Sums ⟨γ, Q8(r) − r⟩ for every row r (IO-SVD, equation 66), so no gradient matrix leaves the worker."""

    def __init__(self, worker: Worker, task: LayerTask, layer: nn.Module, stored: Weights) -> None:
        members = [member for group in task.groups for member in group.members]
        self.rows = [
            rows for member in members for rows in factor_rows(member, task.choices[member.name].rank)
        ]
        self.parameters = [layer.get_parameter(rows.tensor).requires_grad_() for rows in self.rows]
        # A GPU holds float16 weights in bfloat16, which moves them by a good part of an int8 step.
        self.errors = [
            rounding_error(rows.by_row(stored.tensors[rows.tensor]), task.dtype) for rows in self.rows
        ]
        self.sums = Sums(row_shapes(self.rows), worker.device)

    def watched(self) -> Sequence[Tensor]:
        return self.parameters

    def add_gradients(self, kind: GradientKind, gradients: Sequence[Tensor]) -> None:
        for rows, gradient, error in zip(self.rows, gradients, self.errors, strict=True):
            self.sums.add(rows.tensor, (rows.by_row(gradient) * error).sum(-1))

    def finish_batch(self, batch: Batch) -> None:
        pass


def score_rows(worker: Worker, task: LayerTask, truncated_key: str, key: str) -> None:
    """Part of a backward sweep of the loss through the truncated model."""
    weights = sweep.take_weights(worker, task.index, truncated_key)
    layer = worker.layer(task.index, weights)
    observer = RowObserver(worker, task, layer, weights)
    sweep.backward(worker, task.index, layer, ["label"], observer)
    worker.reduce_and_publish({key: observer.sums}, task.index)


def round_rows(worker: Worker, task: LayerTask, truncated_key: str, chosen: Tensors, key: str) -> None:
    """Each worker takes whole layers."""
    truncated = load_fitted(worker, truncated_key)
    tensors, fitted = (worker.reader.take() | truncated.weights).tensors, Fitted(notes=truncated.notes)
    chosen = {name: mask.to(worker.device) for name, mask in chosen.items()}
    for group in task.groups:
        encoder = task.encoder(worker, group)
        for member in group.members:
            rank = task.choices[member.name].rank
            candidates = factor_rows(member, rank)
            if rank is not None:
                left, right = (
                    encoder.mixed_part(tensors[r.tensor], r.axis, chosen[r.tensor]) for r in candidates
                )
                fitted |= encoder.low_rank(member, left, right, rank)
            elif (rows := chosen[candidates[0].tensor]).any():
                part = encoder.mixed_part(member.weight(tensors), 0, rows)
                fitted |= encoder.form(member, {"form": "dense"}, {"matrix": part})
            else:
                fitted |= encoder.dense(member, member.weight(tensors), changed=True)
    publish_layer(worker, task, key, fitted)
