#!/usr/bin/env python3
"""Runs this machine as a node of a Ray cluster, until it is stopped. Every node needs the same RAY_AUTH_TOKEN.

cluster/node.py head   HOST:PORT [options of `ray start`]    HOST is this machine, as the others reach it
cluster/node.py worker HOST:PORT [options of `ray start`]    joins that head, once it is up
cluster/node.py wait   HOST:PORT NODES                       on a node: returns when that many have joined
"""

import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

PATIENCE_SECONDS = 300
SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or Ray reports that it does not report
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray finds its address with a socket aimed at a public DNS server
    "RAY_JOB_STOP_WAIT_TIME_S": "600",  # for a run to save after `ray job stop`
}


def head(host: str, port: int, options: list[str]) -> None:
    from ray._private import services

    # Ray's API server asks the clouds' metadata servers where it is, unless its HOME has this file. Only that
    # process gets the private HOME, since jobs and workers need the real one for their caches.
    with tempfile.TemporaryDirectory(prefix="flowbal-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        services.start_api_server = patch.dict(os.environ, HOME=home)(services.start_api_server)
        start("--head", f"--node-ip-address={host}", f"--port={port}", "--dashboard-host=127.0.0.1", *options)


def worker(host: str, port: int, options: list[str]) -> None:
    from ray._private import ray_constants

    own_address = wait_for_head(host, port)
    ray_constants.ENABLE_RAY_CLUSTER = True  # `ray start` takes the setting above for a ban on joining
    start(f"--address={host}:{port}", f"--node-ip-address={own_address}", *options)


def wait(host: str, port: int, nodes: int) -> None:
    import ray

    wait_for_head(host, port)
    ray.init(f"{host}:{port}", logging_level="ERROR")
    until(lambda: sum(node["Alive"] for node in ray.nodes()) >= nodes, f"fewer than {nodes} nodes have joined")


def start(*options: str) -> None:
    from ray.scripts import scripts

    scripts.start(["--block", *options])


def wait_for_head(host: str, port: int) -> str:
    """Returns this machine's address, as the head sees it."""

    def knock() -> str | None:
        try:
            with socket.create_connection((host, port), timeout=5) as connection:
                return connection.getsockname()[0]
        except OSError:
            return None

    return until(knock, f"no head answers at {host}:{port}")


def until(condition: Callable[[], Any], complaint: str) -> Any:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"{complaint} after {PATIENCE_SECONDS} s")
        time.sleep(0.5)
    return result


def main(arguments: list[str]) -> None:
    role, address, *rest = arguments if len(arguments) > 1 else ["", ""]
    name, _, port = address.rpartition(":")
    if not (name and port.isdigit() and (role in ("head", "worker") or (role == "wait" and "".join(rest).isdigit()))):
        sys.exit(__doc__)
    if not os.environ.get("RAY_AUTH_TOKEN"):
        sys.exit("set RAY_AUTH_TOKEN to the same secret on every node; `openssl rand -hex 32` makes one")
    try:
        host = socket.gethostbyname(name)
    except OSError as error:
        sys.exit(f"cannot resolve {name}: {error.strerror}")
    os.environ.update(SETTINGS)  # before Ray is imported
    if role == "wait":
        return wait(host, int(port), int(rest[0]))
    if "SLURM_JOB_ID" in os.environ:
        # Slurm signals a job's every process at once, and Ray must outlive the run's save. Children inherit this.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    return (head if role == "head" else worker)(host, int(port), rest)


if __name__ == "__main__":
    main(sys.argv[1:])
