from chaos import Chaos
from processes import is_alive, wait_until_gone


def test_killing_a_worker_and_the_coordinator_changes_no_byte(tmp_path):
    chaos = Chaos(tmp_path, seed=3, layers=6)
    chaos.trial("sequential", "broken", ["worker", "coordinator"])
    assert [victim for _, victim, _ in chaos.kills] == ["worker", "coordinator"]
    # Ray's agents take a minute to notice, which only the chaos command waits for.
    agents = [orphan for orphan in chaos.orphans if orphan.pid not in chaos.orphaned_workers]
    wait_until_gone([orphan for orphan in chaos.orphans if orphan not in agents])
    assert len(chaos.orphans) - len(agents) == 2
    for agent in filter(is_alive, agents):
        agent.kill()
