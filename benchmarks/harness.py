"""Runs each case in a process of its own, so that its peaks are its own, and keeps each result at once."""

import hashlib
import json
import re
import shutil
import sys
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from benchmarks.machine import describe_machine
from benchmarks.watch import watch


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
    return "" if value is None else str(value)


def gigabytes(count):
    return None if count is None else count / 1e9


class Bench:
    """A case's result is None where it failed or `--only` left it out."""

    def __init__(self, suite, options):
        self.suite, self.options, self.work = suite, options, options.work.resolve()
        self.folder = self.work / suite
        self.scratch = self.folder / "scratch"  # empty when a case starts
        self.machine = describe_machine()
        self.cases, self.tables, self.failed = {}, {}, []
        self.headlines = {}  # further keys of the JSON
        self.folder.mkdir(parents=True, exist_ok=True)
        print("; ".join(f"{name} {value}" for name, value in self.machine.items() if value))

    def call(self, name, function, prepare=None, **arguments):
        """Calls a function that returns a dict. `prepare` makes its inputs, and is not measured."""
        target, answer = f"{function.__module__}:{function.__name__}", self.scratch / "answer.json"
        command = ["-m", "benchmarks.child", target, json.dumps(arguments), str(answer)]
        return self.python(name, command, prepare, answer)

    def python(self, name, command, prepare=None, answer=None):
        """Runs the interpreter with these arguments."""
        setting = hashlib.sha256(json.dumps([command, self.machine]).encode()).hexdigest()[:8]
        path = self.folder / f"{re.sub(r'[^a-zA-Z0-9+@-]+', '_', name)}-{setting}.json"
        wanted = any(fnmatchcase(name, pattern) for pattern in self.options.only)
        if wanted and (self.options.fresh or not path.exists()) and name not in self.cases:
            path.unlink(missing_ok=True)
            self._run(name, command, prepare, answer, path)
        self.cases[name] = json.loads(path.read_text()) if path.exists() else None
        return self.cases[name]

    def _run(self, name, command, prepare, answer, path):
        print(f"{name} ...", end=" ", file=sys.stderr, flush=True)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        if prepare:
            prepare()
        log, started = path.with_suffix(".log"), datetime.now(UTC).isoformat(timespec="seconds")
        status, usage = watch([sys.executable, *command], log)
        if status:
            self.failed.append(name)
            print(f"failed with status {status}; see {log}", file=sys.stderr)
        else:
            found = json.loads(answer.read_text()) if answer else {}
            usage["host_peak"] = max(usage["host_peak"], found.pop("own_peak", 0))
            draft = self.scratch / path.name
            draft.write_text(json.dumps({"started": started} | usage | found))
            draft.replace(path)
            print(f"{usage['process_seconds']:.1f} s", file=sys.stderr)
        shutil.rmtree(self.scratch)

    def table(self, title, rows):
        """Prints dicts as Markdown, without the columns that are empty."""
        self.tables[title] = rows
        columns = list({name: None for row in rows for name in row})
        columns = [name for name in columns if any(row.get(name) is not None for row in rows)]
        lines = [columns, ["---"] * len(columns), *([_cell(row.get(c)) for c in columns] for row in rows)]
        if rows:
            print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)

    def finish(self):
        """Returns the exit status."""
        path = self.options.json or self.work / f"{self.suite}.json"
        content = {
            **self.headlines,
            "machine": self.machine,
            "options": vars(self.options),
            "tables": self.tables,
            "cases": {name: result for name, result in self.cases.items() if result},
            "failed": self.failed,
        }
        path.write_text(json.dumps(content, indent=1, default=str))
        print(f"\nWrote {path}", *(f"FAILED: {name}" for name in self.failed), sep="\n")
        return int(bool(self.failed))
