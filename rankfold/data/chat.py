"""Conversations as text, by the model's own chat template."""

from contextlib import suppress
from functools import cached_property
from typing import Any

Message = dict[str, Any]

_MARKER = "rankfold"


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image"


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _needs_parts(self) -> bool:
        """Templates of vision-language models may look for parts alone, and drop a string in silence."""
        with suppress(Exception):  # A template is the model's own code, and may raise anything.
            probe = [{"role": "user", "content": _MARKER}]
            return _MARKER not in self._tokenizer.apply_chat_template(probe, tokenize=False)
        return False

    def _text_alone(self, message: Message) -> Message:
        content = message.get("content")
        if isinstance(content, list):
            # Templates may read the first part without looking whether there is one.
            parts = [part for part in content if not is_image(part)] or [{"type": "text", "text": ""}]
            return message | {"content": parts}
        return message | {"content": [{"type": "text", "text": content}]} if self._needs_parts else message

    def render(self, messages: list[Message], **options: Any) -> str:
        """Images are left out, as their placeholders would stand for nothing."""
        messages = [self._text_alone(message) for message in messages]
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
