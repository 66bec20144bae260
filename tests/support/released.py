"""The jobs of an archive in `released/`."""

import json
from pathlib import Path

from rankfold.config.recipe import Recipe


def as_it_ran(job):
    """With the defaults that have improved since set back, as the changelog says."""
    recorded = json.loads(Path(job["output"], "report.json").read_text())
    changed = ("drop_channels", "ridge_per_width", "gated_markup")
    options = {name: recorded["recipe"].get(name, Recipe.model_fields[name].default) for name in changed}
    return job | {"precision": recorded["job"]["precision"], "options": job.get("options", {}) | options}
