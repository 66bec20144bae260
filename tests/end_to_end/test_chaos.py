from chaos import Chaos
from support.processes import wait_until_gone


def test_killing_a_worker_and_the_coordinator_changes_no_byte(tmp_path):
    chaos = Chaos(tmp_path, seed=3, layers=6)
    chaos.trial("sequential", "broken", ["worker", "coordinator"])
    assert [victim for _, victim, _ in chaos.kills] == ["worker", "coordinator"]
    wait_until_gone(chaos.orphans)
