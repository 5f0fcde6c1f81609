"""Reserves a layout's resources on the cluster, and starts workers in their seats."""

import asyncio
import socket
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from flowbal.errors import Fault, InputError, RunError
from flowbal.model.files import ModelFiles
from flowbal.recipe.schema import Recipe
from flowbal.run.cluster import Connection
from flowbal.run.layout import Layout, Seat
from flowbal.run.remote import Worker

T = TypeVar("T")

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
    "MALLOC_ARENA_MAX": "1",  # or these would not hold for an async actor's thread
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


def worker_files(recipe: Recipe, files: ModelFiles) -> dict[Path, str]:
    """What workers read, with the recipe key that names it. Data and rewards are read on the driver's node alone."""
    needed = dict.fromkeys([files.folder / "config.json", *files.folder.glob("*.safetensors")], "model.name")
    method = recipe.method.name.rpartition(":")[0]
    return needed | ({Path(method): "method.name"} if method.endswith(".py") else {})


class Placement:
    def __init__(
        self, layout: Layout, connection: Connection, timeout_seconds: float, logs: Path, files: Mapping[Path, str]
    ) -> None:
        self.layout, self.connection, self.timeout_seconds, self.logs = layout, connection, timeout_seconds, logs
        self.files = dict(files)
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
        environment = QUIET | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        if self.connection.private_folder:
            environment |= {"HOME": str(Path.home()), "NCCL_SOCKET_IFNAME": "lo"}
        else:
            await self._check_shared(seat)
        if self.layout.device == "cuda":
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(await self.gpu_ids(seat))
        else:
            environment |= KEEP_FREED_MEMORY | {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
            environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_TORCHCPU": "1"}  # for vLLM's CPU plugin
        options = self._in_seat(seat) | {"runtime_env": {"env_vars": environment}}
        self.workers.append(worker := Worker(role, number, options))
        await self._while_reserved(worker.settle_in(self.logs / f"{role}-{number}.log", self._rivals(role, seat)))
        return worker

    async def gpu_ids(self, seat: Seat) -> list[str]:
        """Ray would deal fractions of GPUs as it likes. A task finds the bundle's, and the worker gets exact ones."""
        ids = await self._ask(seat, _gpu_ids, gpus=self.layout.bundles[seat.bundle]["GPU"])
        return [ids[device] for device in seat.devices]

    def release(self) -> None:
        for worker in self.workers:
            worker.kill()
        remove_placement_group(self.group)

    async def _check_shared(self, seat: Seat) -> None:
        # A new file, since a node may have a folder of its own under the same name.
        with tempfile.NamedTemporaryFile(dir=self.logs, prefix=".seen-") as fresh:
            needed = {Path(fresh.name): "output_dir"} | self.files
            node, missing = await self._ask(seat, _missing, list(needed))
        if missing:
            key = needed[missing[0]]
            path = self.logs.parent if key == "output_dir" else missing[0]
            hint = " (for a hub id, set HF_HOME to a shared folder)" if key == "model.name" else ""
            raise InputError(f"{key}: node {node} cannot see {path}; it must be on shared storage{hint}")

    async def _ask(self, seat: Seat, question: Callable[..., T], *arguments: Any, gpus: float = 0) -> T:
        # Ray would end the process after each task with GPUs, which these never touch.
        task = ray.remote(max_calls=0)(question).options(num_gpus=gpus, **self._in_seat(seat))
        try:
            return await self._while_reserved(task.remote(*arguments))
        except RayError as error:
            raise Fault(f"a node could not run a task; is flowbal installed on all of them? {error}") from None

    async def _while_reserved(self, work: Awaitable[T]) -> T:
        """Work for a lost node's bundle would wait for ever, so it gets the deadline of a new reservation."""
        future = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([future], timeout=1))[0]:
                await self.ready()
            return future.result()
        finally:
            future.cancel()

    def _in_seat(self, seat: Seat) -> dict[str, Any]:
        return {"num_cpus": 0, "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, seat.bundle)}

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
            f"{'shared' if layout.shared else 'separate'} devices. The cluster's nodes have {' + '.join(nodes)}, "
            f"of which {ray.available_resources().get(resource, 0):g} are free. "
            "Lower learner.workers or rollout.workers, or change cluster.placement"
        )


def _gpu_ids() -> list[str]:
    """In one order for all who share the bundle. They are numbers, or the names in the node's CUDA_VISIBLE_DEVICES."""
    return sorted(map(str, ray.get_gpu_ids()), key=lambda name: (len(name), name))


def _missing(paths: list[Path]) -> tuple[str, list[Path]]:
    return socket.gethostname(), [path for path in paths if not path.exists()]
