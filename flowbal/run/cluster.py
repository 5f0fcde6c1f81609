"""Joins the recipe's Ray cluster, or starts a private one that talks to nothing beyond loopback."""

import logging
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants
from ray.exceptions import AuthenticationError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from flowbal.errors import InputError
from flowbal.recipe.schema import Recipe

PRIVATE_CPUS = 64  # logical: nothing is started for them, and placement never waits for one
PRIVATE_OBJECT_STORE_BYTES = 2 << 30
ANSWER_SECONDS = 20
JOB_COPIES = "/runtime_resources/working_dir_files/"  # where `ray job submit --working-dir` runs a job


@dataclass(frozen=True)
class Connection:
    private_folder: str | None  # set if the cluster is this machine alone, and this run's own
    gpus: int
    gpu_bytes: float | None = None  # of one GPU, if the driver software tells


@contextmanager
def connect(recipe: Recipe) -> Iterator[Connection]:
    address, folder = recipe.cluster.address or os.environ.get("RAY_ADDRESS"), None
    if JOB_COPIES in recipe.output_dir:
        raise InputError(
            f"output_dir: {recipe.output_dir} is in Ray's temporary copy of the job's working directory, "
            "which is deleted with the job; give an absolute path on shared storage"
        )
    with ExitStack() as stack:
        if not ray.is_initialized():
            if threading.current_thread() is threading.main_thread():  # Ray puts in a handler, and leaves it there
                stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            # Ray would report each dead worker at length, ahead of our own line about it.
            stack.enter_context(patch.object(ray._private.worker, "_worker_logs_enabled", False))
            if address:
                stack.callback(ray.shutdown)
                _join(address)
            else:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="flowbal-", ignore_cleanup_errors=True))
                _start_private(Path(folder), stack)
                stack.enter_context(_ending_private(folder))
        gpus = int(ray.cluster_resources().get("GPU", 0))
        yield Connection(folder, gpus, _gpu_bytes() if gpus else None)


def _gpu_bytes() -> float | None:
    node = next(node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU"))
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    try:
        probe = ray.remote(_largest_local_gpu).options(num_cpus=0, scheduling_strategy=there).remote()
        return ray.get(probe, timeout=ANSWER_SECONDS)
    except RayError:
        return None


def _largest_local_gpu() -> float:
    """NVML makes no CUDA context. It also lists GPUs that Ray was not given, such as a small one for the display."""
    from ray._private.thirdparty import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return float(max(pynvml.nvmlDeviceGetMemoryInfo(handle).total for handle in handles))


def _join(address: str) -> None:
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit() and "://" not in host:  # Ray would try for many minutes
            socket.create_connection((host.strip("[]"), int(port)), ANSWER_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except AuthenticationError:
        raise InputError(f"cluster.address: the cluster at {address} needs its token in RAY_AUTH_TOKEN") from None
    except RuntimeError as error:
        raise InputError(f"cluster.address: cannot join {address}; run flowbal on one of its nodes: {error}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cluster.address: no Ray cluster answers at {address}: {error}") from None


def _start_private(folder: Path, stack: ExitStack) -> None:
    # Even with usage statistics off, Ray asks the clouds' metadata servers where it is, unless HOME has this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    # Ray reads its token once for each process, so the first one stays.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    settings = {
        "RAY_AUTH_MODE": "token",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this is what keeps Ray on 127.0.0.1
        "RAY_process_group_cleanup_enabled": "1",  # a killed sampler takes its engine's processes with it
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    stack.enter_context(patch.dict(os.environ, settings))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # With the dashboard's packages installed, Ray would start an agent that collects and serves metrics.
    no_metrics = patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError())
    with patch.dict(os.environ, HOME=str(folder)), no_metrics, _deaf_to_sigterm():
        ray.init(
            "local",
            num_cpus=PRIVATE_CPUS,
            object_store_memory=PRIVATE_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
            _temp_dir=str(folder),
        )


@contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """Processes started in here stay deaf. Schedulers signal a job's every process, and ours must live to save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _ending_private(folder: str) -> Iterator[None]:
    node = ray._private.worker._global_node
    daemons = [psutil.Process(process.pid) for _, process in node.live_processes()]

    def family() -> list[psutil.Process]:
        living = filter(psutil.Process.is_running, daemons)
        return daemons + [child for daemon in living for child in daemon.children(recursive=True)]

    # If this process is killed, Ray's agents linger and its folder stays. The janitor hears the pipe close.
    script = 'read line; kill -9 "$@"; sleep 1; rm -rf "$0"'
    command = ["sh", "-c", script, folder, *(str(process.pid) for process in family())]
    janitor = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        yield
    finally:
        processes = family()
        node.kill_all_processes = lambda **_: None  # it would wait for SIGTERM to be heard
        ray.shutdown()
        janitor.kill()
        janitor.communicate()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(daemons, timeout=10)
