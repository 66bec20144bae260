"""The sections of a job that name its text."""

from typing import Annotated

from pydantic import Field

from rankfold.schema import Count, Natural, Section, Text, Texts

Length = Annotated[Count, Field(ge=2)]


class Calibration(Section):
    data: Text
    samples: Count = 256
    length: Length | None = None
    seed: Natural = 0


class Evaluation(Section):
    data: Texts = []
    samples: Count | None = None
    length: Length | None = None
