"""A forward sweep and then a backward sweep, as calibration and remapping both need."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

from rankfold.cluster.pool import Step
from rankfold.coordinator.context import Context
from rankfold.workers.stages.sweep import backward_layer, forward_layer, start_gradients
from rankfold.workers.stages.tables import calibrate_embedding, calibrate_head
from rankfold.workers.statistics import GradientKind


def run_sweep(
    context: Context,
    stage: str,
    kinds: list[GradientKind],
    measuring: Collection[int],
    step: Callable[[int], Step],
    fitted: Mapping[int, str] = {},
    tables: Mapping[str, Callable[[], str]] = {},
) -> None:
    """`measuring` has the layers whose sums are wanted. Their `step` replaces the backward step,
    or the forward step if no `kinds` of gradient are wanted. `fitted` has keys of layers to use in place of
    the source's. `tables` gives the key of the "embedding" and of the "head", where their sums are wanted."""
    plan, engine, pool = context.plan, context.engine, context.engine.pool
    depth = plan.checkpoint.depth
    lowest = 0 if "embedding" in tables else min(measuring, default=depth - 1)
    if not kinds:
        with engine.stage(stage, max(measuring) + 1) as advance:
            context.begin()
            for index in context.walk(range(max(measuring) + 1)):
                pool.run(step(index)) if index in measuring else pool.run(forward_layer, index, False)
                advance(f"layer {index}")
        return

    with engine.stage(stage, 2 * depth - lowest) as advance:
        # Only each segment's first input is kept, and the others are computed again on the way back. The last
        # segment's are all kept, as they are needed first.
        stride = context.begin()
        segments = [range(start, min(start + stride, depth)) for start in range(lowest, depth, stride)]
        kept = {segment.start for segment in segments} | set(segments[-1])
        for index in context.walk(range(depth)):
            pool.run(forward_layer, index, index in kept, fitted.get(index))
            advance(f"layer {index}")

        engine.feeder.request(plan.checkpoint.head())
        at_head = partial(calibrate_head, key=tables["head"]()) if "head" in tables else start_gradients
        pool.run(at_head, depth, kinds, plan.recipe, plan.job.calibration.seed)

        steps = []
        for segment in reversed(segments):
            steps += [(index, False) for index in segment[:-1] if index + 1 not in kept]
            steps += [(index, True) for index in reversed(segment)]
        for index, (_, backward) in zip(context.walk([index for index, _ in steps]), steps, strict=True):
            if not backward:
                pool.run(forward_layer, index, True, fitted.get(index))
                continue
            if index in measuring:
                pool.run(step(index))
            else:
                pool.run(backward_layer, index, kinds, fitted.get(index))
            advance(f"layer {index}, backward")
        if "embedding" in tables:
            engine.feeder.request(plan.checkpoint.stem())
            pool.run(calibrate_embedding, kinds, plan.recipe, tables["embedding"]())
