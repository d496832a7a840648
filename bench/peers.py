"""How the comparisons launch meshard and its peers, and what they print."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median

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


def print_ratios(milliseconds: dict[str, list[float]]) -> None:
    """Print each library's median time, and its time over meshard's in the same round."""
    print(f"{'':28}{'ms':>9}{'over meshard':>14}{'range':>16}")
    for name, each in milliseconds.items():
        ratios = [theirs / own for theirs, own in zip(each, milliseconds["meshard"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:28}{median(each):9.2f}{median(ratios):14.2f}{spread:>16}")
