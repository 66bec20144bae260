"""The job's JSON Schema: what may be written in a file, which is more than the fields' types say."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from rankfold.config.job import Job
from rankfold.config.recipe import Recipe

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


def _retype(section: JsonSchemaValue, types: dict[str, JsonSchemaValue]) -> None:
    for key, accepted in types.items():
        section["properties"][key] = accepted | {"description": section["properties"][key]["description"]}


def job_schema() -> JsonSchemaValue:
    schema, recipe = (model.model_json_schema(schema_generator=_Generator) for model in (Job, Recipe))
    sections, null = schema["$defs"], {"type": "null"}
    sections["Recipe"] = recipe
    for option in recipe["properties"].values():
        del option["default"]  # it depends on the method

    pattern = {
        "type": "string",
        "minLength": 1,
        "examples": ["all", "attention", "mlp", "qkv", "embedding", "head"],
    }
    _retype(
        schema,
        {
            "keep": _one_or_list(_SHARE, null, minItems=1, uniqueItems=True),
            "size": _one_or_list(
                _BYTES | {"type": ["integer", "string"]}, null, minItems=1, uniqueItems=True
            ),
            "kv_keep": {"anyOf": [_SHARE, null]},
            "targets": _one_or_list(pattern, null),
            "exclude": _one_or_list(pattern),
            "options": {"$ref": "#/$defs/Recipe"},
        },
    )
    _retype(sections["Cluster"], {"memory": _BYTES, "device_memory": _BYTES})
    evaluation = sections["Evaluation"]
    _retype(
        evaluation, {key: _one_or_list(evaluation["properties"][key]["items"]) for key in ("data", "tasks")}
    )
    schema["oneOf"] = [{"required": [key], "properties": {key: {"not": null}}} for key in ("keep", "size")]

    for section in (schema, *sections.values()):
        section.pop("description", None)  # a docstring, for readers of the code
    return {"$schema": _Generator.schema_dialect, **schema, "title": "rankfold job"}
