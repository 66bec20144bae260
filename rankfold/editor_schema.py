"""The job's JSON Schema: what may be written in a file, which is more than the fields' types say."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from rankfold.job import Job
from rankfold.recipe import Recipe

_SOURCE = {
    "path": "A file, folder, glob or hub data set. For calibration also `self`.",
    "config": "The config of a hub data set.",
    "split": "The split of a hub data set.",
    "column": "The column that holds the text.",
    "label": "The name in reports.",
    "images": "The folder that the rows' image paths start from.",
    "processor": "Settings for the model's image processor.",
}
_DESCRIPTIONS = {
    "Job": {
        "model": "A hub id or a folder, with safetensors weights that are neither quantised nor compressed.",
        "output": "A new or empty folder, or s3://bucket/prefix.",
        "keep": "The share of the targets' bytes that remains, as 0.6 or 60%. A list gives several outputs.",
        "size": "Instead of `keep`: the most that the whole output folder may take, such as 18GB or 16GiB.",
        "kv_keep": "The most that a latent KV cache may hold, as a share of the ordinary one.",
        "method": "`auto` suits almost everything.",
        "targets": "`all`, `attention`, `mlp`, `qkv` or globs. Default: `all`; `attention` for ftc, seq-svd.",
        "exclude": "Like `targets`. What it names stays bit for bit, and is outside the budget.",
        "precision": "How weights are stored. `int4` gives the best quality for the bytes.",
        "refine": "Gradient steps on each fitted layer.",
        "options": "Overrides of the method's settings.",
        "trust_remote_code": "Lets a model's own code run.",
        "calibration": "The text that the compression is fitted to.",
        "evaluation": "The text that both models are scored on. `null` skips it.",
        "store": "A folder or s3:// prefix for finished work. Default: <output>.store.",
        "cluster": "Where the job runs.",
    },
    "Calibration": {
        "data": "A file, folder, glob or hub data set; `self` for text that the model writes; or a list.",
        "samples": "The number of windows to draw.",
        "length": "Tokens in a window. Default: 2048, or the model's context.",
        "seed": "Chooses the windows.",
    },
    "Evaluation": {
        "data": "One source or a list, each scored on its own. Default: 32 held-out calibration windows.",
        "samples": "The first so many windows. Default: all.",
        "length": "Tokens in a window. Default: `calibration.length`.",
    },
    "Source": _SOURCE,
    "Share": _SOURCE | {"weight": "This source's part of the windows, relative to the others."},
    "Cluster": {
        "workers": "Default: one per GPU, else 1. More than one starts Ray.",
        "address": "A running Ray cluster. Default: this machine.",
        "device": "What the workers compute on.",
        "memory": "A cap on each worker's host memory, such as 16GB.",
        "scratch": "The folder where activations spill. Default: the temporary folder.",
        "timeout": "Seconds that a worker may be silent, or wait for a free GPU.",
    },
    "Recipe": {
        "input_metric": "Whiten by R, the second moment of a matrix's input.",
        "output_metric": "The output curvature C: from the whole vocabulary, the top K words, or the label.",
        "top_k": "K, for `output_metric: top-k`.",
        "probes": "The number of random probes for C, or `exact`.",
        "token_weights": "Weight tokens by the norm of their gradient.",
        "damping": "The ridge is relative to the mean diagonal entry, or to each channel's own.",
        "input_damping": "The ridge on R.",
        "output_damping": "The ridge on C.",
        "allocation": "How the budget is shared among the matrices.",
        "rank_floor": "The lowest adaptive rank, as a share of the break-even rank.",
        "round_ranks": "Multiples of 8 to 64, for matrices at least 192 wide.",
        "form": "Two factors, or the smaller pivot form.",
        "sequential": "Fit the layers in order, with a dense teacher and a compressed student.",
        "student_inputs": "Fit under the compressed model's inputs.",
        "correction": "Which targets are corrected for the error so far.",
        "correction_strength": "The share of the correction that is applied.",
        "correction_ridge": "The correction's absolute ridge. Unset: the input damping.",
        "residual_gap": "Also correct the gap between the two residual streams.",
        "anchor": "The teacher's share of the output projection's metric.",
        "qkv": "Q, K and V one by one, or as one Tucker tensor.",
        "qkv_whitening": "Whiten the Tucker tensor's input.",
        "balance": "How the Tucker tensor's slices are scaled.",
        "repeat_kv": "Repeat grouped K and V heads in the Tucker tensor.",
        "core": "The pattern of the Tucker core.",
        "sparsity_discount": "FTC's β.",
        "prune_rate": "FTC's α: the share of the core pruned in each round.",
        "refits": "Refits in each round of pruning.",
        "rotation_gain": "FTC's τ: what a 2:4 rotation must gain to be kept.",
        "refine_steps": "Steps for each layer, with `refine`.",
        "refine_rate": "The learning rate, with `refine`.",
        "remap_rows": "How `precision: remap` picks the rows to round.",
        "remap_keep": "How far `precision: remap` truncates. Default: (1 + keep) / 2.",
    },
}

# YAML 1.1 reads 1e-4 as a string, and a job reads that string as a number.
_EXPONENT = r"^(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"
_SHARE = {
    "type": ["number", "string"],
    "exclusiveMinimum": 0,
    "maximum": 1,
    "pattern": r"^((100(\.0*)?|\d\d?(\.\d*)?|\.\d+) *%|0?\.\d+|1(\.0*)?)$",
}
_BYTES = {
    "type": ["integer", "string", "null"],
    "exclusiveMinimum": 0,
    "pattern": r"^\d*\.?\d+ *(([kKmMgGtTpPeE][iI]?)?[bB](it)?)?$",
}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}


class _Generator(GenerateJsonSchema):
    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number"]}  # as in `label: 2024`

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": _EXPONENT}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        """Keeps the order, and renames the bounds that pydantic leaves as they are behind a validator."""
        if isinstance(value, dict):
            return {_BOUNDS.get(key, key): self.sort(item) for key, item in value.items()}
        return [self.sort(item) for item in value] if isinstance(value, list) else value


def _one_or_list(item: JsonSchemaValue, *others: JsonSchemaValue, **rules: Any) -> JsonSchemaValue:
    return {"anyOf": [item, {"type": "array", "items": item, **rules}, *others]}


def job_schema() -> JsonSchemaValue:
    schema, recipe = (model.model_json_schema(schema_generator=_Generator) for model in (Job, Recipe))
    sections, null = schema["$defs"], {"type": "null"}
    sections["Recipe"] = recipe
    for option in recipe["properties"].values():
        del option["default"]  # it depends on the method

    pattern = {"type": "string", "minLength": 1, "examples": ["all", "attention", "mlp", "qkv"]}
    schema["properties"] |= {
        "keep": _one_or_list(_SHARE, null, minItems=1, uniqueItems=True),
        "size": dict(_BYTES),
        "kv_keep": {"anyOf": [_SHARE, null]},
        "targets": _one_or_list(pattern, null),
        "exclude": _one_or_list(pattern),
        "options": {"$ref": "#/$defs/Recipe"},
    }
    sections["Cluster"]["properties"]["memory"] = dict(_BYTES)
    evaluation = sections["Evaluation"]["properties"]
    evaluation["data"] = _one_or_list(evaluation["data"]["items"])
    schema["oneOf"] = [{"required": [key], "properties": {key: {"not": null}}} for key in ("keep", "size")]

    for name, descriptions in _DESCRIPTIONS.items():
        section = sections.get(name, schema)
        section.pop("description", None)  # a docstring, for readers of the code
        for key, field in section["properties"].items():
            field["description"] = descriptions.get(key, "")
    return {"$schema": _Generator.schema_dialect, **schema, "title": "rankfold job"}
