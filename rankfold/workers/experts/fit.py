"""A bank in the sequential pass. The student's router chooses the experts for both streams."""

from functools import partial

import torch
from torch import Tensor

from rankfold.methods.products import linear
from rankfold.methods.stacks import pick
from rankfold.methods.team import ALONE
from rankfold.models.runtime.rankfold_experts import Experts
from rankfold.models.structure import Group, Projection
from rankfold.workers.encoding import Fitted
from rankfold.workers.experts.routed import Routed, divide, read_routing
from rankfold.workers.sequential.moments import add_moments, is_corrected, moment_shapes
from rankfold.workers.sequential.solve import encode, solve
from rankfold.workers.sequential.streams import Stream, Streams
from rankfold.workers.sequential.targets import Targets
from rankfold.workers.statistics import is_wide
from rankfold.workers.sums import Sums, stacked
from rankfold.workers.task import LayerTask
from rankfold.workers.worker import Worker


def _route(worker: Worker, streams: Streams, group: Group, weights: Tensor | None) -> Routed:
    task, mixture = streams.task, streams.task.layout.mixture_of(group)
    routed = Routed(worker, task, mixture)
    for batch in worker.batches:
        x, shares = read_routing(mixture, *streams.student.call_of(mixture.name, batch))
        routed.keep("student", batch, x)
        routed.route(batch, shares, None if weights is None else batch.part_of(weights).flatten())
        if is_corrected(group, task.recipe):
            routed.keep(
                "teacher", batch, read_routing(mixture, *streams.teacher.call_of(mixture.name, batch))[0]
            )
    return routed


def _measure(streams: Streams, routed: Routed, group: Group, experts: slice) -> list[Sums]:
    task, device, mixture = streams.task, streams.worker.device, streams.task.layout.mixture_of(group)
    columns = task.columns(group, device)
    sums = Sums(stacked(moment_shapes(group, task.recipe, columns), experts), device)

    def input_of(stream: Stream, expert: int, pairs: dict[str, Tensor]) -> Tensor:
        x = routed.at_input(pairs, stream.name)
        if group.members[0] == mixture.first:
            return x
        own, each = (
            Experts.of(stream.layer.get_submodule(mixture.name)),
            torch.full((len(x),), expert, device=device),
        )
        return own.activate(own.project(own.first, x, {expert: len(x)}, each))

    def error_of(expert: int, member: Projection, difference: Tensor) -> Tensor:
        return linear(difference, member.weight(streams.placed.tensors)[expert])

    for expert, pairs in routed.by_expert(experts):
        student = input_of(streams.student, expert, pairs)
        teacher = input_of(streams.teacher, expert, pairs) if "teacher" in pairs else None
        own, kept = sums.of(expert - experts.start), None if columns is None else columns[expert]
        add_moments(
            own, group, task.recipe, student, teacher, pairs["weights"], kept, partial(error_of, expert)
        )
    return [sums]


def _bases(worker: Worker, part: LayerTask, member: Projection) -> dict[Projection, Tensor]:
    choice = part.choices[member.name]
    if not (part.recipe.keeps_basis and choice.rank):
        return {}
    basis = worker.store.read(part.basis_key).tensors[member.name][:, : choice.rank].to(worker.device)
    # A wide matrix's basis lies on its output side, where rows may have been dropped.
    if choice.rows is not None and is_wide(member, part.recipe):
        basis = pick(basis, -1, choice.rows.to(worker.device))
    return {member: basis}


def _solve(streams: Streams, routed: Routed, group: Group, experts: slice, moments: list[Sums]) -> Fitted:
    worker, part, (member,), (sums,) = (
        streams.worker,
        streams.task.part(group, experts),
        group.members,
        moments,
    )
    divide(sums, sums.keys(), sums["weight"])
    tokens = routed.counts[experts, None] + routed.borrowed
    targets, bases = Targets(part, group, streams.source, sums, ALONE, tokens), _bases(worker, part, member)
    with worker.activity.as_one_operation():
        (solution,) = solve(targets, part.statistics(worker, group), bases, [member])
        return encode(part.encoder(worker, group), targets, solution)


def fit_bank(worker: Worker, streams: Streams, group: Group, token_weights: Tensor | None) -> Fitted:
    """In rounds: all workers measure and reduce a slice for each of them, each solves its own, and they
    share the results."""
    routed, slices = _route(worker, streams, group, token_weights), list[Fitted]()
    for own in routed.reduced(partial(_measure, streams, routed, group)):
        fit = _solve(streams, routed, group, *own) if own else Fitted()
        slices += map(Fitted.of, worker.group.exchange(fit.artifact()))
        del own
    starved = streams.task.layout.mixture_of(group).starved(routed.counts)
    return Fitted.joined(slices).noting(group.name, **starved)
