"""Tokenises a long text chunk by chunk, with the ids that one call on the whole would give.

A tokenizer needs over 100 bytes for each character of a call. Tokens depend on their neighbours, so a chunk
ends only where the text after it changes no token before it, and the next chunk starts with some context.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

Encode = Callable[[str], list[int]]

_CHUNK = 1 << 16
_CONTEXT = 512
_ATTEMPTS = 16
_WORD_END = re.compile(r"(?<=\S)\s")


def _boundary(encode: Encode, text: str) -> tuple[int, int, int]:
    """Where this chunk ends, where the next one's context starts, and that context's token count."""
    word_ends = (match.start() for match in _WORD_END.finditer(text, _CHUNK // 2, _CHUNK))
    for end in chain(islice(word_ends, _ATTEMPTS), range(_CHUNK - _ATTEMPTS, _CHUNK)):
        start = end - _CONTEXT
        before = encode(text[start:end])
        if encode(text[start : end + _CONTEXT])[: len(before)] == before:
            return end, start, len(before)
    return _CHUNK, _CHUNK, 0  # inside one endless word


def encode_chunks(encode: Encode, pieces: Iterable[str]) -> Iterator[list[int]]:
    """The ids of the text that `pieces` make when joined."""
    text, context_tokens = "", 0
    for piece in pieces:
        for offset in range(0, len(piece), _CHUNK):
            text += piece[offset : offset + _CHUNK]
            while len(text) > _CHUNK + _CONTEXT:
                end, start, repeated = _boundary(encode, text)
                yield encode(text[:end])[context_tokens:]
                text, context_tokens = text[start:], repeated
    yield encode(text)[context_tokens:]
