"""Runs rankfold as a real process, and watches its store."""

import os
import re
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import psutil

PATIENCE = 600


def wait_for(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def markers(store):
    """Each published artifact, and what tells one write of it from another. A file's digest is no work."""
    found = {}
    for path in Path(store).glob("artifacts/*/*.json"):
        if path.parent.name != "digest":
            found[f"{path.parent.name}/{path.stem}"] = path.stat().st_mtime_ns
    return found


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_gone(processes):
    wait_for(lambda: not any(map(is_alive, processes)), "every process to end", 90)


class Command:
    def __init__(self, log, *args, prefix=(), **popen):
        self.log_path = Path(log)
        with self.log_path.open("w") as file:
            command = [*prefix, sys.executable, "-m", "rankfold", *map(str, args)]
            self.process = subprocess.Popen(command, stdout=file, stderr=file, **popen)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        family = self.family()
        self.process.kill()
        self.process.wait()
        for member in filter(is_alive, family):
            member.kill()

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def running(self):
        return self.process.poll() is None

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True) if self.running else []

    def workers(self):
        """The process of each rank, as last announced."""
        return {int(rank): int(pid) for rank, pid in re.findall(r"worker (\d+) is process (\d+)", self.log)}

    def until(self, condition, what):
        found = wait_for(lambda: condition() or not self.running, what)
        assert self.running, f"the command ended before {what}:\n{self.log}"
        return found

    def finish(self, status=0):
        assert self.process.wait(PATIENCE) == status, self.log
        assert "Traceback" not in self.log, self.log


@cache
def loopback_only():
    """The start of a command that runs in a network with loopback alone; None where none can be made."""
    prefix = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    prefix += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else None


def peak_usage(log, *args, scratch=None):
    """Runs a command; returns its peak resident bytes and the peak size of its scratch files."""
    resident = spilled = 0
    with Command(log, *args) as command:
        while command.running:
            try:
                # Not getrusage, whose peak starts from that of the process that forked it.
                status = Path(f"/proc/{command.process.pid}/status").read_text()
                resident = max([resident, *(1024 * int(kb) for kb in re.findall(r"VmHWM:\s+(\d+)", status))])
                files = Path(f"/proc/{command.process.pid}/fd").iterdir() if scratch else ()
                spilled = max(
                    spilled,
                    sum(f.stat().st_size for f in files if str(f.readlink()).startswith(str(scratch))),
                )
            except OSError:
                pass
            time.sleep(0.02)
        command.finish()
    return resident, spilled
