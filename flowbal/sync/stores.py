"""Where the members of a process group meet: a file on one machine, a socket on a cluster."""

import socket
import uuid
from pathlib import Path

import torch.distributed as dist


def host_store(place: str) -> tuple[dist.Store, str]:
    """`place` is a private folder, or this node's address. Returns the store, to keep alive, and its address."""
    if place.startswith("/"):
        path = str(Path(place) / f"store-{uuid.uuid4().hex}")
        return dist.FileStore(path), path
    listener = socket.create_server((place, 0))  # left alone, the store would listen on every interface
    port = listener.getsockname()[1]
    store = dist.TCPStore(place, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return store, f"{place}:{port}"


def join_store(address: str) -> dist.Store:
    if address.startswith("/"):
        return dist.FileStore(address)
    host, _, port = address.rpartition(":")
    return dist.TCPStore(host, int(port))
