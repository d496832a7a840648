#!/usr/bin/env python3
"""Time the traffic of a GPT-2 training step in meshard, on tuned MPI, and in PyTorch FSDP2.

Needs Open MPI, and: pip install . -r bench/requirements.txt
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from peers import KEEP_HEAP, ROOT, mpirun, print_ratios

# The script is unchanged. This setting gives it meshard's backend in place of Gloo.
BACKEND = {"MESHARD_REPLACE_GLOO": "on"}
FSDP2_RUNS = {
    "FSDP2 on Gloo": {},
    "FSDP2 on Gloo, heap kept": KEEP_HEAP,
    "FSDP2 on meshard": BACKEND,
    "FSDP2 on meshard, heap kept": BACKEND | KEEP_HEAP,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", type=Path, default=ROOT / "build" / "bin" / "meshard-bench")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each, taken in turn")
    args = parser.parse_args()
    if args.rounds < 1 or args.ranks < 1:
        parser.error("--ranks and --rounds must be at least 1")

    times: dict[str, list[float]] = {}
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            report = Path(scratch) / "report.json"
            ours = [str(args.bench), "step", "--model", "gpt2-124m", "--compare", "mpi"]
            mpirun(args.ranks, [*ours, "--json", str(report)], {})
            result = json.loads(report.read_text())
            times.setdefault("meshard", []).append(result["step_ms"])
            times.setdefault("tuned MPI", []).append(result["mpi_step_ms"])
            for index, (name, environment) in enumerate(FSDP2_RUNS.items()):
                peer = [sys.executable, str(ROOT / "bench" / "torch_step.py")]
                rendezvous = f"{scratch}/ranks-{index}"
                printed = mpirun(args.ranks, [*peer, rendezvous], environment)
                times.setdefault(name, []).append(float(printed))
    print_ratios(times)


if __name__ == "__main__":
    main()
