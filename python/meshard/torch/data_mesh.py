"""The ranks over which fully_shard divides a model."""

from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import torch
from torch.distributed.device_mesh import DeviceMesh

from meshard._core import Group, Mesh
from meshard.context import Context
from meshard.errors import Error
from meshard.torch import world

MeshArgument: TypeAlias = DeviceMesh | tuple[int, int] | None


@dataclass(frozen=True)
class DataMesh:
    context: Context
    mesh: Mesh
    """With the axes "replicate" and "shard"."""
    device: torch.device
    shards: Group
    replicas: Group
    everyone: Group


def resolve(mesh: MeshArgument, dimensions: object) -> DataMesh:
    """Collective at a mesh's first use. `dimensions` is FSDP2's `dp_mesh_dims`."""
    if dimensions is not None:
        raise Error("meshard's fully_shard has no dp_mesh_dims; pass the data-parallel sub-mesh")
    if isinstance(mesh, DeviceMesh):
        if mesh.ndim > 2:
            raise Error(f"fully_shard needs a mesh of 1 or 2 dimensions, not of {mesh.ndim}")
        ranks = tuple(mesh.mesh.flatten().tolist())
        replicas = mesh.size(0) if mesh.ndim == 2 else 1
        return _data_mesh(ranks, replicas, len(ranks) // replicas, _device_of(mesh.device_type))
    if mesh is not None and not (isinstance(mesh, tuple) and len(mesh) == 2):
        raise TypeError(f"the mesh is {mesh!r}, but must be a DeviceMesh or (replicas, shards)")
    device = _device_of("cuda" if torch.cuda.is_available() else "cpu")
    return _data_mesh(tuple(range(world.context().size)), *(mesh or (1, -1)), device)


def _device_of(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda":
        raise Error(f"meshard runs on the devices cpu and cuda, not on {kind}")
    # As PyTorch's own meshes do, choose a GPU unless the script has begun to use one.
    if not torch.cuda.is_initialized():
        torch.cuda.set_device(world.context().local_rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


@cache
def _data_mesh(
    ranks: tuple[int, ...], replicas: int, shards: int, device: torch.device
) -> DataMesh:
    context = world.context_for(ranks, device)
    mesh = Mesh(context, {"replicate": replicas, "shard": shards})
    groups = (mesh.group(axes) for axes in ("shard", "replicate", ["replicate", "shard"]))
    return DataMesh(context, mesh, device, *groups)
