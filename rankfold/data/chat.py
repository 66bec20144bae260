"""Conversations as text, by the model's own chat template."""

import json
import logging
from contextlib import suppress
from functools import cached_property
from typing import Any

from rankfold.data.fields import SIDE_KEYS, Message, listed
from rankfold.errors import InputError

log = logging.getLogger(__name__)

_MARKER = "rankfold"
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video")


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image"


def _is_result(content: Any) -> bool:
    return isinstance(content, dict) and content.get("type") not in (*_TEXT_PARTS, *_MEDIA_PARTS)


def _text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def _parts(content: Any) -> list[Message]:
    """Images and sounds are left out, as their placeholders would stand for nothing."""
    parts = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            parts.append(_text_part("" if part is None else str(part)))
        elif (part.get("type") or "text") in _TEXT_PARTS and isinstance(part.get("text"), str):
            parts.append(_text_part(part["text"]))
        elif part.get("type") not in _MEDIA_PARTS:
            parts.append(part)
    # Templates may read the first part without looking whether there is one.
    return parts or [_text_part("")]


def _as_string(content: Any) -> str:
    if _is_result(content):
        return json.dumps(content, ensure_ascii=False, default=str)
    parts = _parts(content)
    if others := [str(part.get("type")) for part in parts if part != _text_part(part.get("text", ""))]:
        raise InputError(f"the model's chat template takes no part of type {listed(others)}; use `text`")
    return "\n".join(part["text"] for part in parts)


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._warned = tokenizer, set[str]()

    def _warn(self, unwritten: str) -> None:
        if unwritten not in self._warned:
            self._warned.add(unwritten)
            log.warning("The model's chat template does not write %s", unwritten)

    def _apply(self, messages: list[Message], **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except MemoryError:
            raise
        except Exception as error:  # A template is the model's own code, and may raise anything.
            roles = listed(str(message.get("role")) for message in messages)
            raise InputError(f"the model's chat template refuses a chat of {roles}: {error}") from None

    def _probe(self, content: Any) -> str:
        with suppress(InputError):
            return self._apply([{"role": "user", "content": content}])
        return ""

    @cached_property
    def _takes_parts(self) -> bool:
        """Others fail on a list, or write out its repr."""
        parts = [_text_part(_MARKER)] * 2
        text = self._probe(parts)
        return text.count(_MARKER) == 2 and str(parts) not in text and f'"{_MARKER}"' not in text

    @cached_property
    def _needs_parts(self) -> bool:
        """Templates of vision-language models may look for parts alone, and drop a string in silence."""
        return _MARKER not in self._probe(_MARKER) and bool(self._probe([_text_part(_MARKER)]))

    def _content(self, content: Any) -> Any:
        """In the form that the template takes."""
        if _is_result(content):
            return content
        parts = _parts(content)
        if (len(parts) > 1 or parts[0].get("type") != "text") and self._takes_parts:
            return parts
        text = _as_string(parts)
        return [_text_part(text)] if self._needs_parts else text

    def _check_written(self, messages: list[Message], text: str, **options: Any) -> None:
        """Templates pass over roles that they do not know, without an error."""
        doubtful = {}
        position = 0
        for index, message in enumerate(messages):
            end = str(_parts(message["content"])[-1].get("text") or "")[-40:].strip()
            if (found := text.find(end, position)) >= 0:
                position = found + len(end)
            else:
                doubtful[index] = f"{_MARKER}{index}x"
        if not doubtful:
            return
        # The template may only have escaped, trimmed or moved them.
        marked = [
            message | {"content": self._content(doubtful[index])} if index in doubtful else message
            for index, message in enumerate(messages)
        ]
        written = self._apply(marked, **options)
        for index, marker in doubtful.items():
            if marker in written:
                continue
            if messages[index].get("tool_calls"):
                self._warn("the text of a message that has `tool_calls`")
            else:
                raise InputError(
                    f"the model's chat template leaves out message {index + 1}, whose role is "
                    f"`{messages[index]['role']}`; give it a role that the model knows, such as `user` or "
                    "`assistant`, or remove it"
                )

    def _warn_of_unwritten(self, messages: list[Message], text: str, **options: Any) -> None:
        for key in SIDE_KEYS:
            if f"`{key}`" not in self._warned and any(message.get(key) for message in messages):
                bare = [{name: value for name, value in m.items() if name != key} for m in messages]
                with suppress(InputError):
                    if self._apply(bare, **options) == text:
                        self._warn(f"`{key}`")

    def _with_strings(self, messages: list[Message], **options: Any) -> list[Message]:
        """A template may take parts from some roles only, and only some turn a tool's result into JSON."""
        contents = [message["content"] for message in messages]
        if self._needs_parts or all(isinstance(content, str) for content in contents):
            return messages
        with suppress(InputError):
            text = self._apply(messages, **options)
            if not any(str(content) in text for content in contents if not isinstance(content, str)):
                return messages
        return [message | {"content": _as_string(message["content"])} for message in messages]

    def render(self, messages: list[Message], **options: Any) -> str:
        messages = [message | {"content": self._content(message.get("content"))} for message in messages]
        messages = self._with_strings(messages, **options)
        text = self._apply(messages, **options)
        self._check_written(messages, text, **options)
        self._warn_of_unwritten(messages, text, **options)
        return text
