"""Digests of settings, tensors and files."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
import xxhash

# Part of every released key. It stays when the store's format rises, or every artifact would be orphaned.
_KEY_VERSION = 1


def artifact_key(kind: str, **inputs: Any) -> str:
    """The name of an artifact, from everything that shapes it."""
    text = json.dumps([_KEY_VERSION, inputs], sort_keys=True)
    return f"{kind}/{xxhash.xxh3_128_hexdigest(text.encode())}"


def tensor_digest(tensor: torch.Tensor) -> str:
    digest = xxhash.xxh3_128(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if tensor.numel():
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
