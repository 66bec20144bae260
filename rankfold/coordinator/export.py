"""Export: the source's untouched tensors and the fitted ones, one shard at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rankfold.cluster.digests import content_digest
from rankfold.cluster.feeder import in_rounds
from rankfold.coordinator.allocate import Allocation
from rankfold.coordinator.context import Context
from rankfold.coordinator.describe import describe, describe_table, growth_in_memory
from rankfold.models.pack_quantized import quantization_config
from rankfold.models.runtime.rankfold_forms import Spec
from rankfold.models.runtime.rankfold_matrices import integer_bits
from rankfold.models.runtime.rankfold_model import modelling_files
from rankfold.models.writing import ShardWriter, describing_files, to_json, total_size
from rankfold.planning.plan import Budget
from rankfold.planning.serving import runs_in_vllm
from rankfold.reporting.documents import read_report
from rankfold.reporting.report import Matrix, Report, Sizes
from rankfold.storage.disk import naming_full_disk
from rankfold.storage.hashing import artifact_key, file_digest
from rankfold.storage.locations import is_remote
from rankfold.storage.output import DOCUMENTS, REPORT, Output
from rankfold.workers.shards import Written
from rankfold.workers.stages import export as stage
from rankfold.workers.stages.export import RoundedTable


def export_key(context: Context, budget: Budget) -> str:
    digests = {name: file_digest(path) for name, path in context.plan.checkpoint.companions().items()}
    carried = {"carried": sorted(names)} if (names := context.plan.checkpoint.carried) else {}
    return artifact_key(
        "export", layers=list(context.keys.final(budget).values()), companions=digests, **carried
    )


def is_exported(context: Context, budget: Budget) -> bool:
    return Output(budget.output).holds(export_key(context, budget))


def _runtime_files(output: Output) -> dict[str, bytes]:
    description = json.loads(output.folder.read("config.json")).get("rankfold")
    return modelling_files(description["classes"]) if description else {}


def refresh_runtime(budget: Budget) -> None:
    """Gives a finished output this release's modelling files, which may hold fixes."""
    output = Output(budget.output)
    output.update(_runtime_files(output))


def finished_budget(context: Context, budget: Budget) -> Budget:
    """`budget`, or the one that an earlier release derived from the same `size`, if its result still fits.

    The modelling files count toward `size`, so a fix to them moves the targets' budget by a few bytes. That
    is no reason to fit the model again.
    """
    output = Output(budget.output, budget.limit)
    if output.limit is None or not output.folder.exists(REPORT):
        return budget
    report = read_report(output)
    earlier = Budget(budget.output, report.keep, report.bytes.targets_budget, budget.limit)
    if (report.size or report.job["size"]) != output.limit or not is_exported(context, earlier):
        return budget
    files = _runtime_files(output)
    return earlier if sum(map(len, files.values())) <= output.room_for(*files, *DOCUMENTS) else budget


@dataclass(frozen=True)
class Staging:
    folder: Path
    digests: dict[str, str]  # of the shards in it


@contextmanager
def staged(context: Context, budget: Budget) -> Iterator[Staging]:
    """A folder that is published as the output when the block ends."""
    digests: dict[str, str] = {}
    output, progress = Output(budget.output, budget.limit), context.engine.progress
    with progress.timed("export"):
        with output.staging(export_key(context, budget), context.plan.job.cluster.scratch, digests) as folder:
            yield Staging(folder, digests)
        if not is_remote(budget.output):
            for name, digest in digests.items():  # so that nothing reads the shards again to key them
                content_digest(context.store, Path(output.folder.location, name), digest)


def _write_shards(
    context: Context, keys: dict[int, str], tables: list[RoundedTable], folder: Path
) -> list[Written]:
    """All the shards, in order. Those that the workers did not write while they fitted are dealt out to the
    ones that see both the source and the folder. If none does, the coordinator writes them."""
    engine, checkpoint, pool = context.engine, context.plan.checkpoint, context.engine.pool
    engine.feeder.open(checkpoint)
    stock = context.plan.job.is_stock
    written = [shard for own in pool.run(stage.written_so_far) for shard in own]
    layers = sorted(set(range(checkpoint.depth)) - {shard.layer for shard in written})
    tasks = [
        *((number, tables) for number in range(ShardWriter(folder, checkpoint).outer_count)),
        *((index, keys.get(index)) for index in layers),
    ]
    writers = [worker for worker, able in enumerate(pool.run(stage.can_write, checkpoint.id, folder)) if able]
    with engine.stage("export", len(tasks)) as advance:
        for own in in_rounds(tasks, writers or [0]):
            if writers:
                done = pool.run_each(
                    stage.export_shard, {w: (checkpoint.id, folder, stock, t) for w, t in own.items()}
                )
            else:
                done = [stage.write_shard(context.store, checkpoint, folder, stock, own[0])]
            for shard in done:
                written.append(shard)
                advance(shard.shard.file)
    return sorted(written, key=lambda shard: shard.shard.file)


def _describing_files(context: Context, forms: dict[str, Spec]) -> dict[str, bytes]:
    checkpoint = context.plan.checkpoint
    if not (context.plan.job.is_stock and forms):
        return describing_files(checkpoint.blueprint, forms)
    widths = {name: integer_bits(spec["matrix"]) or 0 for name, spec in forms.items()}
    quantization = {"quantization_config": quantization_config(checkpoint, widths)}
    return {"config.json": to_json(checkpoint.blueprint.config | quantization)}


def export(context: Context, budget: Budget, allocation: Allocation, staging: Staging) -> None:
    plan, checkpoint, value_bytes = context.plan, context.plan.checkpoint, context.plan.dtype.itemsize
    tables = [
        RoundedTable(table, bits, tuple(context.keys.table_rows(table, bits).values()))
        for table in plan.tables
        if (bits := allocation.choices[table.name].bits)
    ]
    written = _write_shards(context, context.keys.final(budget), tables, staging.folder)
    staging.digests.update((one.shard.file, one.digest) for one in written)
    forms: dict[str, Spec] = {}
    matrices: dict[str, Matrix] = {}
    for layer in written:
        if layer.layer is None:
            forms |= layer.fitted.weights.forms
        else:
            for member in (member for group in plan.targets[layer.layer] for member in group.members):
                name = checkpoint.prefix(layer.layer) + member.name
                matrices[name] = describe(name, member, allocation.choices[name], layer, value_bytes)
                if plan.job.is_stock:  # its shards have the hub's names, which may be others
                    matrices[name].bytes_after = allocation.choices[name].size
                if spec := layer.fitted.weights.forms.get(member.name):
                    forms[name] = spec
    for table in plan.tables:
        matrices[table.name] = describe_table(table, allocation.choices[table.name], value_bytes)

    shards = [one.shard for one in written]
    growth = sum(
        growth_in_memory(matrix, forms.get(name, {}), plan.dtype) for name, matrix in matrices.items()
    )
    report = Report(
        output=budget.output,
        job=plan.job.model_dump(mode="json"),
        commit=checkpoint.source.commit,
        runs_in_vllm=runs_in_vllm(plan),
        recipe=plan.recipe.model_dump(),
        keep=budget.keep,
        size=budget.limit,
        bytes=Sizes(
            targets_before=plan.keep_base,
            targets_budget=budget.size,
            targets_after=sum(matrix.bytes_after for matrix in matrices.values()),
            model_before=plan.model_bytes - plan.copied_bytes,
            quantised_source=checkpoint.quantised_bytes or None,
            model_after=total_size(shards),
            resident=total_size(shards) - plan.carried_bytes + (0 if plan.job.is_stock else growth),
        ),
        predicted_kl=allocation.predicted_kl,
        guards_fired=sum(matrix.guard_retries > 0 for matrix in matrices.values()),
        matrices=matrices,
    )
    files = _describing_files(context, forms) | {REPORT: to_json(report.model_dump())}
    with naming_full_disk(staging.folder):
        ShardWriter(staging.folder, checkpoint).finish(shards, files)
