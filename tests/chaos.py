"""Kills the coordinator or a worker at seeded random moments, and checks that nothing is lost.

    python tests/chaos.py --kills 50 --seed 0

Jobs of each kind of pass run on two Ray workers. Each must end with the same bytes as an unbroken run, and no
artifact that was published may be written again.
"""

import argparse
import itertools
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from support.forked import forked
from support.processes import Command, is_alive, markers, wait_for, wait_until_gone
from support.tiny import save_model, shard_bytes, write_corpus, write_job
from support.tiny_experts import save_mixture

import rankfold
from rankfold.reporting.position import Position

KINDS = {
    "sequential": {"method": "auto"},
    "sweeps": {"method": "io-svd"},
    "remap": {"method": "io-svd", "precision": "remap"},
    "experts": {"method": "auto"},
}


class Chaos:
    def __init__(self, folder, seed, **config):
        self.folder, self.random = Path(folder), random.Random(seed)
        self.dense = save_model(self.folder / "dense", **config)
        self.mixture = save_mixture(self.folder / "mixture", "qwen3_moe", **config)
        self.job = {
            "keep": 0.6,
            "calibration": {"data": str(write_corpus(self.folder / "text.txt")), "samples": 7, "length": 32},
            "evaluation": {"samples": 3},
            "cluster": {"workers": 2, "device": "cpu"},
        }
        self.unbroken = {}
        self.kills = []
        self.orphans = []  # of killed coordinators; the next one starts beside them

    def fields(self, kind, name):
        model = self.mixture if kind == "experts" else self.dense
        return self.job | KINDS[kind] | {"model": str(model), "output": str(self.folder / name)}

    def start(self, kind, name):
        path = write_job(self.folder / f"{name}.yaml", self.fields(kind, name))
        return Command(self.folder / f"{name}.log", "run", path)

    def reference(self, kind):
        """The unbroken run's shards, and how many artifacts it publishes."""
        if kind not in self.unbroken:
            with forked(2):
                rankfold.run(self.fields(kind, kind))
            self.unbroken[kind] = shard_bytes(self.folder / kind), len(markers(self.folder / f"{kind}.store"))
        return self.unbroken[kind]

    def trial(self, kind, name, victims):
        """A moment is a number of published artifacts and a short delay, so that few fall in a start-up."""
        shards, artifacts = self.reference(kind)
        store, published = self.folder / f"{name}.store", {}

        def count_published():
            current = markers(store)
            assert {key: current.get(key) for key in published} == published, "an artifact was written again"
            published.update(current)
            return len(published)

        def has_reached(command, moment):
            working = len(set(command.workers().values()) - killed) == 2
            return not command.running or (working and count_published() >= moment)

        command, killed = self.start(kind, name), set()
        try:
            for victim, moment in zip(
                victims, sorted(self.random.sample(range(artifacts), len(victims))), strict=True
            ):
                delay, rank = self.random.uniform(0, 0.2), self.random.randrange(2)
                wait_for(partial(has_reached, command, moment), "the next moment")
                time.sleep(delay)
                family, worker = command.family(), command.workers().get(rank)
                if not any(member.pid == worker and is_alive(member) for member in family):
                    break  # the job has ended
                position = Position.last_in(command.log)
                self.kills.append((kind, victim, position.stage if position else "start"))
                with suppress(ProcessLookupError):
                    os.kill(command.process.pid if victim == "coordinator" else worker, signal.SIGKILL)
                killed.add(worker)
                if victim == "coordinator":
                    command.process.wait()
                    self.orphans += family
                    command = self.start(kind, name)
            command.finish()
        finally:
            command.__exit__()
        assert count_published() == artifacts
        assert shard_bytes(self.folder / name) == shards, f"{name} differs from the unbroken run"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--per-job", type=int, default=13)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        chaos = Chaos(folder, args.seed, num_hidden_layers=8)
        for number, kind in enumerate(itertools.cycle(KINDS)):
            count = min(args.per_job, args.kills - len(chaos.kills))
            if not count:
                break
            chaos.trial(
                kind, f"trial-{number}", chaos.random.choices(["coordinator", "worker"], [1, 4], k=count)
            )
            print(f"{kind}: identical to the unbroken run; {len(chaos.kills)} kills so far", flush=True)
    wait_until_gone(chaos.orphans)
    for column in zip(*chaos.kills, strict=True):
        print(dict(Counter(column)))


if __name__ == "__main__":
    main()
