"""The embedding and the head: their statistics at the two ends of the backward sweep, and their rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rankfold.config.recipe import Recipe
from rankfold.methods.costs import squared_ranges
from rankfold.methods.products import sums_of_squares
from rankfold.methods.rounding import round_groups
from rankfold.workers.encoding import integer_part
from rankfold.workers.finite import is_finite, require_all
from rankfold.workers.stages import sweep
from rankfold.workers.statistics import GradientKind, is_curvature
from rankfold.workers.sums import Sums, weighted
from rankfold.workers.table_statistics import table_metric, table_shapes
from rankfold.workers.worker import Batch, Worker

_ROWS_AT_ONCE = 4096


class HeadObserver:
    def __init__(self, worker: Worker, recipe: Recipe) -> None:
        self.recipe, self.head = recipe, worker.model.model.get_output_embeddings()
        self.sums = Sums(table_shapes(self.head.in_features), worker.device)
        self._ranges: Tensor | None = None
        self._seen: tuple[Tensor, ...] = ()

    def note(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        self._seen = args[0].detach().flatten(0, -2), output

    def watched(self) -> list[Tensor]:
        return [self._seen[1]]

    def add_gradients(self, kind: GradientKind, gradients: Sequence[Tensor]) -> None:
        if self._ranges is None:
            self._ranges = torch.cat([squared_ranges(rows) for rows in self.head.weight.split(_ROWS_AT_ONCE)])
        if is_curvature(kind, self.recipe):
            by_row, by_token = sums_of_squares(gradients[0].flatten(0, -2), 0, 1)
            self.sums.add("weight", by_token.sum())
            self.sums.add("ranges", by_row @ self._ranges)
            self.sums.add_gram("N", weighted(self._seen[0], by_token))

    def finish_batch(self, batch: Batch) -> None:
        self.sums.add("tokens", batch.tokens.numel())
        self._seen = ()


def calibrate_head(
    worker: Worker, depth: int, kinds: list[GradientKind], recipe: Recipe, seed: int, key: str
) -> None:
    """In the place of `start_gradients`."""
    observer = HeadObserver(worker, recipe)
    with observer.head.register_forward_hook(observer.note):
        sweep.start_gradients(worker, depth, kinds, recipe, seed, observer)
    worker.reduce_and_publish({key: observer.sums}, depth)


def calibrate_embedding(worker: Worker, kinds: list[GradientKind], recipe: Recipe, key: str) -> None:
    """Takes the gradients at the first layer's input back through whatever lies before that layer."""
    worker.model.load_outer(worker.reader.take())
    embedding, outputs = worker.model.model.get_input_embeddings(), []
    sums = Sums(table_shapes(embedding.embedding_dim), worker.device)

    def watch(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        outputs.append(output.detach().requires_grad_())
        return outputs[-1].clone()  # models write to it

    for batch in worker.batches:
        with embedding.register_forward_hook(watch), torch.enable_grad():
            hidden, _ = worker.model.record(input_ids=batch.tokens, use_cache=False)
        output, rows = outputs[0], embedding.weight[batch.tokens.flatten()]
        # Some embedding modules scale what they look up.
        scale = output.detach().float().norm() / rows.float().norm().clamp_min(1e-30)
        for position in (place for place, kind in enumerate(kinds) if is_curvature(kind, recipe)):
            seed = worker.cache.pop(("gradient", position, batch.sequences))
            g = torch.autograd.grad(hidden, output, seed, retain_graph=True)[0].flatten(0, -2) * scale
            g[: batch.start] = 0  # an image's features come from no row
            (by_token,) = sums_of_squares(g, 1)
            sums.add("weight", by_token.sum())
            sums.add("ranges", by_token @ squared_ranges(rows))
            sums.add_gram("N", g)
        sums.add("tokens", batch.tokens.numel())
        outputs.clear()
    worker.model.load_outer({})
    worker.reduce_and_publish({key: sums}, 0)


@dataclass(frozen=True)
class RowsTask:
    statistics_keys: tuple[str, ...]
    recipe: Recipe
    bits: int
    symmetric: bool
    key: str


def round_table_rows(worker: Worker, task: RowsTask) -> None:
    ((name, W),) = worker.reader.take().tensors.items()
    require_all([is_finite(W)], name)
    stored = [worker.store.read(key).tensors for key in task.statistics_keys]
    metric = table_metric(stored, W.shape[1], task.recipe, worker.device)
    rounded = round_groups(W, task.bits, metric, W.dtype, symmetric=task.symmetric)
    worker.publish({task.key: integer_part(rounded, task.bits).tensors})
