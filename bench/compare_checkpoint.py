#!/usr/bin/env python3
"""Time a save of 1 GiB on 2 ranks in meshard, as plain writes, and in torch.distributed.checkpoint.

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
    parser.add_argument("--dir", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each, taken in turn")
    args = parser.parse_args()
    if args.rounds < 1 or not args.dir.is_dir():
        parser.error("--rounds must be at least 1, and --dir a folder")

    times: dict[str, list[float]] = {}
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
            report = Path(scratch) / "report.json"
            ours = [str(args.bench), "checkpoint", "--dir", scratch, "-n", "3"]
            mpirun(2, [*ours, "--json", str(report)], {})
            result = json.loads(report.read_text())
        times.setdefault("meshard", []).append(result["save_ms"])
        times.setdefault("write and fsync", []).append(result["write_ms"])
        for threads in ("1", "4"):
            with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
                peer = [sys.executable, str(ROOT / "bench" / "torch_checkpoint.py"), scratch]
                printed = mpirun(2, [*peer, "--threads", threads], KEEP_HEAP)
            times.setdefault(f"PyTorch, threads={threads}", []).append(float(printed))
    print_ratios(times)


if __name__ == "__main__":
    main()
