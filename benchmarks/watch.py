"""Time and peak memory of a command, with every process that it starts."""

import os
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

_SAMPLE_SECONDS, _SAMPLES_PER_LISTING = 0.05, 20


def _resident(processes):
    """Libraries and Ray's object store are mapped by many processes, and count once."""
    private = shared = 0
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            private, shared = private + memory.rss - memory.shared, max(shared, memory.shared)
    return private + shared


def _sample(root, ended, peak):
    with suppress(psutil.NoSuchProcess):
        while True:
            family = [root, *root.children(recursive=True)]
            for _ in range(_SAMPLES_PER_LISTING):
                peak[0] = max(peak[0], _resident(family))
                if ended.wait(_SAMPLE_SECONDS):
                    return


def watch(command, log):
    """Returns the exit status and the measures. What the command prints goes to `log`."""
    # Ray's workers, too, must find this package.
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    ended, peak, started = threading.Event(), [0], time.perf_counter()
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | {"PYTHONPATH": path}
        ) as child,
    ):
        sampler = threading.Thread(target=_sample, args=(psutil.Process(child.pid), ended, peak), daemon=True)
        sampler.start()
        status, seconds = child.wait(), time.perf_counter() - started
    ended.set()
    sampler.join()
    return status, {"process_seconds": seconds, "host_peak": peak[0]}
