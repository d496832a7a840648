"""The MPIs that meshard is compared with: how each is built, launched and tuned."""

import os
import subprocess
import sys
from dataclasses import dataclass, field

from peers import ROOT

BUILD = ROOT / "build"

# Without a network card, Open MPI takes UCX only if it is told that any transport will do.
UCX = {"OMPI_MCA_pml": "ucx", "UCX_TLS": "sm,self"} | {
    f"OMPI_MCA_{part}_ucx_{choice}": "any"
    for part in ("pml", "opal_common")
    for choice in ("tls", "devices")
}
UCC = UCX | {"OMPI_MCA_coll_ucc_enable": "1", "OMPI_MCA_coll_ucc_priority": "100"}
# The fastest of Open MPI's algorithms for these two calls on two ranks.
TUNED = {
    "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
    "OMPI_MCA_coll_tuned_reduce_scatter_block_algorithm": "2",
    "OMPI_MCA_coll_tuned_allreduce_algorithm": "4",
}


@dataclass(frozen=True)
class Mpi:
    name: str
    toolchain: str
    """The argument of ci/toolchains, and its folder under build. Empty for the system's MPI."""
    launcher: list[str]
    always: dict[str, str] = field(default_factory=dict)

    @property
    def program(self) -> str:
        return str(BUILD / self.toolchain / "bin" / "meshard-bench")

    def build(self) -> None:
        """Builds meshard and its benchmark for this MPI, which is installed if it is missing."""
        command = [str(ROOT / "ci" / "toolchains"), self.toolchain, "--bench"]
        if not self.toolchain:
            command = ["cmake", "--build", str(BUILD), "--target", "meshard-bench"]
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0:
            sys.exit(f"error: this failed: {command}")

    def tunings(self, operation: str) -> list[dict[str, str]]:
        """The settings among which this MPI's best is sought, on two ranks of one node."""
        tunings: list[dict[str, str]] = [{}]
        if self is OPEN_MPI_4 and operation in ("all_reduce", "reduce_scatter"):
            tunings.append(TUNED)
        if self is OPEN_MPI_5:
            tunings.append(UCC)
        return tunings

    def launch(self, ranks: int) -> list[str]:
        has_a_core_each = ranks <= len(os.sched_getaffinity(0))
        if self in (OPEN_MPI_4, OPEN_MPI_5):
            placing = ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
            return [*self.launcher, *([] if has_a_core_each else placing), "-n", str(ranks)]
        placing = ["-bind-to", "core"] if self is MPICH and has_a_core_each else []
        return [*self.launcher, *placing, "-n", str(ranks)]


OPEN_MPI_4 = Mpi("Open MPI 4", "", ["mpirun"])
OPEN_MPI_5 = Mpi("Open MPI 5", "openmpi5", [str(BUILD / "conda-openmpi5/bin/mpirun")])
MPICH = Mpi("MPICH", "mpich", [str(BUILD / "conda-mpich/bin/mpiexec")])
INTEL = Mpi(
    "Intel MPI",
    "intel",
    [str(BUILD / "intel-mpi/bin/mpiexec")],
    {"I_MPI_ROOT": str(BUILD / "intel-mpi"), "I_MPI_FABRICS": "shm"},
)
ALL = {"openmpi4": OPEN_MPI_4, "openmpi5": OPEN_MPI_5, "mpich": MPICH, "intel": INTEL}
