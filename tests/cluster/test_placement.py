"""Placement on real Ray clusters with logical GPUs, started by cluster/node.py."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from tests.cluster.hosts import ADDRESSES, HEAD, Network, network

NAMES = [f"GPU-{letter}" for letter in "abcdefgh"]  # as a scheduler may give them: not their places on the node


@dataclass
class Cluster:
    hosts: Network
    driver: subprocess.Popen
    gpus: list[tuple[str, str]]

    def place(self, learners, samplers, width, *overrides, spawn=False):
        sizes = [f"learner.workers={learners}", f"rollout={{workers: {samplers}, tensor_parallel: {width}}}"]
        files = [f"model.name={self.hosts.logs}", f"output_dir={self.hosts.logs / 'run'}"]
        print(json.dumps([[*sizes, *files, *overrides], spawn]), file=self.driver.stdin, flush=True)
        return json.loads(self.driver.stdout.readline())

    def check(self, learners, samplers, width, shared, spawn=False):
        """Each case fills the cluster, so a role's GPUs, or both roles' together, are all of them exactly once."""
        found = self.place(learners, samplers, width, spawn=spawn)
        used = {role: [(node, gpu) for node, gpus in found[role] for gpu in gpus] for role in ("learner", "sampler")}
        assert found["shared"] == shared
        assert [len(gpus) for _, gpus in found["learner"] + found["sampler"]] == [1] * learners + [width] * samplers
        if shared:
            assert sorted(used["learner"]) == self.gpus
            assert used["sampler"] == used["learner"][: samplers * width]  # the order that `neighbours` promises
        else:
            assert sorted(used["learner"] + used["sampler"]) == self.gpus
        return found


@contextmanager
def cluster(folder, nodes, gpus):
    (folder / "config.json").touch()
    with network(folder) as hosts:
        hosts.environment["CUDA_VISIBLE_DEVICES"] = ",".join(NAMES[:gpus])
        for name in list(ADDRESSES)[:nodes]:
            hosts.boot(name).start_ray(f"--num-gpus={gpus}", *["--include-dashboard=false"] * (name == "head"))
        hosts.wait_for_ray(nodes)
        command, pipe = [*hosts.hosts[0].enter, "python", "tests/cluster/seats.py", HEAD], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=hosts.environment) as driver:
            try:
                yield Cluster(hosts, driver, sorted((host.name, gpu) for host in hosts.hosts for gpu in NAMES[:gpus]))
            finally:
                driver.kill()


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("eight"), nodes=1, gpus=8) as made:
        yield made


@pytest.fixture(scope="module")
def thirty_two(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("thirty-two"), nodes=4, gpus=8) as made:
        yield made


def test_one_gpu_is_shared_and_cannot_be_split(tmp_path):
    with cluster(tmp_path, nodes=1, gpus=1) as one:
        one.check(1, 1, 1, shared=True)
        refusal = one.place(1, 1, 1, "cluster={placement: separate, schedule_timeout_seconds: 0.5}")["RunError"]
        assert "asks for 2 GPUs" in refusal and "nodes have 1, of which 1 are free" in refusal


@pytest.mark.parametrize(
    ("learners", "samplers", "width", "shared"),
    [(4, 4, 1, False), (2, 3, 2, False), (8, 8, 1, True), (8, 2, 4, True), (8, 2, 3, True)],
)
def test_eight_gpus(eight, learners, samplers, width, shared):
    eight.check(learners, samplers, width, shared)


def test_a_worker_sees_its_own_gpus_and_the_users_home(eight):
    found = eight.check(8, 4, 2, shared=True, spawn=True)
    for role in ("learner", "sampler"):
        assert found[f"last {role}"] == {
            "CUDA_VISIBLE_DEVICES": ",".join(found[role][-1][1]),
            "HOME": os.environ["HOME"],
        }


def test_too_few_gpus_fail_in_time_and_hold_nothing(eight):
    """Pitfall 23."""
    started = time.monotonic()
    refusal = eight.place(6, 2, 2, "cluster={placement: separate, schedule_timeout_seconds: 1}")["RunError"]
    assert time.monotonic() - started < 10
    assert "asks for 10 GPUs, up to 2 together on a node, for 6 learners and 2 samplers" in refusal
    assert "nodes have 8, of which 8 are free" in refusal
    eight.check(4, 4, 1, shared=False)


@pytest.mark.long
@pytest.mark.parametrize(
    ("learners", "samplers", "width", "shared"),
    [(16, 16, 1, False), (12, 5, 4, False), (20, 4, 3, False), (32, 32, 1, True), (32, 4, 8, True)],
)
def test_four_nodes_of_eight_gpus(thirty_two, learners, samplers, width, shared):
    thirty_two.check(learners, samplers, width, shared)


@pytest.mark.long
def test_an_engine_never_spans_nodes(thirty_two):
    refusal = thirty_two.place(1, 1, 16, "cluster.schedule_timeout_seconds=1")["RunError"]
    assert "asks for 17 GPUs, up to 16 together on a node" in refusal and "nodes have 8 + 8 + 8 + 8" in refusal


@pytest.mark.long
@pytest.mark.parametrize("key", ["output_dir", "model.name", "method.name"])
def test_a_file_on_the_heads_own_disk_is_refused(thirty_two, key):
    head, *others = thirty_two.hosts.hosts
    local = thirty_two.hosts.local
    head.run("touch", local / "config.json", local / "method.py")
    for host in others:
        host.run("mkdir", "-p", local / "logs")  # a folder of the same name is not enough
    value = f"{local}/method.py:Method" if key == "method.name" else local
    # Whichever nodes the last learner and the last sampler get, one of them is not the head.
    refusal = thirty_two.place(24, 1, 8, f"{key}={value}", spawn=True)["InputError"]
    assert refusal.startswith(f"{key}: node ") and f"cannot see {local}" in refusal and "shared storage" in refusal
