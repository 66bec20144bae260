from chaos import Chaos
from support.processes import wait_until_gone


def test_killing_a_worker_and_the_coordinator_changes_no_byte(tmp_path, monkeypatch):
    # The context has no room for the report's samples, which take long on Ray.
    monkeypatch.setattr("rankfold.coordinator.evaluate._FEWEST_SAMPLE_TOKENS", 32)
    chaos = Chaos(tmp_path, seed=3, num_hidden_layers=6, max_position_embeddings=32)
    chaos.trial("sequential", "broken", ["worker", "coordinator"])
    assert [victim for _, victim, _ in chaos.kills] == ["worker", "coordinator"]
    wait_until_gone(chaos.orphans)
