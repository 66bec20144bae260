"""A checkpoint with what it takes to read and write its text."""

from functools import cached_property

import torch

from rankfold.cluster.engine import Engine
from rankfold.config.job import Cluster
from rankfold.data.reader import Reader
from rankfold.data.windows import check_vocabulary
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.self_check import check_streaming
from rankfold.models.structure import find_structure
from rankfold.reporting.progress import Progress


class ModelHandle:
    def __init__(self, model: str | Checkpoint, trust_remote_code: bool = False) -> None:
        self.checkpoint = Checkpoint(model, trust_remote_code) if isinstance(model, str) else model
        check_streaming(self.checkpoint.blueprint)
        self.structure = find_structure(self.checkpoint.blueprint)
        self.reader = Reader(self.checkpoint, trust_remote_code)
        self.text, self.tokenizer = self.reader.text, self.reader.text.tokenizer

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return self.text.end_tokens(self.checkpoint.blueprint.config)

    def checked(self, tokens: list[int]) -> list[int]:
        check_vocabulary(torch.tensor(max(tokens, default=0)), self.structure)
        return tokens


def start_engine(cluster: Cluster) -> Engine:
    """Without a store."""
    return Engine(cluster, None, Progress())
