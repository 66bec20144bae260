"""From a YAML file and `key.sub=value` overrides to a checked job."""

import re
from collections.abc import Iterable, Mapping
from os import PathLike, fsencode
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rankfold.config.job import Job
from rankfold.config.section import Section, suggest
from rankfold.errors import InputError

JobLike = Job | Mapping[str, Any] | str | PathLike[str]

MAX_BYTES = 65_536
MAX_DEPTH = 8


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise InputError(f"line {key.start_mark.line + 1}: `{key.value}` is given twice; keep one")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return node.value

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        # YAML 1.1 reads `2:4` as 124 and `010` as 8; left as text, each field reads them as people do.
        return int(node.value) if re.fullmatch(r"-?(0|[1-9]\d{0,30})", node.value) else node.value

    def construct_decimal(self, node: yaml.ScalarNode) -> float | str:
        # As a number, `output: 0.60` would name the folder 0.6.
        return self.construct_yaml_float(node) if "e" in node.value.lower() else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_text)


def _check_plain(text: bytes | str) -> None:
    depth, collections = 0, set()
    for event in yaml.parse(text, _Loader):
        if tag := getattr(event, "tag", None):
            raise InputError(f"a job has no use for the tag `{tag}`; remove it, or quote the value")
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
            collections.add(event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.AliasEvent) and event.anchor in collections:
            raise InputError(f"`*{event.anchor}` repeats a list or a section; only single values can be")
        if depth > MAX_DEPTH:
            raise InputError(f"nested more than {MAX_DEPTH} levels deep")


def _without_quotation(error: Exception) -> str:
    """PyYAML quotes the line, or a piece of it in which a password could not be recognised."""
    if not isinstance(error, yaml.MarkedYAMLError):
        return str(error)
    parts = ((error.context, error.context_mark), (error.problem, error.problem_mark))
    return ": ".join(
        words + (f" at line {mark.line + 1}, column {mark.column + 1}" if mark else "")
        for words, mark in parts
        if words
    )


def _parse(text: bytes | str, origin: str) -> Any:
    try:
        _check_plain(text)
        return yaml.load(text, _Loader)
    except yaml.reader.ReaderError as error:
        raise InputError(f"{origin}: byte {error.position} is not text; save the file as UTF-8") from None
    except (yaml.YAMLError, InputError) as error:
        unseen = "\N{NO-BREAK SPACE}".encode() in fsencode(text)
        hint = "\nIt holds a no-break space, which YAML does not take for a space" if unseen else ""
        raise InputError(f"{origin}: {_without_quotation(error)}{hint}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the job file {path}: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES} bytes, too large for a job file")
    fields = _parse(text, str(path))
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold `key: value` lines, such as `model: Qwen/Qwen3-32B`")
    return fields


def _overridden(fields: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    section = fields if isinstance(fields, dict) else {}
    return section | {path[0]: _overridden(section.get(path[0]), path[1:], value)}


def _describe(error: ErrorDetails) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if error["input"] is None:
        message = "has no value; give one, or remove the line"
    elif error["type"] == "literal_error":
        choices = re.findall(r"'(.*?)'", error["ctx"]["expected"])
        message = f"`{error['input']}` is not known; {suggest(str(error['input']), choices)}"
    elif error["type"] == "model_type":
        message = "must be a section of `key: value` lines"
    field = ".".join(part for part in error["loc"] if isinstance(part, str) and part.isidentifier())
    return f"{field}: {message}" if field else message


def checked[Checked: Section](section: type[Checked], fields: dict[str, Any]) -> Checked:
    try:
        return section.model_validate(fields)
    except ValidationError as error:
        raise InputError("\n".join(_describe(details) for details in error.errors())) from None


def load_job(job: JobLike, overrides: Iterable[str] = ()) -> Job:
    if isinstance(job, Job):
        fields = job.model_dump()
    else:
        fields = dict(job) if isinstance(job, Mapping) else _read(Path(job))
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or key.count(".") >= MAX_DEPTH:
            raise InputError(f"`{key}` is not an override; write key.sub=value")
        fields = _overridden(fields, key.split("."), _parse(value, f"the override of `{key}`"))
    return checked(Job, fields)
