"""The jobs of an archive in `released/`."""

import json
from pathlib import Path

from rankfold.config.recipe import Recipe


def as_it_ran(job):
    """With the defaults that have improved since set back, as the changelog says."""
    recorded = json.loads(Path(job["output"], "report.json").read_text())
    earlier = {name: Recipe.model_fields[name].default for name in ("drop_channels", "ridge_per_width")}
    options = {name: value for name, value in earlier.items() if name not in recorded["recipe"]}
    return job | {"precision": recorded["job"]["precision"], "options": job.get("options", {}) | options}
