"""A checkpoint with what it takes to read and write its text."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from rankfold.coordinator.engine import Engine
from rankfold.coordinator.resources import Workload, object_bytes
from rankfold.coordinator.windows import check_vocabulary
from rankfold.errors import InputError
from rankfold.job import Cluster
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.self_check import check_streaming
from rankfold.models.structure import find_structure
from rankfold.models.text import Text
from rankfold.progress import Progress


class Subject:
    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        self.checkpoint = Checkpoint(name, trust_remote_code)
        check_streaming(self.checkpoint.blueprint)
        self.structure = find_structure(self.checkpoint.blueprint)
        self.text = Text(self.checkpoint.source.folder, trust_remote_code)
        self.tokenizer = self.text.tokenizer

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Chat models name the end of a turn in their generation settings, and often nowhere else."""
        path, config = (
            self.checkpoint.source.folder / "generation_config.json",
            self.checkpoint.blueprint.config,
        )
        try:
            settings = json.loads(path.read_bytes()) if path.exists() else {}
            stated = [
                place.get("eos_token_id") for place in (settings, config, config.get("text_config") or {})
            ]
        except (ValueError, AttributeError) as error:
            raise InputError(f"model: cannot read {path}: {error}") from None
        ids: Any = next((ids for ids in (*stated, self.tokenizer.eos_token_id) if ids is not None), [])
        return frozenset(ids if isinstance(ids, list) else [ids])

    def checked(self, tokens: list[int]) -> list[int]:
        check_vocabulary(torch.tensor(max(tokens, default=0)), self.structure)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


def start_engine(cluster: Cluster, *subjects: Subject) -> Engine:
    workloads = [Workload(subject.checkpoint, subject.structure, 1, 4) for subject in subjects]
    return Engine(cluster, None, lambda workers: sum(object_bytes(w, workers) for w in workloads), Progress())
