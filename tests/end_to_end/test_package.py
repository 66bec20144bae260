"""The installed package is whole, and its command starts at once."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from support.tiny import write_job

ROOT = Path(__file__).parents[2]

COMMAND = """
import sys
from rankfold.cli import app

app(sys.argv[1:], standalone_mode=False)
print(sorted({"torch", "pydantic", "numpy", "rich", "matplotlib", "jinja2"} & set(sys.modules)))
"""


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    shutil.copytree(ROOT / "rankfold", tmp_path / "rankfold", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    files = {
        path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("rankfold/**/*") if path.is_file()
    }
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("rankfold/")} == files


def output_of(*words):
    return subprocess.check_output([sys.executable, "-c", COMMAND, *words], text=True).splitlines()


def test_help_imports_nothing_slow():
    *text, imported = output_of("--help")
    assert "schema" in "".join(text)
    assert imported == "[]"


def test_status_does_not_wait_for_torch(job, tmp_path):
    *text, imported = output_of("status", write_job(tmp_path / "job.yaml", job()))
    assert "started" in "".join(text)
    assert "torch" not in imported
