"""A method is a named set of values for the settings of the one pipeline."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rankfold.config.section import Count, Fraction, Natural, Positive, Section

Method = Literal["auto", "io-svd", "ftc", "io-ftc", "svd", "svd-llm", "obd-llm", "seq-svd"]
Precision = Literal["auto", "source", "remap", "int8", "int4"]
Format = Literal["rankfold", "compressed-tensors"]


class Recipe(Section):
    """Every setting that a job's `options` can override. docs/methods.md describes each."""

    input_metric: bool = Field(
        default=True, description="Whiten by R, the second moment of a matrix's input."
    )
    output_metric: Literal["none", "label", "top-k", "kl"] = Field(
        default="none",
        description="The output curvature C: from the whole vocabulary, the top K words, or the label.",
    )
    top_k: Annotated[Count, Field(ge=2)] = Field(default=32, description="K, for `output_metric: top-k`.")
    probes: Count | Literal["exact"] = Field(
        default=1, description="The number of random probes for C, or `exact`."
    )
    token_weights: bool = Field(default=False, description="Weight tokens by the norm of their gradient.")
    damping: Literal["mean", "channel"] = Field(
        default="mean",
        description="The ridge is relative to the mean diagonal entry, or to each channel's own.",
    )
    input_damping: Positive = Field(default=1e-4, description="The ridge on R.")
    output_damping: Positive = Field(default=0.1, description="The ridge on C.")
    borrowed_per_width: Annotated[float, Field(ge=0)] = Field(
        default=1.0, description="Each routed expert also sees this times its width of all experts' tokens."
    )

    allocation: Literal["uniform", "first-order", "kl"] = Field(
        default="uniform", description="How the budget is shared among the matrices."
    )
    rank_floor: Fraction = Field(
        default=0.1, description="The lowest adaptive rank, as a share of the break-even rank."
    )
    round_ranks: bool = Field(
        default=False, description="Multiples of 8 to 64, for matrices at least 192 wide."
    )
    form: Literal["low-rank", "pivot"] = Field(
        default="low-rank", description="Two factors, or the smaller pivot form."
    )
    drop_channels: bool = Field(default=False, description="The budget may also take channels from MLPs.")
    channel_price: Positive = Field(
        default=0.4, description="The share of a dropped channel's cost that the others cannot make up for."
    )
    gated_markup: Positive = Field(
        default=1.0, description="Multiplies that price in a gated MLP, whose channels are less alike."
    )

    sequential: bool = Field(
        default=False, description="Fit the layers in order, with a dense teacher and a compressed student."
    )
    ridge_per_width: Annotated[float, Field(ge=0)] = Field(
        default=0.0,
        description="Raises the sequential pass's ridge to this times width over tokens, but not past 1.",
    )
    student_inputs: bool = Field(default=True, description="Fit under the compressed model's inputs.")
    correction: Literal["none", "output", "all"] = Field(
        default="none", description="Which targets are corrected for the error so far."
    )
    correction_strength: Fraction = Field(
        default=1.0, description="The share of the correction that is applied."
    )
    correction_ridge: Positive | None = Field(
        default=None, description="The correction's absolute ridge. Unset: the input damping."
    )
    residual_gap: bool = Field(
        default=False, description="Also correct the gap between the two residual streams."
    )
    anchor: Fraction = Field(
        default=0.0, description="The teacher's share of the output projection's metric."
    )

    qkv: Literal["separate", "tucker"] = Field(
        default="separate", description="Q, K and V one by one, or as one Tucker tensor."
    )
    qkv_whitening: bool = Field(default=True, description="Whiten the Tucker tensor's input.")
    balance: Literal["slices", "curvature", "none"] = Field(
        default="slices", description="How the Tucker tensor's slices are scaled."
    )
    repeat_kv: bool = Field(default=False, description="Repeat grouped K and V heads in the Tucker tensor.")
    core: Literal["sparse", "2:4", "dense"] = Field(
        default="sparse", description="The pattern of the Tucker core."
    )
    sparsity_discount: Fraction = Field(default=0.5, description="FTC's β.")
    prune_rate: Annotated[Fraction, Field(gt=0)] = Field(
        default=0.02, description="FTC's α: the share of the core pruned in each round."
    )
    refits: Natural = Field(default=2, description="Refits in each round of pruning.")
    rotation_gain: Fraction = Field(
        default=0.001, description="FTC's τ: what a 2:4 rotation must gain to be kept."
    )

    refine_steps: Count = Field(default=128, description="Steps for each layer, with `refine`.")
    refine_rate: Positive = Field(default=0.015, description="The learning rate, with `refine`.")

    remap_rows: Literal["loss-aware", "standard"] = Field(
        default="loss-aware", description="How `precision: remap` picks the rows to round."
    )
    remap_keep: Annotated[Fraction, Field(gt=0)] | None = Field(
        default=None, description="How far `precision: remap` truncates. Default: (1 + keep) / 2."
    )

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
    def keeps_basis(self) -> bool:
        """Whether the sequential pass takes each right factor from the dense model's decomposition, as `auto`
        does, in place of an eigendecomposition of its own. That needs one metric for every step of a fit."""
        plain = self.input_metric and self.qkv_whitening and not self.anchor and self.correction_ridge is None
        return self.sequential and self.allocation == "kl" and plain

    @property
    def predicts_kl(self) -> bool:
        """Whether every choice has a cost in KL, so that ranks, widths and channels can be compared."""
        return self.allocation == "kl" and self.output_metric != "none" and self.input_metric

    @property
    def narrows(self) -> bool:
        """Whether channels are dropped. The pass must then correct the MLP's last matrix for their loss."""
        corrects = self.student_inputs and self.correction == "all" and self.correction_strength > 0
        return self.drop_channels and self.predicts_kl and self.keeps_basis and corrects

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
    "drop_channels": True,
    "gated_markup": 1.6,
    "sequential": True,
    "ridge_per_width": 2.0,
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
