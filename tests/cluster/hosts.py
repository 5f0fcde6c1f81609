"""Machines made of namespaces: each has its own name, network, processes and local disk, and no route outside."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
NODE = ROOT / "cluster" / "node.py"
ADDRESSES = {name: f"10.77.0.{i + 1}" for i, name in enumerate(["head", "worker", "third", "fourth"])}
HEAD = f"{ADDRESSES['head']}:6379"
UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
# The shell is the host's first process: all others die with it, and it ends when the test's pipe closes.
BOOT = """set -e; echo "$0" > /proc/sys/kernel/hostname; ip link set lo up
mount --bind "$1/hosts" /etc/hosts; [ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf
mount -t tmpfs none "$1"; echo up; cat; exit"""


def until(condition, explain, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.3)
    return result


class Host:
    def __init__(self, name, network):
        self.name, self.network, self.started = name, network, []
        self.log = network.logs / f"{name}-{len(network.hosts)}.log"
        command = [*UNSHARE, "bash", "-c", BOOT, name, network.local]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline() == b"up\n"
        self.pid = psutil.Process(self.holder.pid).children()[0].pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--pid", "env", f"--chdir={ROOT}"]

    def run(self, *command, check=True, seconds=120):
        done = subprocess.run(
            [*self.enter, *map(str, command)],
            env=self.network.environment,
            capture_output=True,
            text=True,
            timeout=seconds,
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def start(self, *command):
        with self.log.open("a") as log:
            entered = [*self.enter, *map(str, command)]
            self.started.append(subprocess.Popen(entered, env=self.network.environment, stdout=log, stderr=log))
        return self.started[-1]

    def start_ray(self, *options, wrapper=()):
        role = "head" if self.name == "head" else "worker"
        node = self.start(*wrapper, NODE, role, HEAD, f"--object-store-memory={100 << 20}", *options)
        # One at a time: Ray gives a node 30 s to start, and these share their cores.
        until(lambda: "--block" in self.log.read_text() or node.poll() is not None, self.network.output)

    def from_outside(self, path):
        """Where the test finds a path of this host's."""
        return Path(f"/proc/{self.pid}/root{path}")

    def kill(self):
        self.holder.kill()
        for process in (self.holder, *self.started):
            process.wait(30)


class Network:
    def __init__(self, local, logs):
        self.local, self.logs, self.hosts = local, logs, []
        (local / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in ADDRESSES.items()))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "GLOO_", "SLURM_"))}
        self.environment = inherited | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TMPDIR": str(local),
            "OMP_WAIT_POLICY": "PASSIVE",  # each host takes all the cores for its own
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }

    def boot(self, name):
        """The head comes first, and holds the switch."""
        self.hosts.append(host := Host(name, self))
        head, cable = self.hosts[0], f"cable{len(self.hosts)}"
        if host is head:
            head.run("ip", "link", "add", "eth0", "address", "02:00:00:00:00:01", "type", "bridge")
        else:
            ends = [cable, "netns", head.pid, "type", "veth", "peer", "name", "eth0", "netns", host.pid]
            subprocess.run(["ip", "link", "add", *map(str, ends)], check=True)
            head.run("ip", "link", "set", cable, "master", "eth0", "up")
        host.run("ip", "address", "add", f"{ADDRESSES[name]}/24", "dev", "eth0")
        host.run("ip", "link", "set", "eth0", "up")
        return host

    def wait_for_ray(self, nodes):
        waiting = self.hosts[0].start(NODE, "wait", HEAD, nodes)
        until(lambda: any(process.poll() is not None for host in self.hosts for process in host.started), self.output)
        assert waiting.poll() == 0, self.output()

    def output(self):
        return "\n".join(path.read_text() for path in sorted(self.logs.glob("*.log")))


@contextmanager
def network(logs):
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    if not tools or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs root, namespaces and iproute2")
    with tempfile.TemporaryDirectory(dir="/tmp") as local:  # short, since Ray's sockets go in it
        made = Network(Path(local), logs)
        try:
            yield made
        finally:
            for host in made.hosts:
                host.kill()
