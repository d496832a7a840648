"""What the environment says about the launcher that started this process."""

import os
from typing import NamedTuple

from meshard import _core
from meshard.errors import Error

# A child of a rank inherits the launcher's variables, but must not join the job as that rank.
_RANK_PROCESS = "_MESHARD_RANK_PROCESS"


class Place(NamedTuple):
    rank: int
    size: int


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def place_from_mpi_launcher() -> Place | None:
    """This process's place in an MPI job, if mpirun or srun started it as a rank."""
    if is_under_torchrun() or os.environ.get(_RANK_PROCESS, str(os.getpid())) != str(os.getpid()):
        return None
    for rank, size in (
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    ):
        if rank in os.environ and size in os.environ:
            return Place(int(os.environ[rank]), int(os.environ[size]))
    return None


def mpi_name() -> str:
    return " ".join(_core.mpi_library_version().splitlines()[0].split(",")[0].split())


def start_mpi() -> Place:
    """Start MPI unless it is running, and check that it has found the launcher's other ranks."""
    launched = place_from_mpi_launcher()
    place = Place(*_core.start_mpi())
    os.environ[_RANK_PROCESS] = str(os.getpid())
    if launched and launched.size != place.size:
        raise Error(
            f"the launcher started {launched.size} ranks, but MPI sees {place.size}; meshard has "
            f"loaded {mpi_name()} from {_core.mpi_library_path()}, so use the mpirun of that MPI",
            "mpi",
        )
    return place
