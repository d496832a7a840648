"""The contexts that PyTorch's ranks share, which stay open until the process ends."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from meshard import _core, _launcher
from meshard._core import Group, View
from meshard._launcher import Place
from meshard.context import Context
from meshard.errors import Error
from meshard.torch.mpiexec import start_mpi_with_mpiexec

_core.skip_frames_in(f"{Path(torch.__file__).parent}/")


def start_mpi(store: dist.Store | None = None, place: Place | None = None) -> None:
    """Collective. Start MPI so that its ranks are PyTorch's, which meet through the store."""
    if place is None and dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
        place = Place(dist.get_rank(), dist.get_world_size())
    elif place is None and _launcher.is_under_torchrun():
        place = Place(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    launched = _launcher.place_from_mpi_launcher()
    if place and not _core.mpi_has_started() and (not launched or launched.size != place.size):
        if store is None:
            store, _, _ = next(dist.rendezvous("env://"))
        start_mpi_with_mpiexec(store, place)
    found = _launcher.start_mpi()
    if place and place != found:
        raise Error(
            f"PyTorch calls this process rank {place.rank} of {place.size}, but MPI runs it as "
            f"rank {found.rank} of {found.size}; a process can start MPI only once, so keep its "
            "rank and size, and import mpi4py only after init_process_group",
            "misuse",
        )


@cache
def context() -> Context:
    """The context of all ranks, on the CPU. The first call is collective, and starts MPI."""
    start_mpi()
    # A script often lets rank 0 evaluate or upload alone, long after the others have finished.
    return Context(end_timeout=math.inf)


def has_context() -> bool:
    return context.cache_info().currsize > 0


@dataclass
class _Comm:
    handle: int

    def py2f(self) -> int:
        return self.handle


def context_on(group: Group, device: torch.device) -> Context:
    """Collective over the group. A new context of its ranks."""
    comm = _Comm(group._make_mpi_comm())
    try:
        if device.type == "cpu":
            return Context(comm, end_timeout=math.inf)
        return Context(comm, device="cuda", gpu=device.index, end_timeout=math.inf)
    finally:
        _core.free_mpi_comm(comm.handle)


@cache
def context_for(ranks: Sequence[int], device: torch.device) -> Context:
    """The context of these ranks of the world, in this order. Its first use is collective."""
    world = context()
    if device.type == "cpu" and list(ranks) == list(range(world.size)):
        return world
    return context_on(world.make_group(ranks), device)


def as_tensor(view: View, device: torch.device) -> torch.Tensor:
    """A tensor over meshard's memory. `device` is for one without elements, which has none."""
    if 0 in view.shape:
        return torch.empty(view.shape, dtype=getattr(torch, view.dtype), device=device)
    return torch.from_dlpack(view)
