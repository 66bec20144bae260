"""The key of every artifact, rooted in the checkpoint's content and the token ids.

A setting enters a key unless it is listed here as acting only later, so a new one is safe by default. A field
that the first release lacked must default to what that release did. It enters a key only at another value, so
adding one orphans no store.
"""

from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from functools import cache, cached_property
from typing import Any

from pydantic import BaseModel

from rankfold.data.sequences import Sequences
from rankfold.models.structure import Group
from rankfold.models.tables import Table
from rankfold.planning.plan import Budget, Plan
from rankfold.storage.hashing import artifact_key, tensor_digest
from rankfold.workers.table_statistics import roles

_AFTER_FIT = {"remap_rows", "remap_keep"}
_AFTER_ALLOCATION = _AFTER_FIT | {
    *("student_inputs", "correction", "correction_strength", "correction_ridge", "anchor"),
    *("qkv", "qkv_whitening", "balance", "repeat_kv", "core", "sparsity_discount", "prune_rate", "refits"),
    *("rotation_gain", "refine_steps", "refine_rate", "ridge_per_width"),
}
_OF_CHANNELS = {"channel_price", "gated_markup"}
_AFTER_SPECTRA = _AFTER_ALLOCATION | _OF_CHANNELS | {"rank_floor", "round_ranks", "form", "drop_channels"}
_AFTER_STATISTICS = _AFTER_SPECTRA | {"damping", "input_damping", "output_damping", "sequential"}
# The fields with a default that the first release put into every key. Never add to these.
_ALWAYS = {
    *("input_metric", "output_metric", "top_k", "probes", "token_weights", "damping", "input_damping"),
    *("output_damping", "allocation", "rank_floor", "round_ranks", "form", "sequential", "student_inputs"),
    *("correction", "correction_strength", "correction_ridge", "residual_gap", "anchor", "qkv"),
    *("qkv_whitening", "balance", "repeat_kv", "core", "sparsity_discount", "prune_rate", "refits"),
    *("rotation_gain", "refine_steps", "refine_rate", "remap_rows", "remap_keep", "rounding", "pivot"),
}


def settings(value: Any, without: Iterable[str] = ()) -> Any:
    """A recipe or a dataclass as plain values, without the later fields that stand at their defaults."""
    if isinstance(value, tuple):
        return [settings(item) for item in value]
    if isinstance(value, BaseModel):
        defaults = {name: field.default for name, field in type(value).model_fields.items()}
    elif is_dataclass(value):
        defaults = {field.name: field.default for field in fields(value)}
    else:
        return value
    return {
        name: settings(getattr(value, name))
        for name in defaults.keys() - set(without)
        if name in _ALWAYS or getattr(value, name) != defaults[name]
    }


def sequences_digest(sequences: Sequences) -> str:
    image_samples = [f"{sample.digest}{sample.extent}" for sample in sequences.image_samples.values()]
    return "".join([tensor_digest(sequences.tokens), *image_samples])


class Keys:
    def __init__(self, plan: Plan, model: Callable[[], str], tokens: str, guard: str | None = None) -> None:
        """`model` gives the model's key. It may wait for checksums, so it is called as late as can be."""
        self._plan, self._model = plan, model
        self._guard = guard
        self.statistics, self.spectrum = cache(self._statistics), cache(self._spectrum)
        self._data = [tokens, plan.job.calibration.seed]

    @cached_property
    def model(self) -> str:
        return self._model()

    def _key(self, kind: str, later: Iterable[str], **inputs: object) -> str:
        unused = () if self._plan.recipe.drop_channels else _OF_CHANNELS
        return artifact_key(kind, recipe=settings(self._plan.recipe, [*later, *unused]), **inputs)

    def _statistics(self, index: int, group: Group) -> str:
        data = self._data if self._plan.recipe.needs_statistics else None
        return self._key(
            "statistics", _AFTER_STATISTICS, model=self.model, data=data, layer=index, group=settings(group)
        )

    def _spectrum(self, index: int) -> str:
        statistics = [self.statistics(index, group) for group in self._plan.targets[index]]
        return self._key("spectrum", _AFTER_SPECTRA, statistics=statistics)

    def basis(self, index: int) -> str:
        return artifact_key("basis", spectrum=self.spectrum(index))

    def costs(self, index: int) -> str:
        return artifact_key("costs", spectrum=self.spectrum(index))

    def table_statistics(self, role: str) -> str:
        return self._key("statistics", _AFTER_STATISTICS, model=self.model, data=self._data, table=role)

    def table_rows(self, table: Table, bits: int) -> dict[range, str]:
        """A rounded table, slice by slice. It serves every budget that gives the table this width."""
        statistics = [self.table_statistics(role) for role in roles(table)]
        grid = {"bits": bits} | ({"symmetric": True} if self._plan.encoding_of(table.name).symmetric else {})
        return {
            rows: self._key(
                "table", _AFTER_SPECTRA, statistics=statistics, rows=[rows.start, rows.stop], **grid
            )
            for rows in self._plan.table_slices(table)
        }

    def allocation(self, budget: Budget) -> str:
        plan = self._plan
        spectra = [self.spectrum(index) for index in range(len(plan.targets))]
        size, encoding = plan.truncation_bytes(budget), settings(plan.encoding)
        further: dict[str, object] = {"tables": [table.name for table in plan.tables]} if plan.tables else {}
        if plan.mlps:  # which depends on settings that otherwise act only later
            further["mlps"] = list(plan.mlps)
        return self._key(
            "allocation",
            _AFTER_ALLOCATION,
            spectra=spectra,
            size=size,
            encoding=encoding,
            cache=plan.job.kv_keep,
            **further,
        )

    def fitted(self, budget: Budget) -> dict[int, str]:
        """For each layer that has targets."""
        data = self._data if self._plan.recipe.sequential else None
        root = self._key(
            "fit",
            _AFTER_FIT,
            allocation=self.allocation(budget),
            data=data,
            refine=self._plan.job.refine and [self._guard],
        )
        return {
            i: artifact_key("fitted", fit=root, layer=i)
            for i, groups in enumerate(self._plan.targets)
            if groups
        }

    def row_scores(self, budget: Budget) -> dict[int, str]:
        return {
            i: artifact_key("row-scores", fitted=key, data=self._data)
            for i, key in self.fitted(budget).items()
        }

    def final(self, budget: Budget) -> dict[int, str]:
        """The layers as they are exported."""
        if self._plan.job.precision != "remap":
            return self.fitted(budget)
        scores = self.row_scores(budget).items()
        return {index: self._key("remapped", (), scores=key, size=budget.size) for index, key in scores}
