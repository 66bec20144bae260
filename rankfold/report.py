"""What a job reports about each checkpoint, as `report.json` holds it."""

from typing import Any

from pydantic import BaseModel


class Sizes(BaseModel):
    """Bytes of tensors. `resident` is what the model's tensors take once it is loaded."""

    targets_before: int
    targets_budget: int
    targets_after: int
    model_before: int
    model_after: int
    resident: int


class Matrix(BaseModel):
    shape: tuple[int, int]
    form: str
    rank: int | None
    bytes_before: int
    bytes_after: int
    damping: float | None = None
    guard_retries: int = 0
    refined: bool | None = None


class Quality(BaseModel):
    dense: float
    compressed: float
    windows: int
    length: int
    calibration_overlap: float  # the share of this text that was also calibration text


class Report(BaseModel):
    output: str
    job: dict[str, Any]
    recipe: dict[str, Any]
    keep: float
    bytes: Sizes
    perplexity: dict[str, Quality] = {}
    predicted_kl: float | None = None
    guards_fired: int
    seconds: dict[str, float] = {}
    matrices: dict[str, Matrix]
