"""The job: what to compress, how far, on which data and where. docs/jobs.md is the reference."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rankfold.config.recipe import METHODS, Format, Method, Precision, Recipe
from rankfold.config.section import Count, Location, PathText, Positive, Section, Text, Texts
from rankfold.config.sources import Calibration, Evaluation
from rankfold.config.units import size_name
from rankfold.errors import InputError, without_passwords

_KEEP_MEANING = "the share of the targeted weights' bytes that remains: 0.8 removes a fifth"
_ROUNDED_IN_ORDER = ("auto", "int4")


def _share(value: Any) -> float:
    text = str(value).strip()
    try:
        share = round(float(text.removesuffix("%")) / (100 if text.endswith("%") else 1), 12)
    except ValueError:
        raise ValueError(f"`{text}` is not a number; write 0.6 or 60%") from None
    if not 0 < share <= 1:
        guess = f"; did you mean {share / 100:g} or {share:g}%?" if 1 < share <= 100 else ""
        raise ValueError(f"{text} is not above 0 and at most 1. It is {_KEEP_MEANING}{guess}")
    return share


def checked_model_name(name: str) -> str:
    if "://" in name or re.match(r"[^/]*:.*@", name):
        # The value is not repeated, as it may hold a password.
        raise InputError("model: give a folder or a hub id, and not a URL; a token goes in HF_TOKEN")
    return name


Bytes = Annotated[ByteSize, Field(gt=0)]


def _recipe(
    method: Method, precision: Precision, refine: bool, options: dict[str, Any], stock: bool = False
) -> Recipe:
    """The method's settings, adapted to the job's other keys, then overridden by `options`."""
    settings = dict(METHODS[method])
    if precision != "source":
        settings["form"] = "low-rank"
    if precision == "remap" or stock:  # both need the source's shapes
        settings["drop_channels"] = False
    if precision in _ROUNDED_IN_ORDER or refine:
        settings["sequential"] = True
    return Recipe(**settings | options)


def _suits_auto_precision(fields: dict[str, Any]) -> bool:
    """Whether a job that is not yet validated could set `precision: auto`."""
    try:
        recipe = _recipe("auto", "auto", False, fields.get("options", {}))
        refine = TypeAdapter(bool).validate_python(fields.get("refine", False))
    except (ValueError, TypeError):  # reported when the field is validated
        return False
    plain = recipe.sequential and recipe.form == "low-rank" and recipe.qkv == "separate"
    return fields.get("method", "auto") == "auto" and not refine and plain and recipe.predicts_kl


def _texts(value: Any, field: str = "") -> Iterator[tuple[str, str]]:
    """Every string in a dumped job, with the name of its field."""
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, f"{field}.{key}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, field)


class Cluster(Section):
    workers: Count | None = Field(
        default=None, description="Default: one per GPU, else 1. More than one starts Ray."
    )
    address: Text | None = Field(
        default=None, description="A running Ray cluster, or `local` for a private one even with one worker."
    )
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="What the workers compute on.")
    memory: Bytes | None = Field(
        default=None, description="A cap on each worker's host memory, such as 16GB."
    )
    device_memory: Bytes | None = Field(
        default=None, description="A cap on each worker's GPU memory, and the card that `plan` assumes."
    )
    scratch: PathText | None = Field(
        default=None, description="The folder where activations spill. Default: the temporary folder."
    )
    timeout: Positive = Field(
        default=120,
        description="Seconds that the workers may be silent, make no progress, or wait for a free GPU.",
    )

    @field_validator("address")
    @classmethod
    def _no_password(cls, address: str | None) -> str | None:
        if address and "@" in address:
            raise ValueError("must hold no user or password; the cluster's token goes in RAY_AUTH_TOKEN")
        return address

    @property
    def is_here(self) -> bool:
        """Whether the workers run on this machine, in this process or on a private Ray."""
        return self.address in (None, "local")


class Job(Section):
    foreign_keys: ClassVar[dict[str, str]] = dict.fromkeys(
        ("ratio", "compression_ratio", "param_ratio", "sparsity"), f"write `keep`, {_KEEP_MEANING}"
    )

    model: PathText = Field(description="A hub id or a folder, with weights in safetensors files.")
    revision: Text | None = Field(
        default=None, description="A branch, tag or commit of a hub model. Default: `main`."
    )
    output: Location = Field(description="A new or empty folder, or s3://bucket/prefix.")
    keep: float | list[float] | None = Field(
        default=None,
        description="The share of the targets' bytes that remains, as 0.6 or 60%; or a list of them.",
    )
    size: Bytes | list[Bytes] | None = Field(
        default=None,
        description="Instead of `keep`: the most that the output may take, as 18GB or 16GiB; or a list.",
    )
    kv_keep: Annotated[float, BeforeValidator(_share)] | None = Field(
        default=None, description="The most that a latent KV cache may hold, as a share of the ordinary one."
    )
    method: Method = Field(default="auto", description="`auto` suits almost everything.")
    targets: Texts | None = Field(
        default=None,
        description="`all`, `attention`, `mlp`, `qkv`, `experts`, `embedding`, `head` or globs.",
    )
    exclude: Texts = Field(
        default=[], description="Like `targets`. What it names stays bit for bit, and is outside the budget."
    )
    precision: Precision = Field(
        default="source",
        description="How weights are stored. Default: `auto` with `size` or `format`, else `source`.",
        json_schema_extra=lambda schema: schema.__delitem__("default"),
    )
    format: Format = Field(
        default="rankfold",
        description="`compressed-tensors` gives a stock checkpoint of whole integer matrices, for vLLM.",
    )
    refine: bool = Field(default=False, description="Gradient steps on each fitted layer.")
    options: dict[str, Any] = Field(default={}, description="Overrides of the method's settings.")
    trust_remote_code: bool = Field(default=False, description="Lets a model's own code run.")
    calibration: Calibration = Field(description="The text that the compression is fitted to.")
    evaluation: Evaluation | None = Field(
        default=Evaluation(), description="The text that both models are scored on. `null` skips it."
    )
    store: Location | None = Field(
        default=None, description="A folder or s3:// prefix for finished work. Default: <output>.store."
    )
    cluster: Cluster = Field(default=Cluster(), description="Where the job runs.")

    @model_validator(mode="before")
    @classmethod
    def _default_precision(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        rounds = fields.get("size") is not None or fields.get("format") == "compressed-tensors"
        return {"precision": "auto"} | fields if rounds and _suits_auto_precision(fields) else fields

    @field_validator("model")
    @classmethod
    def _no_url(cls, model: str) -> str:
        return checked_model_name(model)

    @field_validator("keep", mode="before")
    @classmethod
    def _shares(cls, keep: Any) -> float | list[float] | None:
        if not isinstance(keep, list | tuple):
            return None if keep is None else _share(keep)
        shares = [_share(value) for value in keep]
        if not shares or len(set(shares)) < len(shares):
            raise ValueError("a list needs at least one value, and none twice")
        return shares

    @field_validator("size", mode="plain", json_schema_input_type=Bytes | list[Bytes] | None)
    @classmethod
    def _sizes(cls, size: Any) -> ByteSize | list[ByteSize] | None:
        """One at a time, so that a mistake gets one message and not one for each member of the union."""
        parse = TypeAdapter[ByteSize](Bytes).validate_python
        if not isinstance(size, list | tuple):
            return None if size is None else parse(size)
        sizes = [parse(value) for value in size]
        if not sizes or len(set(map(size_name, sizes))) < len(sizes):
            raise ValueError("a list needs at least one value, and none twice")
        return sizes

    @field_validator("options")
    @classmethod
    def _valid_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        fields = info.data
        recipe = _recipe(
            fields.get("method", "auto"),
            fields.get("precision", "source"),
            fields.get("refine", False),
            options,
        )
        return recipe.model_dump(include=set(options))

    @model_validator(mode="after")
    def _no_passwords(self) -> Self:
        """A job is copied into its report, and into a cluster's list of jobs."""
        for field, text in _texts(self.model_dump()):
            if without_passwords(text) != text:
                raise ValueError(f"{field}: holds a URL with a password; credentials go in the environment")
        return self

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if (self.keep is None) == (self.size is None):
            raise ValueError(f"give exactly one of `keep` ({_KEEP_MEANING}) and `size` (such as 18GB)")
        return self

    @model_validator(mode="after")
    def _meaningful_combination(self) -> Self:
        recipe = self.recipe
        if self.precision != "source" and recipe.qkv == "tucker":
            raise ValueError(
                f"`precision: {self.precision}` rounds rows of matrices, and the sparse Tucker core of "
                f"`{self.method}` has none; use `method: auto` or `seq-svd`, or `precision: source`"
            )
        if self.precision != "source" and self.options.get("form") == "pivot":
            raise ValueError("the pivot form magnifies rounding errors, so it needs `precision: source`")
        if self.kv_keep and recipe.qkv == "tucker":
            raise ValueError(
                f"`kv_keep` sets the ranks of K and V, which `{self.method}` joins in one tensor"
            )
        rounded = self.precision in _ROUNDED_IN_ORDER
        if self.refine and rounded:
            raise ValueError(
                f"`refine` cannot move weights that `precision: {self.precision}` has rounded; "
                "drop one of the two"
            )
        if (self.refine or rounded) and self.options.get("sequential") is False:
            asked = "refine" if self.refine else f"precision: {self.precision}"
            raise ValueError(f"`{asked}` works inside the sequential pass; leave it on")
        if self.precision == "auto" and not recipe.predicts_kl:
            raise ValueError(
                "`precision: auto` chooses bit widths by their predicted KL, which needs the metrics and the "
                "allocation of `method: auto`; use that, or another `precision`"
            )
        if self.precision == "remap" and recipe.drop_channels:
            raise ValueError("`precision: remap` keeps every channel; remove `options.drop_channels`")
        return self

    @model_validator(mode="after")
    def _fits_format(self) -> Self:
        needs = {
            "`precision: auto` or `int4`": self.precision not in _ROUNDED_IN_ORDER,
            "every channel; remove `options.drop_channels`": self.recipe.drop_channels,
            "K and V at full rank; remove `kv_keep`": self.kv_keep,
        }
        if self.is_stock and (need := next((need for need, unmet in needs.items() if unmet), None)):
            raise ValueError(f"`format: compressed-tensors` holds whole integer matrices, and needs {need}")
        return self

    @property
    def is_stock(self) -> bool:
        """Whether the output is in the compressed-tensors layout, which needs no code of ours."""
        return self.format == "compressed-tensors"

    @property
    def recipe(self) -> Recipe:
        return _recipe(self.method, self.precision, self.refine, self.options, self.is_stock)

    @property
    def target_patterns(self) -> list[str]:
        return self.targets or ["attention" if self.method in ("ftc", "seq-svd") else "all"]

    @property
    def sizes(self) -> list[int]:
        return [] if self.size is None else list(self.size) if isinstance(self.size, list) else [self.size]

    @property
    def outputs(self) -> list[str]:
        """One checkpoint's location for each budget."""
        if isinstance(self.keep, list):
            return [f"{self.output.rstrip('/')}/keep-{keep}" for keep in self.keep]
        if isinstance(self.size, list):
            return [f"{self.output.rstrip('/')}/size-{size_name(size)}" for size in self.size]
        return [self.output]

    @property
    def output_folders(self) -> list[str]:
        """Every folder that the job writes in, apart from its store."""
        return list(dict.fromkeys([self.output, *self.outputs]))

    @property
    def store_location(self) -> str:
        return self.store or self.output.rstrip("/") + ".store"
