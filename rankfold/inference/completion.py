"""From prompts to the text that a model writes after them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rankfold.cluster.engine import Engine
from rankfold.data.lines import read_lines
from rankfold.errors import InputError
from rankfold.inference.generation import Prompt, generate
from rankfold.inference.model_handle import ModelHandle
from rankfold.workers.stages.generate import Sampling

# Text, or the messages of a conversation.
Question = str | list[dict[str, Any]]


@dataclass(frozen=True)
class Completion:
    prompt: Question
    text: str
    tokens: list[int]
    finish: Literal["eos", "length"]


def _question(line: str, place: str) -> Question:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    question = row.get("prompt", row.get("messages")) if isinstance(row, dict) else row
    if isinstance(question, str):
        return question
    if (
        isinstance(question, list)
        and question
        and all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in question)
    ):
        return question
    raise InputError(
        f'{place} must be {{"prompt": "..."}} or {{"messages": [{{"role": "user", "content": "..."}}]}}'
    )


def read_prompts(path: Path) -> list[Question]:
    """One prompt a line: as JSON in a `.jsonl` file, and as it stands in any other."""
    if path.suffix.lower() == ".json":
        raise InputError(f"--prompts: write {path} with one prompt a line, as .jsonl or .txt")
    as_json = path.suffix.lower() in (".jsonl", ".ndjson")
    return [_question(line, place) if as_json else line for place, line in read_lines(path, "--prompts")]


def _prompt(handle: ModelHandle, number: int, question: Question, new_tokens: int, chat: bool) -> Prompt:
    try:
        tokens = handle.checked(handle.text.prompt(question, chat))
        room = handle.structure.context - len(tokens) if handle.structure.context else new_tokens
        if room < 1:
            raise InputError(
                f"its {len(tokens)} tokens fill the model's context of {handle.structure.context}"
            )
    except InputError as error:
        raise InputError(f"prompt {number + 1}: {error}") from None
    return Prompt(number, tokens, min(new_tokens, room))


def complete(
    engine: Engine,
    handle: ModelHandle,
    questions: list[Question],
    new_tokens: int,
    sampling: Sampling,
    chat: bool = True,
) -> list[Completion]:
    prompts = [
        _prompt(handle, number, question, new_tokens, chat) for number, question in enumerate(questions)
    ]
    ends = handle.end_tokens
    written = generate(
        engine, handle.checkpoint, handle.structure, prompts, sampling, lambda tokens: tokens[-1] in ends
    )
    return [
        Completion(question, handle.text.decode(tokens[:-1]), tokens, "eos")
        if tokens[-1] in ends
        else Completion(question, handle.text.decode(tokens), tokens, "length")
        for question, tokens in zip(questions, written, strict=True)
    ]
