"""The two ends of a weight transfer. Buckets take turns in two slots, so memory is bounded and the stages overlap.

On a shared device the receiver reads the sender's slots in place, through CUDA IPC or shared memory. Otherwise the
slots are broadcast, with NCCL or gloo. The service moves both ends on, one tick at a time:

    tick t      sender                              receiver
    shared      gathers t                           loads t - 1
    broadcast   gathers t, sends t - 1              receives t - 1, loads t - 2
"""

import math
import os
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from flowbal.sync.buckets import MIN_BUCKETS, in_buckets
from flowbal.sync.stores import join_store

Layout = Sequence[Sequence[tuple[str, Sequence[int]]]]  # for each bucket, its tensors' names and shapes
BROADCAST_TIMEOUT = timedelta(minutes=2)
IPC_DEVICE_ARGUMENT = 6  # in the arguments of torch's rebuild_cuda_tensor


class _End:
    def __init__(self, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        self.layout, self.dtype, self.device = layout, dtype, device
        self.sizes = [[math.prod(shape) for _, shape in bucket] for bucket in layout]
        self.slot_values = max(map(sum, self.sizes))
        self.slots: Tensor | None = None
        self.group: Any = None

    def join(self, store: str, rank: int, size: int) -> None:
        """A group of its own, beside whatever groups DeepSpeed or vLLM have in this process."""
        self.leave()
        self.allocate()
        if self.device.type == "cpu":
            self.group = dist.ProcessGroupGloo(join_store(store), rank, size, BROADCAST_TIMEOUT)
            return
        # By default, a member that is lost would take the others' processes down with it.
        with patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
            self.group = dist.ProcessGroupNCCL(join_store(store), rank, size, BROADCAST_TIMEOUT)  # type: ignore[arg-type]
        self.group.eager_connect_single_device(self.device)

    def allocate(self) -> None:
        if self.slots is None:
            self.slots = torch.empty(2, self.slot_values, dtype=self.dtype, device=self.device)

    def leave(self) -> None:
        if self.group is not None:
            self.group.abort()
        self.group = None

    def _slot(self, bucket: int) -> Tensor:
        assert self.slots is not None
        return self.slots[bucket % 2, : sum(self.sizes[bucket])]

    def _tensors(self, bucket: int) -> list[tuple[str, Tensor]]:
        parts = self._slot(bucket).split(self.sizes[bucket])
        return [(name, part.view(*shape)) for (name, shape), part in zip(self.layout[bucket], parts, strict=True)]

    def _broadcast(self, bucket: int) -> Any:
        if self.group is not None and 0 <= bucket < len(self.layout):
            return self.group.broadcast([self._slot(bucket)], dist.BroadcastOptions())
        return None

    def _settle(self, broadcast: Any) -> None:
        """Once a tick has returned, the other end may touch the slots."""
        if broadcast is not None:
            broadcast.wait(BROADCAST_TIMEOUT)
        if self.device.type == "cuda":
            torch.cuda.synchronize()


class Sender(_End):
    def __init__(
        self,
        shapes: dict[str, tuple[int, ...]],
        read: Callable[[str], Tensor],
        dtype: torch.dtype,
        device: torch.device,
        bucket_bytes: int,
    ) -> None:
        sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
        # A small model still gets enough buckets to overlap. The slots must hold the largest tensor anyway.
        bucket_bytes = max(min(bucket_bytes, sum(sizes.values()) // MIN_BUCKETS), *sizes.values())
        layout = [[(name, shapes[name]) for name in names] for names in in_buckets(sizes, bucket_bytes)]
        super().__init__(layout, dtype, device)
        self.shapes, self.read = shapes, read
        self._memory_path: str | None = None

    def describe(self) -> Layout:
        return self.layout

    def checksum(self) -> int:
        return _checksum((name, self.read(name)) for name in self.shapes)

    def share(self) -> bytes | str:
        """A handle with which one receiver on this device opens the slots."""
        if self.device.type == "cuda":
            self.allocate()
            return pickle.dumps(reduce_tensor(self.slots))
        if self._memory_path is None:  # nameless memory, which no crash can leave behind
            self._memory_path = f"/proc/{os.getpid()}/fd/{os.memfd_create('flowbal-weights')}"
            self.slots = _map(self._memory_path, self)
        return self._memory_path

    def tick(self, tick: int) -> bool:
        """False if the broadcast broke. That is a sampler's fault, and must not put the learners out of step."""
        expected, broadcast = self.group is not None, None
        with self._leaving_if_broken():
            broadcast = self._broadcast(tick - 1)
        if tick < len(self.layout):
            self._gather(tick)
        with self._leaving_if_broken():
            self._settle(broadcast)
        if tick == len(self.layout):
            torch.cuda.empty_cache()  # a sampler on this GPU is about to take its cache back
        return expected == (self.group is not None)

    def _gather(self, bucket: int) -> None:
        values = [self.read(name) for name, _ in self.layout[bucket]]  # a collective, even on a rank without slots
        if self.slots is not None:
            torch.cat([tensor.flatten() for tensor in values], out=self._slot(bucket))

    @contextmanager
    def _leaving_if_broken(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            if self.group is None:
                raise
            self.leave()


class Receiver(_End):
    def __init__(
        self, layout: Layout, dtype: torch.dtype, device: torch.device, load: Callable[[list[Any]], Iterable[str]]
    ) -> None:
        """`load` puts named tensors into the model, and returns the names of the parameters that it has set."""
        super().__init__(layout, dtype, device)
        self.load = load
        self.loaded: set[str] = set()
        self.checksum: int | None = None  # of what has arrived since an audit began

    def open(self, handle: bytes | str) -> None:
        if isinstance(handle, str):
            self.slots = _map(handle, self)
            return
        rebuild, arguments = pickle.loads(handle)
        arguments = list(arguments)
        arguments[IPC_DEVICE_ARGUMENT] = self.device.index  # the same GPU has another number in this process
        self.slots = rebuild(*arguments)

    def tick(self, tick: int) -> None:
        broadcast = self._broadcast(tick - 1)
        bucket = tick - (1 if self.group is None else 2)
        if 0 <= bucket < len(self.layout):
            if self.checksum is not None:
                self.checksum = _checksum(self._tensors(bucket), self.checksum)
            self.loaded.update(self.load(self._tensors(bucket)))
        self._settle(broadcast)

    def check_complete(self, expected: Iterable[str]) -> None:
        missed, self.loaded = sorted(set(expected) - self.loaded), set()
        if missed:
            raise KeyError(f"the weight sync missed {', '.join(missed[:5])}")


def _checksum(tensors: Iterable[tuple[str, Tensor]], checksum: int = 0) -> int:
    for _, tensor in tensors:
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).cpu().numpy().data, checksum)
    return checksum


def _map(path: str, end: _End) -> Tensor:
    return torch.from_file(path, shared=True, size=2 * end.slot_values, dtype=end.dtype).view(2, -1)


class WeightTarget:
    """What a process that holds sampler weights does for the service. vLLM mixes it into its workers."""

    receiver: Receiver

    def sync_connect(self, layout: Layout, dtype: str, route: dict[str, Any]) -> None:
        if hasattr(self, "receiver"):
            self.receiver.leave()
        device, part = self.sync_place()
        self.receiver = Receiver(layout, getattr(torch, dtype), device, self.sync_load)
        if "handles" in route:
            self.receiver.open(route["handles"][part])
        else:
            self.receiver.join(route["store"], route["first_rank"] + part, route["size"])

    def sync_tick(self, tick: int, last: bool) -> None:
        if tick == 0:
            self.sync_begin()
        self.receiver.tick(tick)
        if last:
            self.receiver.check_complete(self.sync_end())
            torch.cuda.empty_cache()

    def sync_audit(self) -> None:
        self.receiver.checksum = 0

    def sync_verify(self, checksum: int) -> None:
        received, self.receiver.checksum = self.receiver.checksum, None
        if received != checksum:
            raise ValueError(f"the weights arrived with checksum {received}, but were sent with {checksum}")

    def sync_place(self) -> tuple[torch.device, int]:
        """This process's device, and its rank within the replica."""
        raise NotImplementedError

    def sync_begin(self) -> None:
        pass

    def sync_load(self, tensors: list[tuple[str, Tensor]]) -> Iterable[str]:
        raise NotImplementedError

    def sync_end(self) -> Iterable[str]:
        """Returns the names of all parameters that should have been set."""
        raise NotImplementedError
