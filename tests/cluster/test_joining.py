"""Getting onto a cluster: its token, `ray job submit`, what it exposes, and the files that describe one."""

import importlib.util
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from ruamel.yaml import YAML

from flowbal.errors import InputError
from flowbal.recipe.loader import dump_recipe, load_recipe
from flowbal.run import cluster
from tests.cluster.hosts import ADDRESSES, HEAD, NODE, ROOT, network
from tests.support import tiny
from tests.support.runs import metrics


def test_a_node_does_not_start_without_a_token():
    done = subprocess.run([sys.executable, NODE, "head", "127.0.0.1:6379"], env={}, capture_output=True, text=True)
    assert done.returncode == 1 and "set RAY_AUTH_TOKEN" in done.stderr


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        recipe = tiny.recipe("model", "run", f"cluster.address=127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(InputError, match="no Ray cluster answers"), cluster.connect(recipe):
            pass


def test_gpu_memory_is_that_of_the_largest_card(monkeypatch):
    from ray._private.thirdparty import pynvml

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: [2e9, 80e9][index])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: SimpleNamespace(total=handle))
    assert cluster._largest_local_gpu() == 80e9


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_an_example_is_a_valid_recipe(path):
    assert load_recipe(path).output_dir == f"runs/{path.stem.partition('-')[2]}"


def test_the_rayjob_fits_its_recipe_and_the_pinned_ray():
    job = YAML(typ="safe").load(ROOT / "cluster" / "rayjob.yaml")["spec"]
    _, _, file, *overrides = job["entrypoint"].split()
    recipe = load_recipe(ROOT / Path(file).relative_to("/opt/flowbal"), overrides)
    [group] = job["rayClusterSpec"]["workerGroupSpecs"]
    [container] = group["template"]["spec"]["containers"]
    wanted = recipe.learner.workers + recipe.rollout.workers * recipe.rollout.tensor_parallel
    assert wanted == group["replicas"] * int(container["resources"]["limits"]["nvidia.com/gpu"])
    assert any(Path(recipe.output_dir).is_relative_to(mount["mountPath"]) for mount in container["volumeMounts"])
    assert f"ray=={job['rayClusterSpec']['rayVersion']}" in (ROOT / "requirements.txt").read_text().split()


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    if not (importlib.util.find_spec("aiohttp_cors") and shutil.which("strace")):
        pytest.skip("needs ray[default] and strace")
    with network(tmp_path_factory.mktemp("jobs")) as made:
        trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto", "-o", made.logs / "calls"]
        made.boot("head").start_ray(wrapper=trace)
        made.wait_for_ray(1)
        yield made


def submit(hosts, model, *overrides):
    (project := hosts.logs / "project").mkdir(exist_ok=True)
    shutil.copy(tiny.REWARD.rpartition(":")[0], project)
    (project / "recipe.yaml").write_text(dump_recipe(tiny.recipe(model, "runs/relative", "reward=rewards.py:coin")))
    command = ["ray", "job", "submit", "--address=http://127.0.0.1:8265", f"--working-dir={project}", "--"]
    arguments = ["env", "RAY_AUTH_MODE=token", *command, "flowbal", "train", "recipe.yaml", *overrides]
    return hosts.hosts[0].run(*arguments, check=False, seconds=240)


@pytest.mark.long
def test_a_submitted_job_trains_and_nothing_is_aimed_outside(hosts, tiny_model):
    done = submit(hosts, tiny_model, f"output_dir={hosts.logs / 'run'}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [row["step"] for row in metrics(hosts.logs / "run")] == [1, 2, 3]
    aims = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', (hosts.logs / "calls").read_text())
    assert {ADDRESSES["head"]} <= set(aims) <= {ADDRESSES["head"], "127.0.0.1", "::1"}


@pytest.mark.long
def test_a_submitted_job_does_not_train_into_rays_temporary_folder(hosts, tiny_model):
    done = submit(hosts, tiny_model)
    assert done.returncode == 1 and "give an absolute path on shared storage" in done.stdout


@pytest.mark.long
def test_the_dashboard_listens_on_loopback_only(hosts):
    assert re.findall(r"(\S+):8265\s", hosts.hosts[0].run("ss", "-ltn").stdout) == ["127.0.0.1"]


@pytest.mark.long
@pytest.mark.parametrize("token", ["--unset=RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN=mistyped"])
def test_a_run_without_the_clusters_token_is_told_so(hosts, tiny_model, tmp_path, token):
    (file := tmp_path / "recipe.yaml").write_text(dump_recipe(tiny.recipe(tiny_model, tmp_path / "run")))
    done = hosts.hosts[0].run("env", token, "flowbal", "train", file, f"cluster.address={HEAD}", check=False)
    assert done.returncode == 2 and "needs its token in RAY_AUTH_TOKEN" in done.stderr, done.stderr
