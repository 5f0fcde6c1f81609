"""cluster/slurm.sh under a real Slurm. On Debian: apt-get install slurmctld slurmd slurm-client."""

import re
import secrets
import shutil
from contextlib import contextmanager

import pytest

from flowbal.recipe.loader import dump_recipe
from tests.cluster.hosts import network, until
from tests.support import tiny
from tests.support.runs import metrics

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))), reason="needs Slurm"),
]
CONFIGURATION = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={local}/munge,cred_expire=5
StateSaveLocation={local}
SlurmdSpoolDir={local}
SlurmctldPidFile={local}/slurmctld.pid
SlurmdPidFile={local}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={nodes} CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2
"""
SLOW_AT_FIRST = """
import os, time

def reward(response, problem):
    time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ else 0.2)
    return len(response) % 2
"""


class Job:
    def __init__(self, hosts, nodes, recipe, *overrides):
        self.hosts, self.head, self.log, file = hosts, hosts.hosts[0], hosts.logs / "job.log", hosts.logs / "job.yaml"
        file.write_text(dump_recipe(recipe))
        self.log.touch()
        options = [f"--nodes={nodes}", f"--output={self.log}", "--parsable"]
        self.id = self.head.run("sbatch", *options, "cluster/slurm.sh", "train", file, *overrides).stdout.strip()

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.head.run("scontrol", "show", "job", self.id).stdout)[1]

    def says(self, text, times=1):
        until(lambda: self.log.read_text().count(text) >= times or self.ended(), self.hosts.output, 180)
        assert self.log.read_text().count(text) >= times, self.hosts.output()

    def ended(self):
        return self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING")

    def result(self):
        until(self.ended, self.hosts.output, 180)
        return self.field("JobState"), self.field("ExitCode"), int(self.field("Restarts"))


@contextmanager
def slurm(folder, *names):
    with network(folder) as hosts:
        key, configuration, local = folder / "munge.key", folder / "slurm.conf", hosts.local
        key.write_bytes(secrets.token_bytes(128))
        key.chmod(0o600)
        configuration.write_text(CONFIGURATION.format(local=local, nodes=",".join(names)))
        hosts.environment["SLURM_CONF"] = str(configuration)
        for host in map(hosts.boot, names):
            files = [f"--{name}-file={local}/munge.{name}" for name in ("pid", "log", "seed")]
            host.run("munged", "--force", f"--key-file={key}", f"--socket={local}/munge", *files)
            if host.name == "head":
                host.start("slurmctld", "-D")
            host.start("slurmd", "-D")
        idle = ["sinfo", "--noheader", "--partition=low", "--states=idle", "--responding", "--format=%D"]
        until(lambda: hosts.hosts[0].run(*idle, check=False).stdout.strip() == str(len(names)), hosts.output)
        yield hosts


@pytest.mark.parametrize("names", [["head"], ["head", "worker"]], ids=["one node", "two nodes"])
def test_a_preempted_job_saves_is_requeued_and_finishes(tiny_model, tmp_path, names):
    spread = ["cluster.placement=separate", f"learner.workers={len(names)}"]
    (tmp_path / "slow.py").write_text(SLOW_AT_FIRST)  # or the run would end before it is preempted
    slow = [f"reward={tmp_path / 'slow.py'}:reward", "grading.workers=1"]
    recipe = tiny.recipe(tiny_model, tmp_path / "run", "steps=8", "checkpoint.every=0", *spread, *slow)
    with slurm(tmp_path, *names) as hosts:
        job = Job(hosts, len(names), recipe)
        job.says("  reward")
        job.head.run("sbatch", "--partition=high", "--exclusive", "--output=/dev/null", "--wrap=true")
        assert job.result() == ("COMPLETED", "0:0", 1), hosts.output()
    saved = re.search(r"stopped after step (\d+), which is saved", job.log.read_text())[1]
    assert f"resuming at step {saved}:" in job.log.read_text()
    assert [row["step"] for row in metrics(tmp_path / "run")] == list(range(1, 9))


def test_a_failed_or_cancelled_job_is_not_requeued(tiny_model, tmp_path):
    recipe = tiny.recipe(tiny_model, tmp_path / "run", "steps=5000", "checkpoint.every=0")
    with slurm(tmp_path, "head") as hosts:
        too_many = ["learner.workers=999", "cluster={placement: separate, schedule_timeout_seconds: 1}"]
        failed = Job(hosts, 1, recipe, *too_many)
        assert failed.result() == ("FAILED", "1:0", 0), hosts.output()
        failed.says("the run asks for 1000 CPUs")

        cancelled = Job(hosts, 1, recipe)
        cancelled.says("  reward")
        cancelled.head.run("scancel", cancelled.id)
        state, _, restarts = cancelled.result()
        assert (state, restarts) == ("CANCELLED", 0)
