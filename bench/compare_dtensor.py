#!/usr/bin/env python3
"""Time a matrix's move from rows to columns in meshard, MPI_Alltoallw and PyTorch DTensor on Gloo.

Needs Open MPI, and: pip install -r bench/requirements.txt
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from peers import KEEP_HEAP, ROOT, mpirun, print_ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", type=Path, default=ROOT / "build" / "bin" / "meshard-bench")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--side", type=int, default=4096, help="of the square f32 matrix")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each, taken in turn")
    args = parser.parse_args()
    if args.rounds < 1 or args.ranks < 1 or args.side < 1 or args.side % args.ranks:
        parser.error("all numbers must be positive, and --side a multiple of --ranks")

    size = str(4 * args.side**2)
    times: dict[str, list[float]] = {}
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            report = Path(scratch) / "report.json"
            ours = [str(args.bench), "redistribute", "-b", size, "-e", size, "--compare", "mpi"]
            mpirun(args.ranks, [*ours, "--json", str(report)], KEEP_HEAP)
            (result,) = json.loads(report.read_text())["results"]
            times.setdefault("meshard", []).append(result["time_us"] / 1000)
            times.setdefault("MPI_Alltoallw", []).append(result["mpi_time_us"] / 1000)
            for name, environment in {"DTensor": {}, "DTensor, heap kept": KEEP_HEAP}.items():
                peer = [sys.executable, str(ROOT / "bench" / "torch_dtensor.py"), str(args.side)]
                rendezvous = f"{scratch}/ranks-{len(environment)}"
                printed = mpirun(args.ranks, [*peer, rendezvous], environment)
                times.setdefault(name, []).append(float(printed) / 1000)
    print_ratios(times)


if __name__ == "__main__":
    main()
