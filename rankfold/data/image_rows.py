"""From a table's row to a conversation about its images. docs/data.md lists the columns."""

from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from PIL import Image, ImageOps

from rankfold.data.characters import cleaned
from rankfold.data.chat import is_image
from rankfold.data.fields import IMAGE_COLUMNS, Message, Row, as_message, listed, parsed
from rankfold.errors import InputError

_PLACEHOLDER = "<image>"
_INSTRUCTION = "Answer with the letter."


def _filled_cells(row: Row) -> dict[str, Any]:
    return {name.strip().casefold(): cell for name, cell in row.items() if cell not in (None, "", [], "[]")}


def _first(cells: Row, *names: str) -> Any:
    return next((cells[name] for name in names if cells.get(name) is not None), None)


def image_cells(row: Row) -> list[Any]:
    """Those of its image column, or else those that its messages name."""
    cells = _filled_cells(row)
    if found := parsed(_first(cells, *IMAGE_COLUMNS)):
        return found if isinstance(found, list) else [found]
    turns = parsed(cells.get("messages"))
    contents = [t.get("content") for t in turns if isinstance(t, dict)] if isinstance(turns, list) else []
    parts = [part for content in contents if isinstance(content, list) for part in content if is_image(part)]
    return [cell for part in parts if (cell := _first(part, "image", "path", "url"))]


def _text(value: Any) -> Message:
    return {"type": "text", "text": cleaned(str(value)).replace(_PLACEHOLDER, "").strip()}


def _turn(role: str, content: Any) -> Message:
    parts = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            parts.append(_text("" if part is None else part))
        elif is_image(part):
            parts.append({"type": "image"})
        elif part.get("type") == "text":
            parts.append(_text(part.get("text") or ""))
        else:
            raise InputError(f"a message has a part of type `{part.get('type')}`; use `text` and `image`")
    return {"role": role, "content": parts}


def _conversation(turns: Any) -> list[Message]:
    turns = parsed(turns)
    messages = map(as_message, turns if isinstance(turns, list) else [turns])
    return [_turn(message["role"], message["content"]) for message in messages]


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
            if isinstance(cell, str) and "://" in cell:  # not repeated, as it may hold a password
                raise InputError(
                    "its image is a URL, and URLs are not fetched; download it and give its path, or name "
                    "the source's text `column` to leave the images out"
                )
            images.append(cell if isinstance(cell, bytes) else folder / Path(str(cell).strip()).expanduser())

        choices, offered = [], parsed(_first(cells, "choices", "options"))
        if turns := _first(cells, "messages", "conversations"):
            messages = _conversation(turns)
        elif "question" in cells and offered is not None:
            if not isinstance(offered, list) or not 2 <= len(offered) <= len(ascii_uppercase):
                raise InputError("its `choices` or `options` must be a list of 2 to 26 texts")
            choices = [str(choice).strip() for choice in offered]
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
            raise InputError(
                f"it needs `messages`, `question` and `answer`, or `text`, and has {listed(cells)}"
            )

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
                    "start from, or name its text `column` to leave the images out"
                ) from None
            except (OSError, ValueError, Image.DecompressionBombError) as error:
                raise InputError(f"cannot read its image: {error}") from None
        return opened
