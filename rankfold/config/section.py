"""The base of every section of a job: unknown keys are errors that suggest a spelling."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Text = Annotated[str, Field(min_length=1)]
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
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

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
