"""Which projections a job compresses."""

from fnmatch import fnmatchcase

from rankfold.config.job import Job
from rankfold.errors import InputError
from rankfold.models.structure import Group, Structure


def _matches(pattern: str, name: str, group: Group) -> bool:
    kinds = {
        "all": True,
        "attention": group.attention,
        "mlp": not group.attention,
        "qkv": group.attention and not group.closing,
    }
    # A glob may stand for any run of whole parts: `q_proj`, `layers.0` and `*.mlp.*` all match.
    # A vision-language model's layers also go by the names that its language model has alone.
    names = (name, name.replace(".language_model.", "."))
    return kinds.get(pattern, any(fnmatchcase(f".{known}.", f"*.{pattern}.*") for known in names))


def select_targets(job: Job, structure: Structure, layer_path: str) -> tuple[tuple[Group, ...], ...]:
    """Each layer's groups, cut down to their targeted members."""
    groups = {
        f"{layer_path}.{index}.{member.name}": group
        for index, layout in enumerate(structure.layouts)
        for group in layout.groups
        for member in group.members
    }

    def matching(field: str, patterns: list[str]) -> set[str]:
        found = set()
        for pattern in patterns:
            if not (names := {name for name, group in groups.items() if _matches(pattern, name, group)}):
                examples = ", ".join(name for name in groups if name.startswith(f"{layer_path}.0."))
                raise InputError(
                    f"{field}: `{pattern}` matches no projection. The first layer has {examples}"
                )
            found |= names
        return found

    chosen = matching("targets", job.target_patterns) - matching("exclude", job.exclude)
    if not chosen:
        raise InputError("exclude: it covers every target, so nothing is left to compress")
    layers = []
    for index, layout in enumerate(structure.layouts):
        names = {
            member.name for member in layout.projections if f"{layer_path}.{index}.{member.name}" in chosen
        }
        layers.append(tuple(kept for group in layout.groups if (kept := group.only(names)).members))
    return tuple(layers)
