"""What meshard registers with PyTorch, which runs this whenever it is imported.

It lies outside the package so that `import torch` loads neither meshard nor MPI.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

# Open MPI, MPICH's family, and Slurm's PMIx each set one of these in every rank.
_MPI_LAUNCHER_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


def _make_backend(options: object, _backend_options: object) -> object:
    from meshard.torch.backend import make_backend

    return make_backend(options)


def _replaces_gloo() -> bool:
    value = os.environ.get("MESHARD_REPLACE_GLOO") or "off"
    if value not in ("on", "1", "off", "0"):
        raise ValueError(f"MESHARD_REPLACE_GLOO is {value!r}, but must be on, off, 1 or 0")
    return value in ("on", "1")


def _with_mpi_fallback(handler: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    def rendezvous(url: str, **options: Any) -> Iterator[Any]:  # noqa: ANN401
        if all(os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "RANK")):
            return handler(url, **options)
        from meshard.torch.rendezvous import meet_over_mpi

        return meet_over_mpi(url, options.get("timeout"))

    return rendezvous


def register() -> None:
    """Add the backend "meshard", and let `env://` work under mpirun."""
    import torch.distributed as dist

    if not dist.is_available() or hasattr(dist.Backend, "MESHARD"):
        return
    for name in ("meshard", "gloo") if _replaces_gloo() else ("meshard",):
        dist.Backend.register_backend(
            name, _make_backend, extended_api=True, devices=["cpu", "cuda"]
        )
    if any(variable in os.environ for variable in _MPI_LAUNCHER_VARIABLES):
        from torch.distributed.rendezvous import _rendezvous_handlers

        _rendezvous_handlers["env"] = _with_mpi_fallback(_rendezvous_handlers["env"])
