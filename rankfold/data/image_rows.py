"""From a table's row to a conversation about its images. docs/data.md lists the columns."""

import json
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from PIL import Image, ImageOps

from rankfold.data.chat import Message, is_image
from rankfold.data.rows import IMAGE_COLUMNS, Row, cleaned
from rankfold.errors import InputError

_PLACEHOLDER = "<image>"
_ROLES = {"human": "user", "gpt": "assistant"}
_INSTRUCTION = "Answer with the letter."


def _filled_cells(row: Row) -> dict[str, Any]:
    return {name.strip().casefold(): cell for name, cell in row.items() if cell not in (None, "", [], "[]")}


def _first(cells: Row, *names: str) -> Any:
    return next((cells[name] for name in names if cells.get(name) is not None), None)


def _parsed(cell: Any) -> Any:
    """A CSV file holds a list as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError):
            return json.loads(cell)
    return cell


def image_cells(row: Row) -> list[Any]:
    """Those of its image column, or else those that its messages name."""
    cells = _filled_cells(row)
    if found := _parsed(_first(cells, *IMAGE_COLUMNS)):
        return found if isinstance(found, list) else [found]
    turns = _parsed(cells.get("messages"))
    contents = [t.get("content") for t in turns if isinstance(t, dict)] if isinstance(turns, list) else []
    parts = [part for content in contents if isinstance(content, list) for part in content if is_image(part)]
    return [cell for part in parts if (cell := _first(part, "image", "path", "url"))]


def _text(value: Any) -> Message:
    return {"type": "text", "text": cleaned(str(value)).replace(_PLACEHOLDER, "").strip()}


def _turn(role: str, content: Any) -> Message:
    parts = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            parts.append(_text(part or ""))
        elif is_image(part):
            parts.append({"type": "image"})
        elif part.get("type") == "text":
            parts.append(_text(part.get("text") or ""))
        else:
            raise InputError(f"a message has a part of type `{part.get('type')}`; use `text` and `image`")
    return {"role": _ROLES.get(role, role), "content": parts}


def _conversation(turns: Any) -> list[Message]:
    try:
        return [_turn(t.get("role") or t["from"], t.get("content", t.get("value"))) for t in _parsed(turns)]
    except (AttributeError, KeyError, TypeError):
        raise InputError("its messages need a `role` and a `content` each") from None


def _answer(cell: Any, choices: list[str]) -> int:
    """An index from 0, a letter, or the choice itself."""
    if cell is None:
        raise InputError("it has `choices` and no `answer`")
    text = str(cell).strip()
    # pandas writes the indices of a column with a gap as floats.
    index_text = text if text in choices else text.removesuffix(".0")
    readings = {index for index in range(len(choices)) if index_text in (str(index), ascii_uppercase[index])}
    if isinstance(cell, str) and text in choices:
        readings.add(choices.index(text))
    if len(readings) != 1:
        fault = "could mean two choices" if readings else f"is none of its {len(choices)} choices"
        raise InputError(f"its answer `{text}` {fault}; give the choice's letter")
    return readings.pop()


@dataclass(frozen=True)
class ImageRow:
    images: list[Path | bytes]
    messages: list[Message]
    choices: int = 0  # of a multiple-choice question, whose letter is the last message

    @classmethod
    def of(cls, row: Row, folder: Path) -> "ImageRow":
        """`folder` is what the paths of its images start from."""
        cells, images = _filled_cells(row), list[Path | bytes]()
        for cell in image_cells(row):
            cell = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
            images.append(cell if isinstance(cell, bytes) else folder / Path(str(cell).strip()).expanduser())

        choices, listed = [], _parsed(_first(cells, "choices", "options"))
        if turns := _first(cells, "messages", "conversations"):
            messages = _conversation(turns)
        elif "question" in cells and listed is not None:
            if not isinstance(listed, list) or not 2 <= len(listed) <= len(ascii_uppercase):
                raise InputError("its `choices` or `options` must be a list of 2 to 26 texts")
            choices = [str(choice).strip() for choice in listed]
            options = [
                f"{letter}. {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False)
            ]
            prompt = "\n".join(map(str, [cells.get("hint", ""), cells["question"], *options, _INSTRUCTION]))
            messages = [_turn("user", prompt), cls.reply(_answer(cells.get("answer"), choices))]
        elif "question" in cells and "answer" in cells:
            messages = [_turn("user", cells["question"]), _turn("assistant", str(cells["answer"]))]
        elif caption := _first(cells, "text", "caption"):
            messages = [_turn("user", ""), _turn("assistant", str(caption))]
        else:
            listing = ", ".join(f"`{name[:40]}`" for name in cells)
            raise InputError(f"it needs `messages`, `question` and `answer`, or `text`, and has {listing}")

        marked = sum(is_image(part) for message in messages for part in message["content"])
        if marked not in (0, len(images)):
            raise InputError(f"its messages mark {marked} images, and it names {len(images)}")
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"][:0] = [{"type": "image"}] * (len(images) - marked)
        return cls(images, messages, len(choices))

    @staticmethod
    def reply(choice: int) -> Message:
        return _turn("assistant", f"Answer: {ascii_uppercase[choice]}")

    def open_images(self) -> list[Image.Image]:
        opened = []
        for image in self.images:
            try:
                with Image.open(BytesIO(image) if isinstance(image, bytes) else image) as file:
                    # A camera stores which way is up, and does not turn the pixels.
                    upright = ImageOps.exif_transpose(file).convert("RGBA")
                # What is transparent is usually stored as black, like the lines of a drawing.
                paper = Image.new("RGBA", upright.size, "white")
                opened.append(Image.alpha_composite(paper, upright).convert("RGB"))
            except FileNotFoundError:
                raise InputError(
                    f"there is no image at {image!s}; set the source's `images` to the folder that paths "
                    "start from, or name its text `column` to leave the images out. URLs are not fetched"
                ) from None
            except (OSError, ValueError, Image.DecompressionBombError) as error:
                raise InputError(f"cannot read its image: {error}") from None
        return opened
