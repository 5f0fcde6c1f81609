"""Whole runs on two hosts, whose Ray nodes are started by cluster/node.py."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import flowbal
from tests.cluster.hosts import HEAD, network
from tests.support import tiny
from tests.support.runs import Launch, metrics

SPREAD = ["learner.workers=2", "rollout.workers=2", "cluster.placement=separate", "steps=6"]
WORKER_CPUS = "--num-cpus=3"  # Ray fills the larger node first: two samplers and a learner


@pytest.fixture
def hosts(tmp_path):
    with network(tmp_path) as made:
        made.boot("head").start_ray("--num-cpus=1", "--include-dashboard=false")
        made.boot("worker").start_ray(WORKER_CPUS)
        made.wait_for_ray(2)
        yield made


@pytest.fixture(scope="module")
def on_one_node(tiny_model, tmp_path_factory):
    return flowbal.train(tiny.recipe(tiny_model, tmp_path_factory.mktemp("one") / "run", *SPREAD))


def launch(hosts, model, folder, *overrides):
    """The reward's file is on the head's own disk."""
    head, reward = hosts.hosts[0], hosts.local / "rewards.py"
    shutil.copy(tiny.REWARD.rpartition(":")[0], head.from_outside(reward))
    recipe = tiny.recipe(model, folder, *SPREAD, f"reward={reward}:coin", f"cluster.address={HEAD}", *overrides)
    return Launch(recipe, wrapper=head.enter, environment=hosts.environment)


def assert_alike(*folders):
    """Within rounding, since a worker's number of threads depends on what else its node runs."""
    for key in ("step", "reward/mean", "response/tokens", "loss", "grad_norm"):
        ours, theirs = ([row[key] for row in metrics(folder)] for folder in folders)
        assert ours == pytest.approx(theirs, rel=1e-5)
    weights = (load_file(folder / "model" / "model.safetensors") for folder in folders)
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def nodes_of(folder):
    return {log.stem: re.findall(r"is process \d+ on (\w+)", log.read_text()) for log in Path(folder).glob("logs/*")}


@pytest.mark.long
def test_two_nodes_match_one_through_the_loss_of_the_worker(hosts, tiny_model, tmp_path, on_one_node):
    with launch(hosts, tiny_model, tmp_path / "run") as run:
        run.after_steps(2)
        hosts.hosts[1].kill()
        run.until(lambda: "resuming at step" in run.output, pause=0.2)
        hosts.boot("worker").start_ray(WORKER_CPUS)
        assert run.finish() == 0, run.output
    first = {"sampler-0": "worker", "sampler-1": "worker", "learner-0": "worker", "learner-1": "head"}
    assert nodes_of(run.folder) == {name: [node, node] for name, node in first.items()}
    faults = [row["faults/workers"] for row in metrics(run.folder)]
    assert faults[0] == 0 < faults[-1]
    assert_alike(run.folder, on_one_node)
    token = hosts.environment["RAY_AUTH_TOKEN"].encode()
    assert [path for path in tmp_path.rglob("*") if path.is_file() and token in path.read_bytes()] == []


@pytest.mark.long
def test_a_node_that_stays_away_ends_the_run_with_the_shortage(hosts, tiny_model, tmp_path):
    """Pitfall 27."""
    fewer = ["rollout.workers=1", "learner.workers=3", "steps=500", "cluster.schedule_timeout_seconds=30"]
    with launch(hosts, tiny_model, tmp_path / "run", *fewer) as run:
        run.until(lambda: nodes_of(run.folder), pause=0.2)
        hosts.hosts[1].kill()
        assert run.finish(seconds=150) == 1
    assert re.search(r"asks for 4 CPUs.* nodes have 1, ", run.output), run.output
