"""Reserves a layout's resources on the cluster, and starts workers in their seats."""

import asyncio
import os
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from flowbal.errors import RunError
from flowbal.run.cluster import Connection
from flowbal.run.layout import Layout, Seat
from flowbal.run.remote import Worker

QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # an engine never spans nodes
}
# Otherwise glibc returns each large tensor's pages to the kernel, and faulting them in again doubles a CPU step.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 32),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 33),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Placement:
    def __init__(self, layout: Layout, connection: Connection, timeout_seconds: float, logs: Path) -> None:
        self.layout, self.connection, self.timeout_seconds, self.logs = layout, connection, timeout_seconds, logs
        self.workers: list[Worker] = []
        self.group = placement_group(layout.bundles, strategy="PACK")

    async def ready(self) -> None:
        # A private cluster will never grow, so there is nothing to wait for.
        hopeless = self.connection.private_folder and self._wanted("GPU") > self.connection.gpus
        try:
            async with asyncio.timeout(0 if hopeless else self.timeout_seconds):
                while ray.util.placement_group_table(self.group)["state"] != "CREATED":
                    await asyncio.sleep(0.05)
        except TimeoutError:
            raise RunError(self._shortage()) from None

    async def spawn(self, role: str, number: int, seat: Seat) -> Worker:
        await self.ready()  # after a node is lost, its bundles have to find another
        strategy = PlacementGroupSchedulingStrategy(self.group, seat.bundle)
        environment = QUIET | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        if self.connection.private_folder:
            environment |= {"HOME": str(Path.home()), "NCCL_SOCKET_IFNAME": "lo"}
        if self.layout.device == "cuda":
            # Ray would deal fractions of GPUs as it likes. A task finds the bundle's, and the worker gets exact ones.
            gpus = self.layout.bundles[seat.bundle]["GPU"]
            ids = await ray.remote(_gpu_ids).options(num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy).remote()
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(ids[device] for device in seat.devices)
        else:
            environment |= KEEP_FREED_MEMORY | {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
            environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_TORCHCPU": "1"}  # for vLLM's CPU plugin
        options = {"num_cpus": 0, "scheduling_strategy": strategy, "runtime_env": {"env_vars": environment}}
        self.workers.append(worker := Worker(role, number, options))
        await worker.settle_in(self.logs / f"{role}-{number}.log", self._rivals(role, seat))
        return worker

    def release(self) -> None:
        for worker in self.workers:
            worker.kill()
        remove_placement_group(self.group)

    def _rivals(self, role: str, seat: Seat) -> int:
        """How many workers compute at the same time on this seat's node."""
        nodes = ray.util.placement_group_table(self.group)["bundles_to_node_id"]
        roles = {"learner": self.layout.learners, "sampler": self.layout.samplers}
        seats = roles[role] if self.layout.shared else self.layout.learners + self.layout.samplers
        return sum(nodes[other.bundle] == nodes[seat.bundle] for other in seats)

    def _wanted(self, resource: str) -> float:
        return sum(bundle.get(resource, 0) for bundle in self.layout.bundles)

    def _shortage(self) -> str:
        layout, resource = self.layout, "GPU" if self.layout.device == "cuda" else "CPU"
        nodes = [f"{node['Resources'].get(resource, 0):g}" for node in ray.nodes() if node["Alive"]]
        largest = max(bundle[resource] for bundle in layout.bundles)
        return (
            f"the run asks for {self._wanted(resource):g} {resource}s, up to {largest:g} together on a node, for "
            f"{len(layout.learners)} learners and {len(layout.samplers)} samplers on "
            f"{'shared' if layout.shared else 'separate'} devices. The cluster's nodes have {' + '.join(nodes)}, of which "
            f"{ray.available_resources().get(resource, 0):g} are free. Lower learner.workers or rollout.workers, "
            "or change cluster.placement"
        )


def _gpu_ids() -> Any:
    return os.environ["CUDA_VISIBLE_DEVICES"].split(",")
