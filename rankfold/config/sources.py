"""The sections of a job that name its text. See docs/data.md."""

import difflib
import glob
import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)

from rankfold.config.section import Count, Natural, Positive, Section, Text
from rankfold.errors import InputError, displayable

SELF = "self"
HELD_OUT_WINDOWS = 32
FORMATS = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
# What `datasets` saves beside the rows.
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
# The files that mark a folder as a store or an output.
RESULT_MARKERS = ("rankfold-store.json", "rankfold-manifest.json")

_ESCAPE_CODE = re.compile(r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")
_BREAKS = re.compile(r"[\x00-\x1f\u2028\u2029]+")
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def plain_line(text: str) -> str:
    """For names and log lines. Colour codes are dropped, as spelling them out would garble a name."""
    return displayable(_BREAKS.sub(" ", _ESCAPE_CODE.sub("", text))).strip()


def _no_url(path: str) -> str:
    # The value is not repeated, as it may hold a password.
    if "://" in path or (re.match(r"[\w.-]+:\S+@[\w.-]+[:/]", path) and not Path(path).exists()):
        raise ValueError("a URL is not fetched; download the data and give its path, or a hub data set's id")
    return path


def _with_numbers(value: JsonValue) -> JsonValue:
    """The job's YAML loader leaves decimals as text, for each field to convert."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    if isinstance(value, str) and _DECIMAL.fullmatch(value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return value


_Path = Annotated[Text, AfterValidator(_no_url)]


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _visible(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.is_file())
    return sorted(p for p in found if not any(part[0] == "." for part in p.relative_to(folder).parts))


def _without_results(files: list[Path], root: Path) -> list[Path]:
    """Leaves out the stores and outputs below `root`, whichever job wrote them."""

    @cache
    def is_result(folder: Path) -> bool:
        if folder in (root, folder.parent):
            return False
        return is_result(folder.parent) or any((folder / name).exists() for name in RESULT_MARKERS)

    return [file for file in files if not is_result(file.parent)]


class DataSource(Section):
    foreign_keys: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("dataset", "file", "data", "data_files"), "write `path`"),
        **dict.fromkeys(("name", "subset"), "write `config`, or `label` for the name in reports"),
        **dict.fromkeys(("field", "text_column"), "write `column`"),
        "weight": "only calibration mixes its sources; evaluation scores each on its own",
    }

    path: _Path = Field(description="A file, folder, glob or hub data set. For calibration also `self`.")
    config: Text | None = Field(default=None, description="The config of a hub data set.")
    split: Text | None = Field(default=None, description="The split of a hub data set.")
    column: Text | None = Field(default=None, description="The column that holds the text.")
    label: Text | None = Field(default=None, description="The name in reports.")
    images: _Path | None = Field(
        default=None, description="The folder that the rows' image paths start from."
    )
    processor: dict[str, JsonValue] = Field(
        default={}, description="Settings for the model's image processor."
    )

    @field_validator("label")
    @classmethod
    def _plain_label(cls, label: str | None) -> str | None:
        return plain_line(label or "") or None

    @field_validator("processor")
    @classmethod
    def _numeric_settings(cls, settings: dict[str, JsonValue]) -> JsonValue:
        return _with_numbers(settings)

    @property
    def name(self) -> str:
        """In reports and messages."""
        return self.label or plain_line(
            ":".join(filter(None, (self.path, self.config, self.split, self.column)))
        )

    @property
    def location(self) -> Path:
        return Path(self.path).expanduser()

    @property
    def on_hub(self) -> bool:
        """Whatever looks like a path stays one, so that a typing error does not wait for the network."""
        path = self.location
        if (
            path.exists()
            or format_of(path) in FORMATS
            or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.path)
        ):
            return False
        return bool(self.config or self.split) or not path.parent.is_dir()

    @property
    def is_local(self) -> bool:
        return self.path != SELF and not self.on_hub

    @property
    def is_data_set(self) -> bool:
        """Whether `datasets` picks the files, by config and split."""
        return self.on_hub or (bool(self.config or self.split) and self.location.is_dir())

    @property
    def holds_results(self) -> bool:
        """Whether a store or an output lies in this folder."""
        return any(file.name in RESULT_MARKERS for file in _visible(self.location))

    def matches(self) -> list[Path]:
        """The files that a local source's path covers, in any format."""
        path = self.location
        if path.is_dir():
            return _without_results(_visible(path), path)
        if path.exists():
            return [path]
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        found = sorted({file for m in matches for file in (_visible(m) if m.is_dir() else [m])})
        root = next(folder for folder in path.parents if not re.search(r"[*?[]", str(folder)))
        return _without_results(found, root)

    def files(self) -> list[Path]:
        """The files of a local source, in the order in which they are read."""
        path, found = self.location, self.matches()
        if self.is_data_set and path.is_dir():
            return found
        known = [file for file in found if format_of(file) in FORMATS and file.name not in _METADATA]
        if path.is_dir() and not known:
            raise InputError(f"data: the folder {self.path} holds no {', '.join(FORMATS)} file")
        if not found:
            near = difflib.get_close_matches(path.name, [file.name for file in path.parent.glob("*")], n=1)
            advice = f"did you mean {path.with_name(near[0])}?" if near else "check the path"
            raise InputError(
                f"data: no file at {self.path} (the working directory is {Path.cwd()}); {advice}"
            )
        return known or found


class WeightedSource(DataSource):
    """A source in a calibration mix."""

    weight: Positive = Field(
        default=1, description="This source's part of the windows, relative to the others."
    )


def as_source(data: str | DataSource) -> DataSource:
    try:
        return DataSource(path=data) if isinstance(data, str) else data
    except ValidationError as error:  # its own text would repeat the value
        raise InputError(f"data: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None


def _form(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "a list"
    return "a mapping" if isinstance(value, dict | DataSource) else "a string"


# Choosing the form first gives one error for a mistake, not one for each form.
_String = Annotated[_Path, Tag("a string")]
_Share = Annotated[WeightedSource, Tag("a mapping")]
_Mix = Annotated[list[Annotated[_String | _Share, Discriminator(_form)]], Field(min_length=1), Tag("a list")]
_Sources = list[Annotated[_String | Annotated[DataSource, Tag("a mapping")], Discriminator(_form)]]
Length = Annotated[Count, Field(ge=2)]


def _listed(data: Any) -> Any:
    return data if _form(data) == "a list" else [data]


class Calibration(Section):
    data: Annotated[_String | _Share | _Mix, Discriminator(_form)] = Field(
        description="A file, folder, glob or hub data set; `self` for text that the model writes; or a list."
    )
    samples: Count = Field(default=256, description="The number of windows to draw.")
    length: Length | None = Field(
        default=None, description="Tokens in a window. Default: 2048, or the model's context."
    )
    seed: Natural = Field(default=0, description="Chooses the windows.")

    @property
    def sources(self) -> list[WeightedSource]:
        return [WeightedSource(path=item) if isinstance(item, str) else item for item in _listed(self.data)]


def is_task_file(task: str) -> bool:
    return task.endswith((".yaml", ".yml"))


class Evaluation(Section):
    foreign_keys: ClassVar[dict[str, str]] = {
        "limit": "write `task_limit` for tasks, or `samples` for text",
        "apply_chat_template": "write `chat`",
    }

    data: Annotated[_Sources, BeforeValidator(_listed)] = Field(
        default=[],
        description="One source or a list, each scored on its own. Default: 32 held-out calibration windows.",
    )
    samples: Count | None = Field(default=None, description="The first so many windows. Default: all.")
    length: Length | None = Field(
        default=None, description="Tokens in a window. Default: `calibration.length`."
    )
    tasks: Annotated[list[_Path], BeforeValidator(_listed)] = Field(
        default=[], description="Tasks of lm-evaluation-harness, or its task files, scored before and after."
    )
    task_data: _Path | None = Field(
        default=None, description="A folder with the tasks' items. Default: they come from the hub."
    )
    task_limit: Count | None = Field(
        default=None, description="The first so many items of each task. Default: all."
    )
    chat: bool = Field(
        default=True, description="Whether tasks go through the chat template, where the model has one."
    )
    max_kl: Positive | None = Field(
        default=None,
        description="Above this KL on any corpus the job ends with status 1, and keeps its output.",
    )

    @model_validator(mode="after")
    def _settings_have_tasks(self) -> Self:
        if not self.tasks and (self.task_data or self.task_limit):
            raise ValueError("`task_data` and `task_limit` apply to tasks; name some in `tasks`")
        return self

    @field_validator("data")
    @classmethod
    def _text_with_own_names(cls, data: list[str | DataSource]) -> list[str | DataSource]:
        named: dict[str, DataSource] = {}
        for source in map(as_source, data):
            if source.path == SELF:
                raise ValueError("`self` is for calibration; leave `data` out to hold some of that text out")
            if named.setdefault(source.name, source) != source:
                raise ValueError(f"two sources are named `{source.name}`; give each its own `label`")
        return data

    @property
    def sources(self) -> list[DataSource]:
        return [as_source(item) for item in self.data]
