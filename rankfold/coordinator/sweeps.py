"""A forward sweep and then a backward sweep, as calibration and remapping both need."""

from collections.abc import Callable
from dataclasses import dataclass

from rankfold.cluster.pool import Handle
from rankfold.coordinator.context import Context
from rankfold.workers import sweep


@dataclass(frozen=True)
class Sweep:
    stage: str
    streams: list[sweep.Stream]  # none: the forward sweep alone is observed
    observers: dict[int, sweep.Observe]  # of the layers whose sums are wanted
    collect: Callable[[int], None]  # takes a layer's sums from the workers
    weights: Callable[[int, Handle], Handle] = lambda index, source: source


def run_sweep(context: Context, job: Sweep) -> None:
    engine, checkpoint = context.engine, context.plan.checkpoint
    pool, depth, lowest = engine.pool, checkpoint.depth, min(job.observers)
    if not job.streams:
        with engine.stage(job.stage, max(job.observers) + 1) as advance:
            context.begin()
            for index, weights in engine.walk(checkpoint, range(max(job.observers) + 1), advance):
                pool.send_all(sweep.forward, index, weights, False, job.observers.get(index))
                if index in job.observers:
                    job.collect(index)
        return

    with engine.stage(job.stage, 2 * depth - lowest) as advance:
        stride = context.begin()
        # The last segment's inputs are all kept, as they are needed first.
        segments = [range(start, min(start + stride, depth)) for start in range(lowest, depth, stride)]
        kept = {segment.start for segment in segments} | set(segments[-1])
        for index, weights in engine.walk(checkpoint, range(depth), advance):
            pool.send_all(sweep.forward, index, job.weights(index, weights), index in kept)
        seed = context.plan.job.calibration.seed
        pool.send_all(
            sweep.start_gradients,
            depth,
            pool.share(checkpoint.load(checkpoint.head()).tensors),
            job.streams,
            context.plan.recipe,
            seed,
        )

        steps = []
        for segment in reversed(segments):
            steps += [(index, False) for index in segment[:-1] if index + 1 not in kept]
            steps += [(index, True) for index in reversed(segment)]
        layers = engine.walk(checkpoint, [index for index, _ in steps], lambda unit: None)
        for (index, weights), (_, backward) in zip(layers, steps, strict=True):
            weights = job.weights(index, weights)
            if not backward:
                pool.send_all(sweep.forward, index, weights, True)
                continue
            pool.send_all(sweep.backward, index, weights, job.streams, job.observers.get(index))
            if index in job.observers:
                job.collect(index)
            advance(f"layer {index}, backward")
