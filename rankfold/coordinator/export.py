"""Export: the source's untouched tensors and the fitted ones, one shard at a time."""

from functools import partial
from typing import Any

from rankfold.coordinator.allocate import Allocation
from rankfold.coordinator.context import Context
from rankfold.coordinator.keys import content_digest
from rankfold.models.checkpoint import Weights
from rankfold.models.runtime.rankfold_forms import Spec
from rankfold.models.structure import Projection
from rankfold.models.writing import ShardWriter, describing_files, to_json, total_size
from rankfold.planning.plan import Budget
from rankfold.reporting.report import Matrix, Report, Sizes
from rankfold.storage.hashing import artifact_key, file_digest
from rankfold.storage.output import Output
from rankfold.workers.encoding import Fitted


def export_key(context: Context, budget: Budget) -> str:
    digests = {name: file_digest(path) for name, path in context.plan.checkpoint.companions().items()}
    return artifact_key("export", layers=list(context.keys.final(budget).values()), companions=digests)


def is_exported(context: Context, budget: Budget) -> bool:
    return Output(budget.output).holds(export_key(context, budget), partial(content_digest, context.store))


def _describe(member: Projection, weights: Weights, notes: dict[str, Any], value_bytes: int) -> Matrix:
    own = (tensor for name, tensor in weights.tensors.items() if name.startswith(f"{member.name}."))
    bias = weights.tensors.get(f"{member.name}.bias")
    spec = weights.forms.get(member.name, {})
    return Matrix(
        shape=(member.m, member.n),
        form=spec.get("form", "dense"),
        rank=spec.get("rank"),
        bytes_before=member.m * member.n * value_bytes,
        bytes_after=sum(tensor.nbytes for tensor in own) - (0 if bias is None else bias.nbytes),
        **notes,
    )


def _pruned_entries(member: Projection, spec: Spec) -> int:
    """A sparse core is held dense in memory."""
    if "core" not in spec:
        return 0
    return member.m // spec["head_width"] * spec["head_rank"] * spec["rank"] - spec["core"]["count"]


def export(context: Context, budget: Budget, allocation: Allocation) -> None:
    plan, checkpoint, progress = context.plan, context.plan.checkpoint, context.engine.progress
    keys, value_bytes = context.keys.final(budget), plan.dtype.itemsize
    forms: dict[str, Spec] = {}
    matrices: dict[str, Matrix] = {}
    staging = Output(budget.output).staging(export_key(context, budget), plan.job.cluster.scratch)
    with progress.timed("export"), progress.bar("export", checkpoint.depth) as advance, staging as folder:
        writer = ShardWriter(folder, checkpoint)
        shards = [writer.write_outer(number) for number in range(writer.outer_count)]
        for index, source in checkpoint.layers(range(checkpoint.depth)):
            fitted = Fitted.of(context.store.read(keys[index])) if index in keys else Fitted()
            weights, prefix = source | fitted.weights, checkpoint.prefix(index)
            shards.append(writer.write_layer(index, weights.tensors))
            forms |= {prefix + name: spec for name, spec in weights.forms.items()}
            for member in (member for group in plan.targets[index] for member in group.members):
                notes = fitted.notes.get(member.name, {})
                matrices[prefix + member.name] = _describe(member, weights, notes, value_bytes)
            advance(f"layer {index}")

        pruned = sum(_pruned_entries(plan.matrices[name], spec) for name, spec in forms.items())
        report = Report(
            output=budget.output,
            job=plan.job.model_dump(mode="json"),
            commit=checkpoint.source.commit,
            recipe=plan.recipe.model_dump(),
            keep=budget.keep,
            bytes=Sizes(
                targets_before=plan.target_bytes,
                targets_budget=budget.size,
                targets_after=sum(matrix.bytes_after for matrix in matrices.values()),
                model_before=plan.model_bytes,
                model_after=total_size(shards),
                resident=total_size(shards) + pruned * value_bytes,
            ),
            predicted_kl=allocation.predicted_kl,
            guards_fired=sum(matrix.guard_retries > 0 for matrix in matrices.values()),
            matrices=matrices,
        )
        files = describing_files(checkpoint.blueprint, forms)
        writer.finish(shards, files | {"report.json": to_json(report.model_dump())})
