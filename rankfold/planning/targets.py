"""Which projections and tables a job compresses."""

from fnmatch import fnmatchcase

from rankfold.config.job import Job
from rankfold.errors import InputError
from rankfold.models.checkpoint import Checkpoint
from rankfold.models.structure import Group, Structure
from rankfold.models.tables import Table, find_tables
from rankfold.planning.stock import holds_table
from rankfold.workers.table_statistics import roles

_TABLES = ("embedding", "head")


def _is_named(pattern: str, name: str) -> bool:
    # A glob may stand for any run of whole parts: `q_proj`, `layers.0` and `*.mlp.*` all match.
    # A vision-language model's layers also go by the names that its language model has alone.
    names = (name, name.replace(".language_model.", "."))
    return any(fnmatchcase(f".{known}.", f"*.{pattern}.*") for known in names)


def _matches(pattern: str, name: str, group: Group) -> bool:
    kinds = {
        "all": True,
        "attention": group.attention,
        "mlp": not group.attention,
        "experts": bool(group.experts),
        "qkv": group.attention and not group.closing,
    }
    return kinds.get(pattern, pattern not in _TABLES and _is_named(pattern, name))


def _tables(job: Job, checkpoint: Checkpoint, named: set[str], excluded: set[str]) -> list[Table]:
    """`named` and `excluded` have roles. A tied table answers to both."""
    if named and not (job.precision in ("auto", "int4") and job.recipe.predicts_kl):
        raise InputError(
            f"targets: the {min(named)} can only be rounded, by its predicted KL; that needs `method: auto`, "
            "and `precision: auto` or `int4`"
        )
    everything = job.size is not None and job.precision == "auto" and "all" in job.target_patterns
    wanted = set(_TABLES) if everything else named
    found = find_tables(checkpoint) if wanted - excluded else []
    if job.is_stock:  # transformers cannot load a packed embedding in that layout, so it must be asked for
        asked = (table for table in found if not table.embedding or named.intersection(roles(table)))
        found = [
            table for table in asked if holds_table(checkpoint, table, 4 if job.precision == "int4" else 8)
        ]
    if lacking := named - excluded - {role for table in found for role in roles(table)}:
        runner = "vLLM does not run this model" if job.is_stock else "this model's code does not run"
        raise InputError(f"targets: {runner} with its {min(lacking)} packed; leave it out")
    return [
        table for table in found if wanted.intersection(roles(table)) and excluded.isdisjoint(roles(table))
    ]


def select_targets(
    job: Job, structure: Structure, checkpoint: Checkpoint
) -> tuple[tuple[tuple[Group, ...], ...], list[Table]]:
    """Each layer's groups, cut down to their targeted members; and the targeted tables."""
    path = checkpoint.layer_path
    groups = {
        f"{path}.{index}.{member.name}": group
        for index, layout in enumerate(structure.layouts)
        for group in layout.groups
        for member in group.members
    }
    modules = dict(zip(_TABLES, (checkpoint.embedding_name, checkpoint.head_name), strict=True))

    def matching(field: str, patterns: list[str]) -> set[str]:
        """The projections' names and the tables' roles. A glob that finds a projection leaves the tables."""
        found = set()
        for pattern in patterns:
            names = {name for name, group in groups.items() if _matches(pattern, name, group)} or {
                role for role, module in modules.items() if pattern == role or _is_named(pattern, module)
            }
            if not names:
                examples = ", ".join(name for name in groups if name.startswith(f"{path}.0."))
                raise InputError(
                    f"{field}: `{pattern}` matches no projection. The first layer has {examples}"
                )
            found |= names
        return found

    named, excluded = matching("targets", job.target_patterns), matching("exclude", job.exclude)
    if not named & groups.keys():
        raise InputError("targets: name some projections as well, such as `all` or `mlp`")
    if not (chosen := (named - excluded) & groups.keys()):
        raise InputError("exclude: it covers every target, so nothing is left to compress")
    layers = []
    for index, layout in enumerate(structure.layouts):
        names = {member.name for member in layout.projections if f"{path}.{index}.{member.name}" in chosen}
        layers.append(tuple(kept for group in layout.groups if (kept := group.only(names)).members))
    return tuple(layers), _tables(job, checkpoint, named.intersection(_TABLES), excluded)
