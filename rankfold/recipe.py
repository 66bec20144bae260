"""A method is a named set of values for the settings of the one pipeline."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rankfold.schema import Count, Fraction, Natural, Positive, Section

Method = Literal["auto", "io-svd", "ftc", "io-ftc", "svd", "svd-llm", "obd-llm", "seq-svd"]
Precision = Literal["source", "remap", "int8", "int4"]


class Recipe(Section):
    """Every setting that a job's `options` can override. docs/methods.md describes each."""

    input_metric: bool = True
    output_metric: Literal["none", "label", "top-k", "kl"] = "none"
    top_k: Annotated[Count, Field(ge=2)] = 32
    probes: Count | Literal["exact"] = 1
    token_weights: bool = False
    damping: Literal["mean", "channel"] = "mean"
    input_damping: Positive = 1e-4
    output_damping: Positive = 0.1

    allocation: Literal["uniform", "first-order", "kl"] = "uniform"
    rank_floor: Fraction = 0.1
    round_ranks: bool = False
    form: Literal["low-rank", "pivot"] = "low-rank"

    sequential: bool = False
    student_inputs: bool = True
    correction: Literal["none", "output", "all"] = "none"
    correction_strength: Fraction = 1.0
    correction_ridge: Positive | None = None
    residual_gap: bool = False
    anchor: Fraction = 0.0

    qkv: Literal["separate", "tucker"] = "separate"
    qkv_whitening: bool = True
    balance: Literal["slices", "curvature", "none"] = "slices"
    repeat_kv: bool = False
    core: Literal["sparse", "2:4", "dense"] = "sparse"
    sparsity_discount: Fraction = 0.5
    prune_rate: Annotated[Fraction, Field(gt=0)] = 0.02
    refits: Natural = 2
    rotation_gain: Fraction = 0.001

    refine_steps: Count = 128
    refine_rate: Positive = 0.015

    remap_rows: Literal["loss-aware", "standard"] = "loss-aware"
    remap_keep: Annotated[Fraction, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        curvature = self.output_metric != "none"
        needs = {
            "`probes: exact` needs `output_metric: top-k`": (
                self.probes == "exact" and self.output_metric != "top-k"
            ),
            "`token_weights` needs an `output_metric`": self.token_weights and not curvature,
            "`balance: curvature` needs an `output_metric`": self.balance == "curvature" and not curvature,
            "`qkv: tucker` needs `sequential: true`": self.qkv == "tucker" and not self.sequential,
            "`correction` needs `sequential: true`": self.correction != "none" and not self.sequential,
        }
        for rule, broken in needs.items():
            if broken:
                raise ValueError(rule)
        return self

    @property
    def needs_backward(self) -> bool:
        return self.output_metric != "none" or self.allocation == "first-order"

    @property
    def needs_spectra(self) -> bool:
        """Whether the dense model's matrices are decomposed before any of them is fitted."""
        return self.allocation != "uniform" or not self.sequential

    @property
    def needs_statistics(self) -> bool:
        return self.needs_backward or (self.input_metric and self.needs_spectra)


_SEQ_SVD = {"sequential": True, "correction": "output", "correction_ridge": 1.0, "anchor": 0.5}
_AUTO = {
    "output_metric": "kl",
    "token_weights": True,
    "damping": "channel",
    "input_damping": 0.01,
    "allocation": "kl",
    "round_ranks": True,
    "form": "pivot",
    "sequential": True,
    "correction": "all",
    "correction_strength": 0.5,
    "residual_gap": True,
}
METHODS: dict[Method, dict[str, Any]] = {
    "svd": {"input_metric": False},
    "svd-llm": {"input_damping": 1e-6},
    "obd-llm": {"output_metric": "label"},
    "io-svd": {"output_metric": "top-k", "allocation": "first-order"},
    "seq-svd": _SEQ_SVD,
    "ftc": _SEQ_SVD | {"qkv": "tucker"},
    "auto": _AUTO,
    "io-ftc": _AUTO | {"qkv": "tucker", "balance": "curvature"},
}
