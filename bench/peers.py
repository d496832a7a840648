"""How the comparisons launch meshard and its peers."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
# By default glibc maps and unmaps each large buffer, which costs a peer a page fault per 4 KiB.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def mpirun(ranks: int, command: list[str], environment: dict[str, str]) -> str:
    """Run a job and return what it printed, or exit if it fails."""
    launch = ["mpirun", "-np", str(ranks), *command]
    env = os.environ | ENVIRONMENT | environment
    job = subprocess.run(launch, env=env, stdout=subprocess.PIPE, text=True, check=False)
    if job.returncode != 0:
        sys.exit(f"error: this failed with status {job.returncode}: {launch}")
    return job.stdout
