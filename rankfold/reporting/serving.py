"""The commands that serve an output."""

import shlex
from pathlib import PurePosixPath

from rankfold.reporting.report import Report


def _needs_code(report: Report) -> bool:
    changed = any(m.form != "dense" or m.bytes_after != m.bytes_before for m in report.matrices.values())
    stock = report.export or report.job.get("format") == "compressed-tensors"
    return report.job["trust_remote_code"] or (changed and not stock)


def serving_commands(report: Report, folder: str) -> list[str]:
    """For a POSIX shell. Any one of them serves the output that lies at `folder`."""
    fetch = ""
    if folder.startswith("s3://"):
        remote, folder = folder, PurePosixPath(folder).name
        fetch = f"aws s3 sync {shlex.quote(remote)} {shlex.quote(f'./{folder}')} && "
    # From another directory, a bare `out/model` would name a stranger's model on the hub, and trust its code.
    path = shlex.quote(folder if folder.startswith(("/", "./", "../")) else f"./{folder}")
    if not _needs_code(report):
        return [f"{fetch}vllm serve {path}"]
    engines = ["transformers"] + ["vllm"] * report.runs_in_vllm
    return [f"{fetch}{engine} serve {path} --trust-remote-code" for engine in engines]
