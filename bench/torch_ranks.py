"""Starts PyTorch's Gloo backend on the ranks that mpirun made."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


def join_ranks(rendezvous: Path) -> DeviceMesh:
    """Return a mesh of all ranks, each with one thread. They meet in a new file."""
    torch.set_num_threads(1)
    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    dist.init_process_group("gloo", f"file://{rendezvous.absolute()}", rank=rank, world_size=size)
    return init_device_mesh("cpu", (size,))


def leave_ranks() -> None:
    dist.destroy_process_group()
    # Gloo aborts the process if its threads are still freeing tensors when Python ends.
    time.sleep(0.5)
