"""PyTorch's `env://` rendezvous under mpirun, which sets none of its variables."""

import json
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from meshard.errors import Error
from meshard.torch.world import context

_ADDRESS_BYTES = 1024


def meet_over_mpi(url: str, timeout: timedelta | None) -> Iterator[tuple[dist.Store, int, int]]:
    """Rank 0 opens a store on a free port, and broadcasts its address."""
    world = context()
    asked = dict(parse_qsl(urlparse(url).query))
    for name, value in (("rank", world.rank), ("world_size", world.size)):
        if int(asked.get(name, value)) not in (value, -1):
            raise Error(f"{name} is given as {asked[name]}, but under mpirun it is {value}")

    address = bytearray(_ADDRESS_BYTES)
    listener = None
    if world.rank == 0:
        # The store has no password, so a job on one node keeps it off the network.
        is_local = world.node_count == 1
        server = socket.create_server(("127.0.0.1" if is_local else "", 0))
        host = "127.0.0.1" if is_local else os.environ.get("MASTER_ADDR") or socket.gethostname()
        address[:] = json.dumps([host, server.getsockname()[1]]).encode().ljust(_ADDRESS_BYTES)
        listener = server.detach()
    world.world.broadcast(address, root=0)
    host, port = json.loads(address)
    store = dist.TCPStore(
        host,
        port,
        world.size,
        is_master=world.rank == 0,
        timeout=timeout or dist.default_pg_timeout,
        master_listen_fd=listener,
    )

    # Scripts that were written for torchrun read these.
    for name, value in (
        ("RANK", world.rank),
        ("WORLD_SIZE", world.size),
        ("LOCAL_RANK", world.local_rank),
        ("LOCAL_WORLD_SIZE", world.local_size),
    ):
        os.environ.setdefault(name, str(value))
    yield store, world.rank, world.size
