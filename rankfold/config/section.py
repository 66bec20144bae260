"""The base of every section of a job: unknown keys are errors that suggest a spelling."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _expanded(path: str) -> str:
    if "\0" in path:
        raise ValueError("a path cannot hold a null character")
    try:
        return str(Path(path).expanduser()) if path.startswith("~") else path
    except RuntimeError:
        name = Path(path).parts[0]
        raise ValueError(f"`{name}` is no user's home; write `~/` for yours, or `./{name}`") from None


def _folder_or_s3(location: str) -> str:
    if "://" in location and not re.fullmatch(r"s3://[\w.-]+/.+", location):
        # The value is not repeated, as it may hold a password.
        raise ValueError("must be a folder or s3://bucket/prefix; credentials go in the environment")
    return location


Text = Annotated[str, Field(min_length=1)]
PathText = Annotated[Text, AfterValidator(_expanded)]
Location = Annotated[PathText, AfterValidator(_folder_or_s3)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
Positive = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0)]
Fraction = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, le=1)]


def suggest(word: str, choices: Iterable[str]) -> str:
    valid = list(choices)
    nearest = difflib.get_close_matches(word.lower(), valid, n=1)
    return f"did you mean `{nearest[0]}`?" if nearest else f"choose from {', '.join(valid)}"


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    # Advice for keys that other tools use and that no spelling check would find.
    foreign_keys: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                advice = cls.foreign_keys.get(key) or suggest(str(key), cls.model_fields)
                raise ValueError(f"unknown key `{key}`; {advice}")
        return values
