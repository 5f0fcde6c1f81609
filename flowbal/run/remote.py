"""Ray actors that host a learner or a sampler, and the driver's handle on them.

The hosted class is named rather than imported, so the driver never loads DeepSpeed or vLLM.
"""

import faulthandler
import functools
import os
import pkgutil
import socket
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError

from flowbal.errors import Fault, InputError, RunError, SamplerFault

CLASSES = {"learner": "flowbal.learner.worker:Learner", "sampler": "flowbal.rollout.worker:Sampler"}
MAX_CALLS_IN_FLIGHT = 1_000_000


class Host:
    def settle_in(self, name: str, log: Path, rivals: int) -> str:
        """Returns this node's address."""
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        for stream in (1, 2):
            os.dup2(descriptor, stream)
        faulthandler.enable()
        print(f"{name} is process {os.getpid()} on {socket.gethostname()}", flush=True)
        os.environ["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // rivals))
        assert "torch" not in sys.modules  # it reads that when it is imported
        address = ray.util.get_node_ip_address()
        for interface, addresses in psutil.net_if_addrs().items():
            if any(own.address == address for own in addresses):  # gloo would go by the host's name, which often lies
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        return address

    def build(self, hosted: str, *arguments: Any) -> None:
        with _plain_errors():
            self.hosted = pkgutil.resolve_name(hosted)(*arguments)


class LearnerHost(Host):
    def call(self, method: str, *arguments: Any) -> Any:
        with _plain_errors():
            return getattr(self.hosted, method)(*arguments)


class SamplerHost(Host):
    async def call(self, method: str, *arguments: Any) -> Any:
        with _plain_errors():
            return await getattr(self.hosted, method)(*arguments)


class Worker:
    """`await worker.method(...)` calls the hosted object's method."""

    def __init__(self, role: str, number: int, options: dict[str, Any]) -> None:
        self.role, self.name, self.starting = role, f"{role} {number}", True
        if role == "sampler":
            self.actor = ray.remote(SamplerHost).options(max_concurrency=MAX_CALLS_IN_FLIGHT, **options).remote()
        else:
            self.actor = ray.remote(LearnerHost).options(**options).remote()

    async def settle_in(self, log: Path, rivals: int) -> None:
        self.log = log
        self.address = await self._result(self.actor.settle_in.remote(self.name, log, rivals))

    async def build(self, *arguments: Any) -> None:
        await self._result(self.actor.build.remote(CLASSES[self.role], *arguments))

    def __getattr__(self, method: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        return functools.partial(self._call, method)

    def kill(self) -> None:
        ray.kill(self.actor)

    async def _call(self, method: str, *arguments: Any) -> Any:
        return await self._result(self.actor.call.remote(method, *arguments))

    async def _result(self, reference: Any) -> Any:
        fault = SamplerFault if self.role == "sampler" else Fault
        try:
            return await reference
        except RayTaskError as error:
            cause = error.cause
            if isinstance(cause, InputError):
                raise cause from None
            # Devices and collectives raise RuntimeError. Anything else in a learner would only happen again.
            passing = isinstance(cause, RuntimeError) or (self.role == "sampler" and not self.starting)
            raise (fault if passing else RunError)(f"{self.name} failed: {cause} (see {self.log})") from None
        except RayError as error:
            raise fault(f"{self.name} died (see {self.log}): {str(error).splitlines()[0]}") from None


@contextmanager
def _plain_errors() -> Iterator[None]:
    """The traceback stays in the worker's log. To unpickle a library's own error, the driver would import it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        traceback.print_exc()
        kind = RuntimeError if isinstance(error, RuntimeError) else Exception
        raise kind(f"{type(error).__name__}: {error}") from None
