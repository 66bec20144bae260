"""Conversations as text, by the model's own chat template."""

import json
from contextlib import suppress
from functools import cached_property
from typing import Any

from rankfold.data.fields import CALL_KEYS, SIDE_KEYS, Message, listed
from rankfold.errors import InputError

_MARKER = "rankfold"
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video")


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image"


def _is_result(content: Any) -> bool:
    if not isinstance(content, dict) or content.keys() == {"text"}:
        return False
    return content.get("type") not in (*_TEXT_PARTS, *_MEDIA_PARTS)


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


def _other_parts(content: Any) -> list[Message]:
    parts = [] if _is_result(content) else _parts(content)
    return [part for part in parts if part != _text_part(part.get("text", ""))]


def _unknown_part(part: Message) -> InputError:
    return InputError(
        f"the model's chat template takes no part of type {listed([str(part.get('type'))])} with the keys "
        f"{listed(part)}; write it as {{type: text, text: ...}}"
    )


def _as_string(content: Any) -> str:
    if _is_result(content):
        return json.dumps(content, ensure_ascii=False, default=str)
    if others := _other_parts(content):
        raise _unknown_part(others[0])
    return "\n".join(part["text"] for part in _parts(content))


def _in_content(message: Message, key: str) -> Message:
    """With the value of `key` as a part of its text: reasoning comes before the text, and calls after it."""
    if not (value := message.get(key)):
        return message
    part = _text_part(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
    content = message["content"]
    parts = _parts(_as_string(content) if _is_result(content) else content)
    parts = [other for other in parts if other != _text_part("")]
    return _without(message, key) | {"content": [*parts, part] if key in CALL_KEYS else [part, *parts]}


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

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
        if (len(parts) > 1 or _other_parts(parts)) and self._takes_parts:
            return parts
        text = _as_string(parts)
        return [_text_part(text)] if self._needs_parts else text

    def _left_out(self, messages: list[Message], text: str, **options: Any) -> list[int]:
        """The messages whose text is missing. Templates pass over roles that they do not know."""
        doubtful = {}
        position = 0
        for index, message in enumerate(messages):
            end = str(_parts(message["content"])[-1].get("text") or "")[-40:].strip()
            if (found := text.find(end, position)) >= 0:
                position = found + len(end)
            else:
                doubtful[index] = f"{_MARKER}{index}x"
        if not doubtful:
            return []
        # The template may only have escaped, trimmed or moved them.
        marked = [
            message | {"content": self._content(doubtful[index])} if index in doubtful else message
            for index, message in enumerate(messages)
        ]
        written = self._apply(marked, **options)
        return [index for index, marker in doubtful.items() if marker not in written]

    def _ignores(self, key: str, messages: list[Message], text: str, **options: Any) -> bool:
        if any(message.get(key) for message in messages):
            with suppress(InputError):
                return self._apply([_without(message, key) for message in messages], **options) == text
        return False

    def _check_parts(self, messages: list[Message], text: str, **options: Any) -> None:
        """A template that takes parts passes over those of a kind that it does not know."""
        for index, message in enumerate(messages):
            for part in _other_parts(message["content"]):
                blanked = [_text_part("") if other is part else other for other in message["content"]]
                changed = [*messages[:index], message | {"content": blanked}, *messages[index + 1 :]]
                if self._apply(changed, **options).split() == text.split():
                    raise _unknown_part(part)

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
        self._check_parts(messages, text, **options)
        for key in SIDE_KEYS:
            if self._ignores(key, messages, text, **options):
                return self.render([_in_content(message, key) for message in messages], **options)
        for index in self._left_out(messages, text, **options):
            message = messages[index]
            if not message.get("tool_calls"):
                raise InputError(
                    f"the model's chat template leaves out message {index + 1}, whose role is "
                    f"`{message['role']}`; give it a role that the model knows, such as `user` or "
                    "`assistant`, or remove it"
                )
            if _as_string(message["content"]).strip():
                # Some templates write either a turn's calls or its text.
                calls = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
                turns = [_without(message, "tool_calls"), calls]
                return self.render([*messages[:index], *turns, *messages[index + 1 :]], **options)
        return text
