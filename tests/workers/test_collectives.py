"""What three workers do together, at shapes that tiny models do not reach."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from support.forked import ForkedPool
from support.whole_model import distance

from rankfold.methods import tucker
from rankfold.methods.metric import Damping, Gram, Metric
from rankfold.methods.team import ALONE
from rankfold.storage.store import Artifact
from rankfold.workers.experts.routed import Routed
from rankfold.workers.sums import Sums
from rankfold.workers.worker import Worker


@pytest.fixture(scope="module")
def pool():
    pool = ForkedPool(lambda device: Worker(device, None, None), "aab")
    pool.start()
    yield pool
    pool.close()


def test_artifacts_of_any_shapes_reach_every_worker(pool):
    def gather(worker):
        own = worker.group.id
        tensors = {f"t{own}": torch.full((own, 3), own, dtype=[torch.bool, torch.int16, torch.bfloat16][own])}
        return worker.group.exchange(Artifact(tensors, {"é": "x" * own}))

    for artifacts in pool.run(gather):
        assert [artifact.facts for artifact in artifacts] == [{"é": ""}, {"é": "x"}, {"é": "xx"}]
        found = [one.tensors[f"t{n}"].tolist() for n, one in enumerate(artifacts)]
        assert found == [[], [[1] * 3], [[2] * 3] * 2]


@pytest.mark.parametrize(("width", "weakest_first"), [(513, False), (700, True)])
def test_a_team_factorises_a_matrix_of_several_panels(pool, width, weakest_first):
    x = torch.randn(width, width, dtype=torch.float64, generator=torch.Generator().manual_seed(width))
    R = x.T @ x

    def factorise(worker):
        return Metric.of(Gram.dense(R), Damping(0.01), worker.group, weakest_first)

    damped = R + 0.01 * R.diagonal().mean() * torch.eye(width, dtype=R.dtype)
    for metric in pool.run(factorise):
        assert len(metric.panels) == 3
        torch.testing.assert_close(metric.solve(x[:4] @ damped), x[:4])


@pytest.mark.parametrize("pattern", ["sparse", "2:4"])
def test_a_team_of_unlike_processors_fits_a_tucker_tensor_as_one_worker_does(pool, pattern):
    noise = torch.randn(12, 32, 256, generator=torch.Generator().manual_seed(0))
    tensor, eigh = noise * torch.arange(1, 257) ** -1.5, torch.linalg.eigh
    shapes = tucker.TuckerBudget(120_000, 2, pattern).candidates(tensor.shape)

    def other_eigh(matrix):
        """Differs in its rounding and its signs."""
        values, vectors = eigh(matrix.flip(0, 1))
        return torch.return_types.linalg_eigh((values, -vectors.flip(0)))

    def error_on(team):
        with patch("torch.linalg.eigh", other_eigh if team.id == 1 else eigh):
            full = tucker.hosvd(tensor)
            shape = tucker.choose_shape(full, shapes, pattern, 0.5, team)
            *_, fit = tucker.stages(tensor, tucker.corner(full, shape), shape.K, pattern, 0.3, 2, team)
        return distance(fit.dense(), tensor)

    assert pool.run(lambda worker: error_on(worker.group)) == pytest.approx([error_on(ALONE)] * 3, rel=0.02)


@pytest.mark.parametrize("at_once", [1, 2, 7])
def test_each_slice_of_a_bank_is_summed_at_one_worker(pool, at_once):
    slices = [slice(start, start + 1) for start in range(7)]
    mixture = SimpleNamespace(experts=7, width=1, slices=slices, slices_at_once=at_once)
    task = SimpleNamespace(tokens=1, samples=1, seed=0, recipe=SimpleNamespace(borrowed_per_width=0))

    def reduce(worker):
        def measure(experts):
            sums = Sums({"R": (1,)}, worker.device)
            sums.add("R", experts.start * 10**worker.group.id)
            return [sums]

        worker.shape, worker.batches = (1, 1), []
        rounds = Routed(worker, task, mixture).reduced(measure)
        return [own and (own[0].start, float(own[1][0].flat)) for own in rounds]

    assert pool.run(reduce) == [
        [(0, 0), (3, 333), (6, 666)],
        [(1, 111), (4, 444), None],
        [(2, 222), (5, 555), None],
    ]
