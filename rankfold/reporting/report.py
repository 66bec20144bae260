"""What a job reports about each checkpoint, as `report.json` holds it."""

import re
from typing import Any

from pydantic import BaseModel

_ACCURACY = re.compile(r"(^|_)(acc|em|exact_match)($|[_,])")


class Sizes(BaseModel):
    """Bytes of tensors. `resident` is the most that the model's tensors take once it is loaded."""

    targets_before: int
    targets_budget: int
    targets_after: int
    model_before: int
    model_after: int
    resident: int
    quantised_source: int | None = None  # as it is stored; the figures before are those of its floats

    @property
    def source(self) -> int:
        return self.quantised_source or self.model_before


class Matrix(BaseModel):
    shape: tuple[int, int]  # the source's
    form: str
    rank: int | None
    bits: int | None = None  # None for the source's floats
    kept_shape: tuple[int, int] | None = None  # where MLP channels were dropped
    channels: tuple[int, int] | None = None  # how many that MLP kept, and of how many
    role: str | None = None  # outside the layers: "embedding", "head" or "embedding and head"
    experts: int | None = None  # of a bank, where the shapes, the rank and the channels are each expert's
    starved_experts: int | None = None  # chosen by fewer calibration tokens than they have inputs
    idle_experts: int | None = None  # of those, chosen by none
    bytes_before: int
    bytes_after: int
    damping: float | None = None
    first_damping: float | None = None  # where that is not the recipe's own
    guard_retries: int = 0
    refined: bool | None = None


class Quality(BaseModel):
    """On one corpus. `dense` and `compressed` are perplexities."""

    dense: float
    compressed: float
    windows: int
    image_rows: int = 0  # among the windows; they are as long as they come, up to `length`
    length: int
    calibration_overlap: float  # the share of this text that was also calibration text
    kl: float | None = None  # KL(dense ‖ compressed), in nats a token
    top1_agreement: float | None = None
    # Standard errors, from the spread between windows. None for one window, and in earlier releases' scores.
    dense_stderr: float | None = None
    compressed_stderr: float | None = None
    ratio_stderr: float | None = None  # of compressed ÷ dense, paired by window
    kl_stderr: float | None = None
    drift: list[float] = []  # each token's ‖compressed − dense‖ / ‖dense‖ after each layer, as a mean
    dense_accuracy: float | None = None  # where the rows are multiple-choice questions
    accuracy: float | None = None

    @property
    def ratio(self) -> float:
        return self.compressed / self.dense


class Score(BaseModel):
    """One metric of a task, with standard errors over its items."""

    dense: float
    compressed: float
    dense_stderr: float | None = None
    compressed_stderr: float | None = None
    change_stderr: float | None = None  # of compressed − dense; paired by item where the metric is their mean

    @property
    def change(self) -> float:
        return self.compressed - self.dense


class TaskQuality(BaseModel):
    items: int | None  # None for a group of tasks
    chat: bool  # whether the prompts went through the chat template
    scores: dict[str, Score]

    @property
    def accuracies(self) -> dict[str, Score]:
        """The metrics that are a share of right answers."""
        return {
            name: score
            for name, score in self.scores.items()
            if _ACCURACY.search(name) and max(score.dense, score.compressed) <= 1
        }


class Sample(BaseModel):
    """What each model writes after the same prompt, greedily."""

    prompt: str
    dense: str
    compressed: str
    dense_repeats: bool = False
    compressed_repeats: bool = False


class Report(BaseModel):
    output: str
    job: dict[str, Any]
    commit: str | None = None  # of a source on the hub
    export: str | None = None  # "dense" or "compressed-tensors", if `rankfold export` wrote these files
    runs_in_vllm: bool = True
    recipe: dict[str, Any]
    keep: float
    size: int | None = None  # this output's limit in bytes, if the job gave `size`
    bytes: Sizes
    untouched: dict[str, int] = {}  # the bytes that are no target, by kind, such as "routed experts"
    perplexity: dict[str, Quality] = {}
    tasks: dict[str, TaskQuality] = {}
    samples: list[Sample] = []
    predicted_kl: float | None = None
    guards_fired: int
    seconds: dict[str, float] = {}
    matrices: dict[str, Matrix]
