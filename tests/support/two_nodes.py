"""A user's session with a two-node cluster. test_service.py runs it in a network with loopback alone.

The second node has mounts of its own, under which the model's folder is empty.
"""

import json
import os
import secrets
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from support.processes import markers, wait_for

TOKEN = secrets.token_hex(16)
ADDRESS = "http://127.0.0.1:8265"


def rankfold(*args, token=TOKEN, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"}
    command = [sys.executable, "-m", "rankfold", *args, "--address", ADDRESS]
    done = subprocess.run(
        command,
        env=environment | ({"RAY_AUTH_TOKEN": token} if token else {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout.strip() if status == 0 else done.stderr


def kill(node):
    if node.poll() is None:
        for process in [*psutil.Process(node.pid).children(recursive=True), node]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def session(node, store):
    assert "token" in rankfold("submit", "job.yaml", token=None, status=2)
    first = rankfold("submit", "job.yaml")
    wait_for(lambda: markers(store), "the first artifact", 200)
    assert "stopped" in rankfold("cancel", first)
    published = markers(store)

    second = rankfold("resume", first)
    for path in Path().glob("*.txt"):
        path.unlink()  # the job has its own copy
    wait_for(lambda: len(markers(store)) > len(published) + 2, "more artifacts")
    kill(node)
    log = rankfold("logs", second, "--follow")
    jobs = json.loads(rankfold("status", "--json"))
    assert [(job["job"], job["state"]) for job in jobs] == [(first, "stopped"), (second, "succeeded")], log
    assert (jobs[0]["workers"], jobs[1]["workers"]) == (2, 1)
    assert "1 of 2 workers cannot see" in log
    assert "1 go on" in log
    assert published.items() <= markers(store).items()
    assert TOKEN not in log
    assert not any(TOKEN.encode() in path.read_bytes() for path in Path().glob("out*/**/*") if path.is_file())


def main():
    os.environ |= {
        "RAY_AUTH_TOKEN": TOKEN,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",
        "HOME": str(Path.cwd()),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    Path("ray_bootstrap_config.yaml").write_text("{}")
    from ray.cluster_utils import Cluster

    room = {"num_cpus": 1, "object_store_memory": 200_000_000}
    cluster = Cluster(
        initialize_head=True, head_node_args=room | {"include_dashboard": True, "dashboard_port": 8265}
    )
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none model && exec "$@"', "sh"]
    options = [f"--{name.replace('_', '-')}={value}" for name, value in room.items()]
    node = subprocess.Popen(
        [
            *hidden,
            "ray",
            "start",
            "--block",
            f"--address={cluster.address}",
            "--node-ip-address=127.0.0.1",
            *options,
        ],
        # `ray start` joins no cluster without this. The namespace keeps it on loopback.
        env=os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"},
    )
    try:
        session(node, Path("out.store"))
    finally:
        kill(node)
        cluster.shutdown()


if __name__ == "__main__":
    main()
