"""Runs rankfold as a real process, and watches its store."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

PATIENCE = 600


def wait_for(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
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


def _own_memory(pid, on_ray):
    """The peak so far. On Ray, the present size less the object store, which all processes share."""
    status = Path(f"/proc/{pid}/status").read_text()
    sizes = Counter({name: 1024 * int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", status)})
    # Not getrusage, whose peak starts from that of the process that forked it.
    return sizes["VmRSS"] - sizes["RssShmem"] if on_ray else sizes["VmHWM"]


def peak_usage(log, *args, scratch):
    """Runs a command; returns the peak resident bytes of it and of each worker, and of its scratch files."""
    resident, spilled = {}, 0
    with Command(log, *args) as command:
        while command.running:
            workers = command.workers()
            with suppress(OSError):
                for name, pid in ({"coordinator": command.process.pid} | workers).items():
                    resident[name] = max(resident.get(name, 0), _own_memory(pid, bool(workers)))
                files = Path(f"/proc/{command.process.pid}/fd").iterdir()
                sizes = [file.stat().st_size for file in files if file.readlink().is_relative_to(scratch)]
                spilled = max(spilled, sum(sizes))
            time.sleep(0.05)
        command.finish()
    return resident, spilled
